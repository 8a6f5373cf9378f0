"""The patches/ folder: the `series` file and the files that it lists."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from forkctl import userfile
from forkctl.errors import InputError, suggest
from forkctl.fork import Fork
from forkctl.storage import digest

log = logging.getLogger(__name__)

_SUFFIXES = (".patch", ".diff")


@dataclass(frozen=True)
class PatchFile:
    name: str
    path: Path
    sha256: str
    content: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def of(cls, fork: Fork, name: str, content: bytes) -> "PatchFile":
        return cls(name, fork.patches_dir / name, hashlib.sha256(content).hexdigest(), content)


@dataclass(frozen=True)
class Listing:
    patches: tuple[PatchFile, ...]
    errors: tuple[str, ...]
    unlisted: tuple[str, ...]
    """A warning for each patch file that `series` does not name."""


def series_file(fork: Fork) -> Path:
    return fork.patches_dir / "series"


def _lines(fork: Fork) -> list[str]:
    try:
        content = series_file(fork).read_bytes()
    except FileNotFoundError:
        return []
    return userfile.decode(content)[0].splitlines()


def _name_on(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip().removeprefix("./")


def scan(fork: Fork) -> Listing:
    """Read the series, and collect its problems rather than stop at the first."""
    folder = fork.patches_dir
    present = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.suffix in _SUFFIXES)
    patches, errors = [], []
    seen: dict[str, int] = {}
    for number, name in enumerate(map(_name_on, _lines(fork)), 1):
        if not name:
            continue
        where = f"patches/series:{number}"
        if name in seen:
            errors.append(f"{where}: {name} is a duplicate of line {seen[name]}.")
        elif PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            errors.append(f"{where}: {name} is outside patches/.")
        elif not (folder / name).is_file():
            errors.append(f"{where}: {name} is missing from patches/.")
        else:
            patches.append(PatchFile.of(fork, name, (folder / name).read_bytes()))
        seen.setdefault(name, number)
    if present and not series_file(fork).exists():
        errors.append("patches/series is missing.")
    unlisted = [
        f"patches/{name} is not listed in patches/series, so it is not applied."
        for name in present
        if name not in seen and not PurePath(name).name.startswith(".")
    ]
    return Listing(tuple(patches), tuple(errors), tuple(unlisted))


def load(fork: Fork, *, warn: bool = True) -> tuple[PatchFile, ...]:
    listing = scan(fork)
    if listing.errors:
        raise InputError(
            "\n".join(listing.errors + listing.unlisted),
            "Make patches/series name each patch file once, in the order in which they apply.",
        )
    for warning in listing.unlisted if warn else ():
        log.warning("%s", warning)
    return listing.patches


def select(patches: Sequence[PatchFile], names: Sequence[str]) -> tuple[PatchFile, ...]:
    """The named patches in series order. A name may leave out the suffix."""
    known = {p.name.removesuffix(p.path.suffix): p for p in patches} | {p.name: p for p in patches}
    for name in names:
        if name not in known:
            raise InputError(f"`{name}` is not in patches/series.", suggest(name, (p.name for p in patches)))
    chosen = {known[name] for name in names}
    return tuple(patch for patch in patches if patch in chosen)


def fingerprint(base: str, patches: Sequence[PatchFile]) -> str:
    """Changes whenever the commits that the series makes could."""
    return digest(base, [(patch.name, patch.sha256) for patch in patches])


def relist(fork: Fork, names: Sequence[str]) -> bytes:
    """`series` with these names. A comment moves with the entry below it; the opening one stays on top."""
    lines = _lines(fork)
    if lines and [name for name in map(_name_on, lines) if name] == list(names):
        return series_file(fork).read_bytes()
    first = next((i for i, line in enumerate(lines) if _name_on(line)), len(lines))
    blocks: dict[str, list[str]] = {}
    comments: list[str] = []
    for line in lines[first:]:
        if not _name_on(line):
            comments.append(line)
        elif _name_on(line) in names:
            blocks[_name_on(line)], comments = [*comments, line], []
    entries = [line for name in names for line in blocks.get(name, [name])]
    return "".join(f"{line}\n" for line in (*lines[:first], *entries, *comments)).encode(
        errors="surrogateescape"
    )
