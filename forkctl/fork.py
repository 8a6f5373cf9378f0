"""A fork is a folder with a fork.yaml. This module knows its layout."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pydantic

from forkctl import userfile
from forkctl.declaration import UNDECLARED, Declared, DefaultMatrices, Variables
from forkctl.errors import InputError

FILE_NAME = "fork.yaml"
FOLDERS_FORMAT = 2
"""From this format of fork.yaml on, a patch may have a folder, which an earlier forkctl would overlook."""


class PypiPin(userfile.Section):
    """The llama-cpp-python source package that vendors the pinned commit."""

    version: str
    sha256: str

    @pydantic.field_validator("version")
    @classmethod
    def _version(cls, value: str) -> str:
        if not re.fullmatch(r"\d[\w.+!]*", value):
            raise ValueError(f"`{value}` is not a version, such as 0.3.38")
        return value

    @pydantic.field_validator("sha256")
    @classmethod
    def _hash(cls, value: str) -> str:
        return _hexadecimal(value, 64)


class Upstream(userfile.Section):
    url: str = pydantic.Field(min_length=1)
    commit: str
    pypi: PypiPin | None = None

    @pydantic.field_validator("commit")
    @classmethod
    def _commit(cls, value: str) -> str:
        return _hexadecimal(value, 40)

    def at(self, url: str) -> Self:
        return self.model_copy(update={"url": url})


class _ForkFile(userfile.Section):
    name: str = pydantic.Field("fork", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    upstream: Upstream
    variables: Variables = UNDECLARED
    default_matrices: DefaultMatrices = DefaultMatrices()


def _hexadecimal(value: str, digits: int) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", value.strip().lower()):
        raise ValueError(f"`{value}` is not the full id: write all {digits} hexadecimal digits")
    return value.strip().lower()


@dataclass(frozen=True)
class Fork:
    root: Path
    name: str
    """Shown by the binaries' `--version` and in the names of archives."""
    upstream: Upstream
    variables: Declared = field(default_factory=UNDECLARED.copy, hash=False)
    """The environment variables that its patches read."""
    default_matrices: DefaultMatrices = field(default_factory=DefaultMatrices)
    format: int = FOLDERS_FORMAT

    @classmethod
    def load(cls, root: Path) -> Self:
        document = userfile.read(root / FILE_NAME, FOLDERS_FORMAT)
        content = document.validate(_ForkFile)
        return cls(
            root.resolve(),
            content.name,
            content.upstream,
            content.variables,
            content.default_matrices,
            document.format,
        )

    @classmethod
    def find(cls, start: Path) -> Self:
        """The fork in `start` or a folder above it."""
        root = find_root(start)
        if root is None:
            raise InputError(
                f"There is no {FILE_NAME} in {start.resolve()} or above it.",
                "Run `forkctl init` to start a fork here, or name one with `forkctl -C DIR`.",
            )
        return cls.load(root)

    @property
    def file(self) -> Path:
        return self.root / FILE_NAME

    @property
    def patches_dir(self) -> Path:
        return self.root / "patches"

    @property
    def checkout(self) -> Path:
        return self.root / "llama.cpp"

    @property
    def profiles_dir(self) -> Path:
        return self.root / "builds"

    @property
    def builds_dir(self) -> Path:
        return self.root / "builds" / "out"

    @property
    def matrices_dir(self) -> Path:
        return self.root / "matrices"

    @property
    def results_dir(self) -> Path:
        return self.root / "results"

    @property
    def state_dir(self) -> Path:
        """Locks and journals; ignored by git."""
        return self.root / ".forkctl"


def find_root(start: Path) -> Path | None:
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if (folder / FILE_NAME).is_file()), None)
