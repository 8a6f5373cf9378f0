"""The patches/ folder: the `series` file and the files that it lists."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath

from forkctl import userfile
from forkctl.errors import InputError, suggest
from forkctl.fork import FOLDERS_FORMAT, Fork
from forkctl.series.commits import encode
from forkctl.series.patches import folders
from forkctl.series.patches.folders import NewFile
from forkctl.series.patches.mail import Mail, has_folder, joined, parse
from forkctl.storage import digest

log = logging.getLogger(__name__)

_SUFFIXES = (".patch", ".diff")
_OPTION = re.compile(r"-(?P<reverse>R|-reverse)?(?:(?:p *|-strip[= ])(?P<strip>[0-9]{1,2}|ab))?")


@dataclass(frozen=True)
class PatchFile:
    name: str
    path: Path
    content: bytes = field(default=b"", repr=False)
    """Of the file alone."""
    strip: int | None = None
    """quilt's -pN. Without it, the level follows from the names in the patch."""
    reverse: bool = False
    """quilt's -R."""
    folder: Path | None = None
    """Where the files that it adds belong. None if its name leaves it no such place."""
    files: tuple[NewFile, ...] = field(default=(), repr=False)
    """Those in that folder."""

    @property
    def sha256(self) -> str:
        """Of the file and its folder."""
        rows = [f"\0{f.mode} {hashlib.sha256(f.content).hexdigest()} {f.path}" for f in self.files]
        return hashlib.sha256(self.content + encode("".join(rows))).hexdigest()

    @cached_property
    def mail(self) -> Mail:
        return parse(self.content, self.name)

    @property
    def subject(self) -> str:
        return self.mail.description.subject

    def whole(self) -> bytes:
        """One file that holds all of the patch."""
        return joined(self.content, folders.as_diff(self.files)) if self.files else self.content

    @property
    def options(self) -> str:
        """What follows its name in `series`."""
        return ("" if self.strip is None else f" -p{self.strip}") + (" -R" if self.reverse else "")

    @classmethod
    def of(cls, fork: Fork, name: str, content: bytes) -> "PatchFile":
        """With none of the files in its folder."""
        stem = name.removesuffix(".patch")
        folder = fork.patches_dir / stem
        holds_patches = folder.is_dir() and any(
            _entry_on(fork, line)[0].startswith(f"{stem}/") for line in _lines(fork)
        )
        usable = stem not in (name, "", "series") and not (holds_patches or folder.is_file())
        return cls(name, fork.patches_dir / name, content, folder=folder if usable else None)

    @classmethod
    def read(cls, fork: Fork, name: str) -> "PatchFile":
        patch = cls.of(fork, name, (fork.patches_dir / name).read_bytes())
        return replace(patch, files=folders.read(patch.folder)) if patch.folder else patch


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


def _entry_on(fork: Fork, line: str) -> tuple[str, str]:
    """The name, which may hold spaces, and the options after it."""
    entry = re.sub(r"(^|\s)#.*", "", line).strip().removeprefix("./")
    for end in (len(entry), *(dash.start() for dash in re.finditer(r"\s+-", entry))):
        if os.path.isfile(fork.patches_dir / entry[:end]):  # noqa: PTH113 (Path's raises on a long name)
            return entry[:end], entry[end:]
    name = re.split(r"\s+-\S", entry)[0]
    return name, entry[len(name) :]


def _with_options(patch: PatchFile, options: str) -> PatchFile:
    for option in re.split(r"\s+(?=-)", options)[1:]:
        if not (known := _OPTION.fullmatch(option)) or not (known["reverse"] or known["strip"]):
            raise ValueError(f"the option `{option}` is not supported; -pN and -R are, as in quilt")
        if known["strip"]:
            patch = replace(patch, strip=int(known["strip"].replace("ab", "1")))
        if known["reverse"]:
            patch = replace(patch, reverse=True)
    return patch


def _folder_problems(fork: Fork, patch: PatchFile) -> Iterator[str]:
    folder = f"patches/{patch.name.removesuffix('.patch')}/"
    if not patch.files and has_folder(patch.content):
        yield (
            f"patches/{patch.name} says that it adds the files in {folder}, and there are none. Restore that "
            "folder, or rename it as you did the patch. If the patch adds no files now, delete the line that says so."
        )
    if patch.files and fork.format < FOLDERS_FORMAT:
        yield (
            f"{folder} is named after {patch.name}. If it holds files that this patch adds, write `format: "
            f"{FOLDERS_FORMAT}` in fork.yaml, so that no earlier forkctl builds without them. Otherwise rename it."
        )
    if patch.files and patch.options not in ("", " -p1"):
        yield f"{patch.name} has the folder {folder}, so it cannot have the option{patch.options}."


def scan(fork: Fork) -> Listing:
    """Read the series, and collect its problems rather than stop at the first."""
    folder = fork.patches_dir
    present = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.suffix in _SUFFIXES)
    patches, errors = [], []
    seen: dict[str, int] = {}
    for number, line in enumerate(_lines(fork), 1):
        name, options = _entry_on(fork, line)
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
            try:
                patches.append(_with_options(PatchFile.read(fork, name), options))
                errors += _folder_problems(fork, patches[-1])
            except ValueError as error:
                errors.append(f"{where}: {error}.")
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
            "Make patches/series name each whole patch once, in the order in which they apply.",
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
    return digest(base, [(patch.name + patch.options, patch.sha256) for patch in patches])


def relist(fork: Fork, names: Sequence[str], options: Mapping[str, str] | None = None) -> bytes:
    """`series` with these names, and new `options` for some of them.

    A comment moves with the entry below it; the opening one stays on top.
    """
    lines = [(line, *_entry_on(fork, line)) for line in _lines(fork)]
    if lines and not options and [name for _, name, _ in lines if name] == list(names):
        return series_file(fork).read_bytes()
    options = options or {}
    first = next((i for i, (_, name, _) in enumerate(lines) if name), len(lines))
    blocks: dict[str, list[str]] = {}
    comments: list[str] = []
    for line, name, old in lines[first:]:
        if not name:
            comments.append(line)
        elif name in names:
            blocks[name], comments = (
                [*comments, line.replace(name + old, name + options.get(name, old), 1)],
                [],
            )
    entries = [line for name in names for line in blocks.get(name, [name + options.get(name, "")])]
    opening = [line for line, _, _ in lines[:first]]
    return encode("".join(f"{line}\n" for line in (*opening, *entries, *comments)))
