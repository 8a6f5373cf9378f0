"""The host's C and C++ compilers, and the build tools."""

import contextlib
import importlib
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from forkctl import process
from forkctl.errors import ForkctlError

INSTALL_COMPILER = "Install one, such as with `apt-get install g++`, or name one with CXX."

_LEAST_CMAKE = (3, 24)
_LEAST_CMAKE_FOR_LEAN = (4, 1)  # an earlier one ignores CUDA_LINKER_LAUNCHER, and fails only when it links
_TOOL_FOLDERS = {"cmake": "CMAKE_BIN_DIR"}

# Flags in these would change a build without changing its identity. SOURCE_DATE_EPOCH would also turn
# ggml's AVX defaults off; nothing in a build records the time, so it is not needed.
HIDDEN_INPUTS = (
    "CFLAGS",
    "CXXFLAGS",
    "CPPFLAGS",
    "LDFLAGS",
    "CUDAFLAGS",
    "CUDAARCHS",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "CMAKE_TOOLCHAIN_FILE",
    "SOURCE_DATE_EPOCH",
)


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str
    """The first line of `--version`."""


def describe(name: str) -> Compiler:
    path = shutil.which(name)
    if path is None:
        raise ForkctlError(f"The compiler `{name}` was not found.", INSTALL_COMPILER)
    return Compiler(Path(path).absolute(), process.run([path, "--version"]).text.partition("\n")[0])


def find_cxx(named: str | None = None) -> Compiler:
    name = named or os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++", "c++")), None)
    if name is None:
        raise ForkctlError("There is no C++ compiler on the PATH.", INSTALL_COMPILER)
    return describe(name)


def find_cc(cxx: Compiler, named: str | None = None) -> Compiler:
    """By default the C compiler of the same family and version as `cxx`."""
    twin = cxx.path.with_name(cxx.path.name.replace("clang++", "clang").replace("g++", "gcc"))
    return describe(
        named or os.environ.get("CC") or (str(twin) if twin != cxx.path and twin.exists() else "cc")
    )


def other_cxx_compilers() -> list[str]:
    """Versioned compilers on the PATH, such as g++-13: the newest GCC first."""
    names = {file.name for folder in os.get_exec_path() for file in Path(folder).glob("*g++-[0-9]*")}
    matches = [match for name in names if (match := re.fullmatch(r"(clan)?g\+\+-(\d+)", name))]
    return [match[0] for match in sorted(matches, key=lambda m: (bool(m[1]), -int(m[2])))]


def check_cxx(cxx: Compiler) -> None:
    """Find missing headers or an old compiler now, not minutes into a build."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text(
            "#include <optional>\n#include <pthread.h>\nint main() { return *std::optional(0); }\n"
        )
        result = process.run([cxx.path, "-std=c++17", source, "-o", source.with_suffix("")], check=False)
    if result.returncode != 0:
        cause = next((line for line in result.output.splitlines() if "error" in line), result.output.strip())
        raise ForkctlError(
            f"{cxx.path} cannot build a C++17 program: {cause}",
            "Install the C and C++ headers (`apt-get install build-essential`), or name another compiler with CXX.",
        )


def build_tool(name: str) -> Path:
    """cmake or ninja: that installed with forkctl, wherever pip put it, before any other."""
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    with contextlib.suppress(ImportError, AttributeError):
        folders.insert(0, getattr(importlib.import_module(name), _TOOL_FOLDERS.get(name, "BIN_DIR")))
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if path is None:
        raise ForkctlError(f"`{name}` was not found.", f"Run `{sys.executable} -m pip install {name}`.")
    return Path(path)


def cmake_version() -> str:
    """Of the program that will run."""
    return describe(str(build_tool("cmake"))).version.split()[-1]


def check_cmake(version: str, lean: bool) -> None:
    least, what = (_LEAST_CMAKE_FOR_LEAN, "A lean build") if lean else (_LEAST_CMAKE, "A build")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
        raise ForkctlError(
            f"{what} needs CMake {least[0]}.{least[1]} or later, and {build_tool('cmake')} is {version}.",
            f"Run `{sys.executable} -m pip install --upgrade cmake`.",
        )
