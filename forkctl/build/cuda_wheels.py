"""Assembles a CUDA toolkit from NVIDIA's wheels, for machines that have no complete one."""

import re
import shutil
import sys
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.errors import CommandError, ForkctlError
from forkctl.host import resources

VERSION = "13.0.2"
_REQUIREMENTS = (
    f"cuda-toolkit[nvcc,cublas,cudart,cccl,crt,nvvm,culibos,cupti]=={VERSION}",
    "nvidia-nvml-dev==13.0.*",
)
_CUDA_ERROR_STUB_LIBRARY = 34


def folder() -> Path:
    return storage.cache_dir() / "toolkits" / f"cuda-{VERSION}"


def assemble(cc: Path) -> Path:
    root = folder()
    with storage.locked(root, "the CUDA toolkit"):
        if root.exists():
            return root
        resources.require_disk(root, 3 * resources.GIB, "The CUDA toolkit")
        with (
            progress.task(f"Assembling CUDA {VERSION} from NVIDIA's wheels"),
            storage.staged(root) as staging,
        ):
            _download(staging)
            (staging / "lib64").symlink_to("lib")
            for library in (staging / "lib").glob("*.so.*"):
                plain = library.with_name(library.name.partition(".so.")[0] + ".so")
                if not plain.exists():
                    plain.symlink_to(library.name)
            _make_driver_stub(staging, cc)
    return root


def _download(root: Path) -> None:
    packages = root / "packages"
    try:
        process.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--only-binary=:all:",
                f"--target={packages}",
                *_REQUIREMENTS,
            ]
        )
    except CommandError as error:
        raise ForkctlError(
            f"Could not download the CUDA toolkit: {error}",
            "Check pip's access to its index, or install a toolkit and point CUDA_HOME at it.",
        ) from None
    for part in (packages / "nvidia" / f"cu{VERSION.partition('.')[0]}").iterdir():
        part.rename(root / part.name)
    for licence in packages.glob("nvidia_cuda_runtime-*.dist-info/**/Licen[sc]e*"):
        shutil.copy(licence, root / "EULA.txt")
    shutil.rmtree(packages)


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
