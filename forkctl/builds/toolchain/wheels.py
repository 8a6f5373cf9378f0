"""Assembles a CUDA 13 toolkit from NVIDIA's wheels."""

import os
import re
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from forkctl import process
from forkctl.errors import CommandError, ForkctlError

_CUDA_ERROR_STUB_LIBRARY = 34
_PIP_SETTINGS = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_NO_DEPS": "0"}
_FIX = "Check pip's access to its index, or install a toolkit and point CUDA_HOME at it."


def fill(root: Path, version: str, cc: Path) -> None:
    major, minor = version.split(".")[:2]
    parts = "nvcc,cublas,cudart,cccl,crt,nvvm,culibos,cupti"
    packages = root / "packages"
    unpack([f"cuda-toolkit[{parts}]=={version}", f"nvidia-nvml-dev=={major}.{minor}.*"], packages)
    for part in (packages / "nvidia" / f"cu{major}").iterdir():
        part.rename(root / part.name)
    for licence in packages.glob("nvidia_cuda_runtime-*.dist-info/**/Licen[sc]e*"):
        shutil.copy(licence, root / "EULA.txt")
    shutil.rmtree(packages)
    (root / "lib64").symlink_to("lib")
    for library in (root / "lib").glob("*.so.*"):
        plain = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not plain.exists():
            plain.symlink_to(library.name)
    _make_driver_stub(root, cc)


def unpack(
    requirements: Sequence[str], folder: Path, what: str = "the CUDA toolkit", fix: str = _FIX
) -> None:
    """pip only downloads them, so a user's settings for where it installs, such as PIP_USER, do not matter."""
    command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--dest={folder}"]
    try:
        process.run([*command, *requirements], env=os.environ | _PIP_SETTINGS)
    except CommandError as error:
        raise ForkctlError(f"Could not download {what}: {error}", fix) from None
    for file in list(folder.glob("*.whl")):
        with zipfile.ZipFile(file) as wheel:
            for member in wheel.infolist():
                path = Path(wheel.extract(member, folder))
                path.chmod(path.stat().st_mode | (member.external_attr >> 16 & 0o111))
        file.unlink()


def _make_driver_stub(root: Path, cc: Path) -> None:
    """The wheels lack a libcuda.so to link against. The linker keeps the dependency only if the stub defines
    the functions used, and its soname makes the binaries load the real driver."""
    header = process.run([cc, "-E", "-P", root / "include" / "cuda.h"]).text
    functions = sorted(set(re.findall(r"\b(cu[A-Z]\w+)\s*\(", header)))
    source = "".join(f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in functions)
    stub = root / "lib" / "stubs" / "libcuda.so"
    stub.parent.mkdir(exist_ok=True)
    process.run(
        [cc, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", stub],
        input=source.encode(),
    )
