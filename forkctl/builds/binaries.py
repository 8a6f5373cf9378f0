"""A build as the later stages see it: a folder of programs, made by forkctl or anyone else."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import pydantic

from forkctl import storage
from forkctl.builds import elf, names, profiles, strangers
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.toolchain import cuda
from forkctl.errors import InputError, suggest
from forkctl.fork import PypiPin

RECORD = "build.json"
FORMAT = 1


class BuildRecord(pydantic.BaseModel, frozen=True):
    """How a build was made. It lies beside bin/, and holds no time or path of its own."""

    format: int = FORMAT
    id: str
    profile: str
    fork: str
    version: str
    upstream_url: str
    upstream_commit: str
    upstream_time: int
    pypi: PypiPin | None
    """The llama-cpp-python release that the fork paired with this commit."""
    tree: str
    patches: dict[str, str]
    """File name and SHA-256, in the order applied."""
    unexported: bool
    foreign: bool = False
    """Whether it holds code from another ref than the pin."""
    native: bool
    lean: Kernels | None
    options: dict[str, str]
    targets: tuple[str, ...]
    toolchain: dict[str, str]
    web_ui: bool = False
    release: str | None = None
    """The version that it is published as."""

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            content = json.loads(file.read_bytes())
            storage.check_format(content.get("format"), FORMAT, file)
            return cls.model_validate(content)
        except (ValueError, AttributeError):
            raise InputError(f"{file} is damaged.", f"Delete {file.parent} and build it again.") from None


@dataclass(frozen=True)
class Build:
    name: str
    bin_dir: Path
    record: BuildRecord | None
    unsigned: bool = False
    """For an archive that anyone may have made, whose programs are then confined as a ref's are."""

    BACKENDS: ClassVar = ("cuda", "hip", "musa", "sycl", "metal", "vulkan", "opencl")

    @classmethod
    def open(cls, folder: Path, name: str) -> Self:
        """`folder` holds the programs, or has them in bin/ or build/bin/, at most one folder further down."""
        places = [f"{top}{inner}" for top in ("", "*/") for inner in ("", "bin/", "build/bin/")]
        for place in places:
            found = {file.parent for file in folder.glob(f"{place}llama-*") if _is_program(file)}
            if len(found) > 1:
                raise InputError(f"{name} holds several builds.", f"Name one of them, such as {min(found)}.")
            if found:
                bin_dir = found.pop().resolve()
                record = bin_dir.parent / RECORD
                return cls(name, bin_dir, BuildRecord.read(record) if record.is_file() else None)
        raise InputError(
            f"{name} holds no llama.cpp programs.", "Name the folder that has llama-server or llama-bench."
        )

    @property
    def label(self) -> str:
        """The name, and whatever makes it other than that name suggests."""
        record = self.record
        if record is None:
            return self.name
        marks = [record.profile] if record.profile != self.name else []
        marks += [mark for mark in ("lean", "unexported") if getattr(record, mark)]
        return f"{self.name} ({', '.join(marks)})" if marks else self.name

    @property
    def foreign(self) -> bool:
        return self.unsigned or bool(self.record and self.record.foreign)

    @property
    def cuda_version(self) -> str | None:
        return self.record.toolchain.get("cuda") if self.record else None

    @property
    def architectures(self) -> list[str]:
        return profiles.architectures(self.record.options) if self.record else []

    def confinement(
        self, command: Sequence[str], env: Mapping[str, str], read: Iterable[Path] = ()
    ) -> Callable[[], None] | None:
        """What the process of one of its programs must call first, if the code is a ref's."""
        return strangers.for_program(command, env, [self.bin_dir, *read]) if self.foreign else None

    @property
    def library_dirs(self) -> list[Path]:
        """Where its own libraries are: beside the programs, in its CMake tree, or in an installed tree's lib/."""
        installed = [self.bin_dir.parent / name for name in ("lib", "lib64")]
        return [*self._built_dirs, *(folder for folder in installed if any(folder.glob("libggml*")))]

    @property
    def _built_dirs(self) -> list[Path]:
        """ik_llama.cpp leaves each library in the folder of its source."""
        folders = [self.bin_dir.parent / name for name in ("ggml/src", "src", "examples/mtmd")]
        return [self.bin_dir, *(folder for folder in folders if any(folder.glob("lib*.so*")))]

    def libraries(self, pattern: str) -> list[Path]:
        return sorted({file.resolve() for folder in self.library_dirs for file in folder.glob(pattern)})

    def program(self, name: str) -> Path:
        programs = [file.name for file in self.bin_dir.iterdir() if _is_program(file)]
        if name not in programs:
            raise InputError(f"The build {self.name} has no program `{name}`.", self._advice(name, programs))
        return self.bin_dir / name

    def _advice(self, name: str, programs: list[str]) -> str:
        record = self.record
        mistyped = f"llama-{name}" in programs or difflib.get_close_matches(name, programs, cutoff=0.88)
        if record is None or mistyped or not re.fullmatch(r"\w[\w.+-]*", name):
            return suggest(f"llama-{name}" if f"llama-{name}" in programs else name, programs)
        file = f"builds/{names.profile_in(record.profile)}.yaml"
        if "all" in record.targets or name in record.targets:
            fix = f"check that its CMake option is on in {file}: LLAMA_BUILD_TESTS, say, or LLAMA_BUILD_EXAMPLES"
        else:
            target = "llama-app" if name == "llama" else name
            fix = f"write `targets: [{', '.join([*record.targets, target])}]` in {file}, and build again"
        return f"It has {', '.join(sorted(programs))}. If `{name}` is one of llama.cpp's, {fix}."

    @property
    def backend(self) -> str:
        """`cuda`, another GPU back end, or `cpu`."""
        if self.cuda_version:
            return "cuda"
        for backend in self.BACKENDS:
            if self.libraries(f"libggml-{backend}.*"):
                return backend
        return "cuda" if any(elf.contains(file, b"ggml_cuda_init") for file in self._holding_ggml) else "cpu"

    @property
    def _holding_ggml(self) -> list[Path]:
        """With no library of its own, a back end is in libggml, as in ik_llama.cpp, or linked into the programs."""
        return self.libraries("libggml.*") or self._measured

    @property
    def _measured(self) -> list[Path]:
        return [file for name in ("llama-server", "llama-bench") if (file := self.bin_dir / name).exists()]

    def code_of(self, program: str) -> list[Path]:
        """A program or library, and those libraries of this build that it loads."""
        start = self.libraries(f"{program}.*") if program.startswith("lib") else [self.program(program)]
        files = {*start, *self.libraries("libggml*")}
        pending = list(start)
        while pending:
            for name in elf.needed(pending.pop()):
                if name.startswith(("libllama", "libmtmd")):
                    new = set(self.libraries(name)) - files
                    files |= new
                    pending += new
        return sorted(files)

    def has_cuda_graphs(self) -> bool:
        files = self.libraries("libggml-cuda.*") or self._holding_ggml
        return any(elf.contains(file, b"GGML_CUDA_DISABLE_GRAPHS\0") for file in files)

    def is_lean(self) -> bool:
        """The library tells too, since a bin/ may have been copied without its record."""
        if self.record:
            return bool(self.record.lean)
        return any(elf.contains(f, b"this lean CUDA build") for f in self.libraries("libggml-cuda.*"))

    def fingerprint(self) -> str:
        """Of the code itself. The programs are mere stubs over libraries, so those count too."""
        files = [*self._measured, *self.libraries("libggml*"), *self.libraries("libllama*")]
        return storage.digest(sorted(storage.sha256_of(file) for file in files))

    def library_path(self) -> str:
        """LD_LIBRARY_PATH for its programs. It outranks $ORIGIN, so the build's own folder goes first."""
        own = [path for path in map(str, self._built_dirs) if os.pathsep not in path]  # it has no quoting
        folders = [*own, *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
        if self.backend == "cuda":
            folders += cuda.runtime_folders(self.cuda_version)
        return os.pathsep.join(dict.fromkeys(filter(None, folders)))


def _is_program(file: Path) -> bool:
    return file.is_file() and os.access(file, os.X_OK) and not file.name.startswith("lib")
