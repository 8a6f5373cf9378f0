"""GitHub's Markdown."""

import re

from forkctl.report import private
from forkctl.report.document import TO_TYPE, Block, Bullets, Command, Heading, Lead, Listing, Paragraph, Table
from forkctl.text import printable

# An underscore within a word is no emphasis, and variables are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|#(?!\w)")
_LINE_START = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")
# GitHub links mentions, issue numbers, emoji and addresses even when they are escaped. Not so in code.
_LINKED = re.compile(r"([@#][\w/-]+|(?<!\w):[\w+-]+:|(?:\w+://|www\.)[^\s`|\\]*[\w/])")


def write(blocks: list[Block]) -> str:
    return "\n\n".join(part for block in blocks if (part := _block(private.in_block(block)))) + "\n"


def folded(title: str, blocks: list[Block]) -> str:
    return f"<details>\n<summary>{title}</summary>\n\n{write(blocks)}\n</details>\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"### {_inline(text)}"
        case Lead(text):
            return f"**{_inline(text)}**"
        case Paragraph(text):
            return _line(text)
        case Bullets(items):
            return "\n".join(f"- {_line(item)}" for item in items)
        case Table(header, _, _, units):
            if units:
                header = [
                    f"{name}, {unit}" if unit else name for name, unit in zip(header, units, strict=True)
                ]
            lines = [f"| {' | '.join(map(_inline, row))} |" for row in (header, *block.titled_rows)]
            rule = "|:--" + "|--:" * (len(header) - 2) + ("|:--|" if block.ends_in_prose else "|--:|")
            return "\n".join([lines[0], rule, *lines[1:]])
        case Command(text):
            return _fenced(printable(text), "sh")
        case Listing(text):
            return _fenced(text.rstrip(), "yaml")
    return ""


def _inline(text: str) -> str:
    parts = TO_TYPE.split(printable(text).strip())
    return "".join(f"`{part}`" if i % 2 else _plain(part) for i, part in enumerate(parts))


def _plain(text: str) -> str:
    parts = _LINKED.sub(lambda match: f"\0{match[0]}\0", text).replace("\0\0", "").split("\0")
    return "".join(f"`{part}`" if i % 2 else _MARKUP.sub(r"\\\g<0>", part) for i, part in enumerate(parts))


def _line(text: str) -> str:
    return _LINE_START.sub(r"\1\\\2", _inline(text))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
