"""The files that `init` gives a fork. The fork keeps a record of them, from which `upgrade` tells its own edits."""

import json
import re
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import pydantic

from forkctl import __version__, storage
from forkctl.errors import InputError
from forkctl.fork import FILE_NAME, Fork, Upstream
from forkctl.series.commits import decode, encode
from forkctl.series.patches import folders, quilt
from forkctl.series.upstream import pin

RECORD = ".forkctl-base.json"

_FIRST_RELEASE = Path(__file__).with_name("release-0.1.0.json")  # whose `init` left no record
_COPIED = (
    "builds/*.yaml",
    "matrices/**/*",
    *(f".github/workflows/{name}.yml" for name in ("upstream", "kernels", "release")),
)
NO_PATCHES = """default_matrices: {gpu: stock-cuda, cpu: stock-cpu}
variables:  # those that your patches read, each as `NAME: switch`, `NAME: count` or `NAME: text`
"""


def bundled_fork() -> Fork:
    """A wheel holds it; in an editable install it is the repository."""
    package = Path(__file__).parent.parent
    return Fork.load(package / "bundled" if (package / "bundled" / FILE_NAME).exists() else package.parent)


def _added_by(patch: quilt.PatchFile) -> dict[str, folders.NewFile]:
    """The files in its folder, by their names in the fork."""
    return {f"patches/{patch.name.removesuffix('.patch')}/{file.path}": file for file in patch.files}


@dataclass(frozen=True)
class Version:
    """A template, read as a fork."""

    pin: Upstream
    patches: tuple[quilt.PatchFile, ...]
    files: dict[str, str]
    """All but the series."""


@dataclass(frozen=True)
class Template:
    version: str
    """Of the forkctl that it came with."""
    empty: bool
    """Whether it is that of `init --empty`, with no patches, and a pin of the user's choice."""
    files: dict[str, str]
    format: int = 1
    executable: tuple[str, ...] = ()

    @classmethod
    def bundled(cls, *, empty: bool) -> Self:
        fork = bundled_fork()
        patterns = _COPIED if empty else (*_COPIED, "patches/**/*", FILE_NAME)
        series = [] if empty else quilt.load(fork, warn=False)
        added = {name: file for patch in series for name, file in _added_by(patch).items()}
        homes = {patch.folder for patch in series}
        paths = [path for pattern in patterns for path in sorted(fork.root.glob(pattern))]
        files = {name: decode(file.content) for name, file in added.items()} | {
            path.relative_to(fork.root).as_posix(): decode(path.read_bytes())
            for path in paths
            if path.is_file() and path.name[0] != "." and homes.isdisjoint(path.parents)
        }
        if empty:
            # A matrix that sets one of the bundled patches' variables would be refused here.
            files = {name: text for name, text in files.items() if not any(v in text for v in fork.variables)}
            files |= {"patches/series": "", FILE_NAME: decode(pin.new_file(fork.upstream)) + NO_PATCHES}
        executable = tuple(name for name, file in added.items() if file.mode == folders.EXECUTABLE)
        return cls(__version__, empty, files, executable=executable)

    @classmethod
    def of(cls, fork: Fork) -> Self:
        """What the fork was made from, or last upgraded to."""
        if (fork.root / RECORD).exists():
            return cls._read(fork.root / RECORD)
        first = cls._read(_FIRST_RELEASE)
        if any(f"patches/{patch.name}" in first.files for patch in quilt.scan(fork).patches):
            return first
        old = first.opened()
        return replace(first, empty=True, files=old.files | {FILE_NAME: decode(pin.new_file(old.pin, 1))})

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            data = json.loads(path.read_bytes())
            storage.check_format(data["format"], cls.format, path)
            template = pydantic.TypeAdapter(cls).validate_python(data)
            names = [PurePosixPath(name) for name in template.files]
            intact = FILE_NAME in template.files and not any(
                n.is_absolute() or ".." in n.parts for n in names
            )
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise InputError(
                f"{path} is damaged.",
                "Restore it from version control. If you delete it, the fork is taken for one of forkctl 0.1.0.",
            )
        if _numbers(template.version) > _numbers(__version__):
            raise InputError(
                f"This fork is of forkctl {template.version}, which is later than this one, {__version__}.",
                "Install that forkctl or a later one.",
            )
        return template

    def record(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def opened(self) -> Version:
        with tempfile.TemporaryDirectory(prefix="forkctl-") as folder:
            for name, text in self.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(encode(text))
            for name in self.files.keys() & self.executable:
                folders.make_executable(Path(folder, name))
            fork = Fork.load(Path(folder))
            series = quilt.load(fork, warn=False)
        listed = {"patches/series", *(f"patches/{patch.name}" for patch in series)}
        listed |= {name for patch in series for name in _added_by(patch)}
        return Version(fork.upstream, series, {n: text for n, text in self.files.items() if n not in listed})


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]
