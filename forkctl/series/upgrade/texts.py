"""Three-way merges of text: line by line, and for YAML also key by key."""

import io
import re
from dataclasses import dataclass
from typing import Any

import ruamel.yaml

from forkctl.errors import CommandError
from forkctl.series.commits import decode, encode
from forkctl.series.git import scratch
from forkctl.series.upstream import pin

_ABSENT = object()


@dataclass(frozen=True)
class Merged:
    text: str
    clean: bool
    """Otherwise the text has conflict markers."""


def by_line(base: str, ours: str, theirs: str) -> Merged:
    if ours in (base, theirs) or theirs == base:
        return Merged(theirs if ours == base else ours, True)
    with scratch() as git:
        versions = {"yours": ours, "before": base, "forkctl": theirs}  # the names label the markers
        for name, text in versions.items():
            (git.git_dir / name).write_bytes(encode(text.replace("\0", "\N{SYMBOL FOR NULL}")))
        labels = [part for name in versions for part in ("-L", name)]
        result = git.run("merge-file", "-p", *labels, *(git.git_dir / n for n in versions), check=False)
    if not 0 <= result.returncode < 128:
        raise CommandError(["git", "merge-file"], result.returncode, result.output)
    return Merged(decode(result.stdout), result.returncode == 0 and "\0" not in base + ours + theirs)


def of_yaml(base: str, ours: str, theirs: str) -> Merged:
    """Lines conflict if they are merely next to each other, and a key that both sides add may end up twice."""
    lines = by_line(base, ours, theirs)
    if lines.clean and (_load(lines.text) is not None or _load(ours) is None):
        return lines
    old, own, new = _load(base), _load(ours), _load(theirs)
    if old is not None and own is not None and new is not None and _merge_keys(old, own, new):
        editor = pin.editor()
        editor.indent(mapping=2, sequence=4, offset=2)
        editor.dump(own, output := io.StringIO())
        # The YAML writer drops a comment together with the value above it.
        if _comments(ours) - (_comments(base) - _comments(theirs)) <= _comments(output.getvalue()):
            return Merged(output.getvalue(), True)
    return as_conflict(ours, theirs) if lines.clean else lines


def as_conflict(ours: str, theirs: str) -> Merged:
    """For two files with nothing in common to start from."""
    return Merged(by_line("", ours, theirs).text, ours == theirs)


def _comments(text: str) -> set[str]:
    return {comment.strip() for comment in re.findall(r"(?<!\S)#.*", text)}


def _load(text: str) -> dict[str, Any] | None:
    try:
        document = pin.editor().load(text)
    except ruamel.yaml.error.YAMLError:
        return None
    return document if isinstance(document, dict) else None


def _merge_keys(base: dict[str, Any], ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Changes `ours`. False if both sides have changed the same value."""
    for key in dict.fromkeys([*base, *theirs]):
        old, own, new = (side.get(key, _ABSENT) for side in (base, ours, theirs))
        if new in (old, own):
            continue
        if isinstance(own, dict) and isinstance(new, dict):
            if not _merge_keys(old if isinstance(old, dict) else {}, own, new):
                return False
        elif own != old:
            if not (new is None and old is _ABSENT):  # a key with nothing under it adds nothing
                return False
        elif new is _ABSENT:
            del ours[key]
        else:
            ours[key] = new
    return True
