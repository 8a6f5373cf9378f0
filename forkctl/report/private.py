"""Keeps home folders out of reports, which people publish."""

import os
import re
import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from forkctl.report.document import Block, Command, Picture

ValueT = TypeVar("ValueT")

_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^'"\\]+|.""", re.DOTALL)


def _with_home_as(text: str, replacement: str) -> str:
    """The user's own home, and one that a run brought from another machine. Any other may be a shared folder."""
    if "/" not in text:
        return text
    own = {str(Path.home()), os.path.realpath(Path.home())} - {"/"}
    known = "".join(f"{re.escape(home)}|" for home in sorted(own, key=len, reverse=True))
    return re.sub(
        rf"(?<![\w.~-])(?:{known}/(?:home|Users)/[\w.@-]*\w)(?![\w@-]|\.\w)",
        lambda found: replacement if found[0] in own or not os.path.lexists(found[0]) else found[0],
        text,
    )


def in_text(content: ValueT) -> ValueT:
    """In a text, or in all the texts of lists and mappings."""
    found: Any = content
    if isinstance(content, str):
        found = _with_home_as(content, "~")
    elif isinstance(content, list | tuple):
        found = [in_text(item) for item in content]
    elif isinstance(content, dict):
        found = {in_text(key): in_text(value) for key, value in content.items()}
    result: ValueT = found
    return result


def in_command(command: str) -> str:
    """A shell expands `~` only at the start of a word, and nothing in single quotes."""

    def piece(found: re.Match[str]) -> str:
        return _with_home_as(found[0], {"'": "'\"$HOME\"'", '"': "${HOME}"}.get(found[0][0], '"$HOME"'))

    return re.sub(r"""(?<!\S)(?:'')?"\$HOME"(?=/)""", "~", _SHELL_PIECE.sub(piece, command))


def near(path: Path) -> Path:
    """From the working directory, if it is below that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def as_argument(path: Path) -> str:
    """For a command within a sentence."""
    return in_command(shlex.quote(str(near(path))))


def in_block(block: Block) -> Block:
    """A picture's labels were seen to as it was drawn."""
    if isinstance(block, Command):
        return Command(in_command(block.text))
    if isinstance(block, Picture):
        return replace(block, caption=in_text(block.caption))
    return replace(block, **{field.name: in_text(getattr(block, field.name)) for field in fields(block)})
