"""cudart and cuBLAS from NVIDIA's wheels, for programs on a machine that has no toolkit."""

import ctypes
import os
import sys
from pathlib import Path

from forkctl import progress, storage
from forkctl.builds.toolchain import wheels

PATTERNS = ("nvidia/cu[0-9]*/lib", "nvidia/cuda_runtime/lib", "nvidia/cublas/lib")
"""Where the wheels put them. Those of CUDA 12 have a folder each."""


def requirement(version: str) -> str:
    return "cuda-toolkit[cublas,cudart]=={}.{}.*".format(*version.split("."))


def folders() -> list[Path]:
    """Of those that are installed beside forkctl, or were fetched."""
    places = [*map(Path, filter(None, sys.path)), *(storage.cache_dir() / "toolkits").glob("runtime-*")]
    return [folder for place in places for pattern in PATTERNS for folder in place.glob(pattern)]


def provide(version: str, library_path: str) -> None:
    """Fetches them unless the loader will find them. Without them a release would run on the CPU in silence."""
    major = version.partition(".")[0]
    if all(_is_found(f"{name}.so.{major}", library_path) for name in ("libcudart", "libcublas")):
        return

    def fill(folder: Path) -> None:
        fix = "Check pip's access to its index, or put the release's -cudart archive beside it."
        with progress.task("Fetching cudart and cuBLAS from NVIDIA's wheels"):
            wheels.unpack([requirement(version)], folder, "the CUDA runtime", fix)

    storage.made_once(storage.cache_dir() / "toolkits" / f"runtime-{major}", "the CUDA runtime", fill)


def _is_found(library: str, library_path: str) -> bool:
    if any(Path(folder, library).exists() for folder in library_path.split(os.pathsep)):
        return True
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
