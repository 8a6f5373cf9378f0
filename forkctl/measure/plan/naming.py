"""What a report calls a build or a model: `NAME=BUILD` and `NAME=MODEL`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from forkctl.errors import InputError

# `cuda:without=PATCH`, a URL and a path all have another sign before their first `=`.
_NAMED = re.compile(r"(\w[\w .+()-]*?)\s*=\s*(\S.*)")


def split(typed: str, base: Path) -> tuple[str | None, str]:
    """The name, if there is one, and what it names. A file's own name may hold a `=`."""
    found = _NAMED.fullmatch(typed)
    return (found[1], found[2]) if found and not os.access(base / typed, os.F_OK) else (None, typed)


def gather(names: Mapping[str, str], axes: Sequence[Sequence[str]], base: Path) -> dict[str, str]:
    """For each name its build or model: those of `names` that the axes hold, and those that they give."""
    typed = [split(text, base) for axis in axes for text in axis]
    given = [(name, value) for name, value in typed if name]
    plain = {value for _, value in typed} - {value for _, value in given}
    found: dict[str, str] = {}
    for name, value in dict.fromkeys([*(item for item in names.items() if item[1] in plain), *given]):
        if name in found or value in found.values():
            twice = f"`{name}` names two things" if name in found else f"`{value}` has two names"
            raise InputError(f"{twice}.", "Give each build and each model one name of its own.")
        found[name] = value
    return found
