"""Assembles a CUDA 12 toolkit from conda-forge. NVIDIA's wheels for CUDA 12 have no nvcc."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from forkctl import process
from forkctl.builds.toolchain import wheels
from forkctl.errors import CommandError, ForkctlError

# conda's own library. It is as large as all else that forkctl needs, so it is fetched only for this.
_INSTALLER = "py-rattler==0.30.*"
_INSTALL = """
import asyncio, os, pathlib, sys, rattler

async def install(prefix, cache, *specs):
    found = await rattler.solve(
        ["conda-forge"], specs, rattler.Gateway(cache), virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(found, prefix, pathlib.Path(cache), show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # its threads can outlive the interpreter, and then crash a run that has succeeded
"""
_PACKAGES = "cuda-nvcc-tools cuda-nvvm-impl cuda-cudart-dev cuda-driver-dev cuda-nvml-dev libcublas-dev cuda-cupti-dev"
# The functions that CUDA and glibc both declare, and the glibc that first did.
_SHARED_WITH_GLIBC = {"sinpi": 41, "cospi": 41, "rsqrt": 42}


def fill(root: Path, version: str) -> None:
    subdir = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
    specs = [f"cuda-version={version}", f"cuda-nvcc-dev_{subdir}", *_PACKAGES.split()]
    by_hand = f"conda create -p DIR -c conda-forge {' '.join(specs)}"
    fix = f"Check the network, or run `{by_hand}` and set CUDA_HOME=DIR."
    scratch = install(root, specs, f"CUDA {version}", fix)
    for header in root.glob("targets/*/include/crt/math_functions.h"):
        header.write_text(agreeing_with_glibc(header.read_text()))
    for licence in scratch.glob("cache/**/cuda-cudart-[0-9]*/info/licenses/LICENSE"):
        shutil.copy(licence, root / "EULA.txt")
    shutil.rmtree(scratch)


def install(root: Path, specs: Sequence[str], what: str, fix: str) -> Path:
    """Installs any of conda-forge's packages. Returns the folder of downloads, for the caller to remove."""
    scratch = root / "download"
    wheels.unpack([_INSTALLER], scratch / "installer", what, fix)
    try:
        process.run(
            [sys.executable, "-P", "-c", _INSTALL, root, scratch / "cache", *specs],
            env=os.environ | {"PYTHONPATH": str(scratch / "installer")},
        )
    except CommandError as error:
        cause = next(reversed(error.output.strip().splitlines()), "no message")
        raise ForkctlError(f"Could not download {what} from conda-forge: {cause}", fix) from None
    return scratch


def agreeing_with_glibc(header: str) -> str:
    """A recent glibc declares these functions `noexcept`, and C++ wants every declaration to say so.

    NVIDIA corrected that in CUDA 13 only, which has no code for the cards that need CUDA 12.
    """
    for name, minor in _SHARED_WITH_GLIBC.items():
        header = re.sub(
            rf"^(extern __DEVICE_FUNCTIONS_DECL__ .* {name}f?\((?:double|float) x\));$",
            rf"\1\n#if defined(__cplusplus) && __GLIBC__ == 2 && __GLIBC_MINOR__ >= {minor}\nnoexcept\n#endif\n;",
            header,
            flags=re.MULTILINE,
        )
    return header
