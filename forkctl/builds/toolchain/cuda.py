"""Finds a CUDA toolkit, and checks it against the architectures, the host compiler and the driver."""

import contextlib
import logging
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl import process, storage
from forkctl.builds.toolchain import compilers, runtime
from forkctl.builds.toolchain.bundled import BUNDLES
from forkctl.errors import ForkctlError, InputError
from forkctl.host import gpu

log = logging.getLogger(__name__)

LEAST_DRIVER = {11: "450", 12: "525", 13: "580"}
_NEEDED = ("cuda_runtime.h", "cublas_v2.h", "nvml.h", "libcudart.so", "libcublas.so", "libcuda.so")
_PROBE = """
#include <cmath>
#include <string>
#include <cublas_v2.h>
__global__ void scale(float * x) { x[threadIdx.x] *= rsqrtf(x[0]); }
void launch(float * x) { scale<<<1, 32>>>(x); }
"""
_LIBC_CLASH = "exception specification"


@dataclass(frozen=True)
class Toolkit:
    root: Path

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    def find(self, name: str) -> Path | None:
        """A header or library, in any of the layouts of NVIDIA, conda and Debian."""
        places = ["include"] if name.endswith(".h") else ["lib64", "lib", "lib/*-gnu"]
        patterns = [
            f"{prefix}{place}/{stubs}{name}"
            for prefix in (
                "targets/*/",
                "",
                "extras/CUPTI/",
            )  # conda's lib/ has a libstdc++ and a libgomp too
            for place in places
            for stubs in ("", "stubs/")
        ]
        return next((file for pattern in patterns for file in self.root.glob(pattern) if file.exists()), None)

    def missing(self) -> list[str]:
        return [name for name in _NEEDED if not self.find(name)] + ([] if self.nvcc.exists() else ["nvcc"])

    def version(self) -> str:
        match = re.search(r"V(\d+\.\d+\.\d+)", process.run([self.nvcc, "--version"]).text)
        if not match:
            raise ForkctlError(
                f"{self.nvcc} does not tell its version.", "Point CUDA_HOME at a CUDA toolkit."
            )
        return match[1]

    def has_version(self, version: str) -> bool:
        with contextlib.suppress(ForkctlError):
            return self.version() == version
        return False

    def architectures(self) -> list[int]:
        listed = process.run([self.nvcc, "--list-gpu-arch"]).text
        return sorted({int(number) for number in re.findall(r"compute_(\d+)", listed)})


def installed_toolkits() -> Iterator[Toolkit]:
    """Whole or not, in the order of preference."""
    nvccs = [os.environ.get("CUDACXX"), shutil.which("nvcc")]
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    roots += [str(Path(nvcc).resolve().parent.parent) for nvcc in nvccs if nvcc]
    roots += ["/usr/local/cuda", "/opt/cuda"]
    for root in dict.fromkeys(Path(root).resolve() for root in roots if root):
        if any((root / name).is_dir() for name in ("include", "targets")) and (root / "bin/nvcc").exists():
            yield Toolkit(root)


def available_toolkits() -> list[Toolkit]:
    """The complete ones that need no download."""
    candidates = [*installed_toolkits(), *(Toolkit(bundle.folder) for bundle in BUNDLES)]
    return [toolkit for toolkit in candidates if not toolkit.missing()]


def runtime_folders(version: str | None) -> list[str]:
    """For the library path, that of `version` first. The libraries have their major version in their names."""
    toolkits = available_toolkits()
    if version and toolkits[1:]:
        toolkits.sort(key=lambda toolkit: not toolkit.has_version(version))
    folders = [file.parent for toolkit in toolkits if (file := toolkit.find("libcudart.so"))]
    return [str(folder) for folder in (*folders, *runtime.folders())]


def number_of(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))


def native_architectures() -> tuple[str, ...]:
    return tuple(sorted({"{}{}-real".format(*device.capability) for device in gpu.devices()}))


def means_native(requested: Sequence[str]) -> bool:
    return _names(requested) in ([], ["native"])


def _names(requested: Sequence[str]) -> list[str]:
    return [name for text in requested for name in re.split(r"[;,\s]+", text.lower()) if name]


def architectures(requested: Sequence[str]) -> tuple[str, ...]:
    """CMake's names for them. `90`, `9.0` and `sm_90` mean `90-real`; none or `native` means the GPUs here."""
    names = native_architectures() if means_native(requested) else _names(requested)
    if not names:
        raise InputError(
            "There is no NVIDIA GPU here to tell which CUDA architecture to build for.",
            "Name it: `--cuda-arch 89` for an RTX 4090, 86 for an RTX 3090, 90 for an H100, 120 for an RTX 5090.",
        )
    result = []
    for name in names:
        match = re.fullmatch(r"(?:sm_?)?(\d{2,3}[af]?)(-real|-virtual)?", name.replace(".", ""))
        if not match:
            raise InputError(f"`{name}` is not a CUDA architecture.", "Write it as 90, 90-real or 120a-real.")
        result.append(match[1] + (match[2] or "-real"))
    return tuple(dict.fromkeys(result))


def check(toolkit: Toolkit, version: str, wanted: Sequence[str]) -> None:
    known = toolkit.architectures()
    for architecture in wanted:
        if number_of(architecture) not in known:
            raise InputError(
                f"CUDA {version} does not know the architecture {architecture}.",
                f"Choose from {', '.join(map(str, known))} with --cuda-arch, or point CUDA_HOME at "
                "a toolkit that has it.",
            )
    check_driver(version, virtual=any(a.endswith("-virtual") for a in wanted))


def driver_runs(version: str) -> bool:
    """A driver runs real code from every toolkit of its major version. With no GPU, the build is for elsewhere."""
    driver = gpu.driver_cuda_version() if gpu.devices() else None
    return driver is None or int(version.partition(".")[0]) <= driver[0]


def check_driver(version: str, virtual: bool = False) -> None:
    driver = gpu.driver_cuda_version() if gpu.devices() else None
    major, minor = (int(part) for part in version.split(".")[:2])
    if driver is None or (major, minor) <= driver:
        return
    problem = f"The toolkit is CUDA {major}.{minor}, and the driver runs CUDA up to {driver[0]}.{driver[1]}"
    if major > driver[0]:
        raise ForkctlError(
            f"{problem}: the binaries would not start here.",
            f"Install driver {LEAST_DRIVER.get(major, 'a newer one')} or later, or a CUDA {driver[0]} toolkit and "
            "point CUDA_HOME at it. To build for another machine, set CUDA_VISIBLE_DEVICES to nothing.",
        )
    if virtual:
        log.warning("%s: it cannot compile this toolkit's PTX. Use -real architectures.", problem)


def host_candidates(preferred: compilers.Compiler, named: str | None) -> Iterator[compilers.Compiler]:
    if named := named or os.environ.get("CUDAHOSTCXX"):
        yield compilers.describe(named)
    else:
        yield preferred
        yield from map(compilers.describe, compilers.other_cxx_compilers())


def host_compiler(toolkit: Toolkit, preferred: compilers.Compiler, named: str | None) -> compilers.Compiler:
    """`preferred` if nvcc compiles with it, else another on the PATH with which it does."""
    candidates = host_candidates(preferred, named)
    first = next(candidates)
    problem = _refusal(toolkit, first)
    if problem is None:
        return first
    if _LIBC_CLASH in problem:
        raise ForkctlError(
            f"CUDA {toolkit.version()} does not compile against this C library: {problem}",
            "Use CUDA 13.2 or later, or leave the choice of toolkit to forkctl.",
        )
    for other in candidates:
        if _refusal(toolkit, other) is None:
            log.info("nvcc does not accept %s; using %s for CUDA.", first.version, other.path)
            return other
    limit = re.search(r"later than (\d+)", problem)
    raise ForkctlError(
        f"nvcc cannot compile with {first.version}: {problem}",
        f"Install {f'g++-{limit[1]}' if limit else 'a compiler that this toolkit supports'}, "
        "which forkctl will find on the PATH, or name one with CUDAHOSTCXX.",
    )


def forget_probes() -> None:
    shutil.rmtree(_probes(), ignore_errors=True)


def _probes() -> Path:
    return storage.cache_dir() / "toolkits" / "probes"


def _refusal(toolkit: Toolkit, compiler: compilers.Compiler) -> str | None:
    """The first error in compiling a kernel. That takes seconds, so a success is remembered for these very tools."""
    times = [file.stat().st_mtime_ns for file in (toolkit.nvcc, compiler.path)]
    passed = _probes() / storage.digest(toolkit.root, compiler, times, platform.libc_ver())
    if passed.exists():
        return None
    env = {name: value for name, value in os.environ.items() if name not in compilers.HIDDEN_INPUTS}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(_PROBE)
        flags = ["-std=c++17", f"-arch=sm_{toolkit.architectures()[-1]}", "-Xcompiler=-fsyntax-only", "-c"]
        command = [str(toolkit.nvcc), "-ccbin", str(compiler.path), *flags, "probe.cu"]
        result = process.run(command, cwd=Path(folder), env=env, check=False)
    if result.returncode != 0:
        errors = (line for line in result.output.splitlines() if re.search(r"\b(error|fatal)\b", line))
        return next(errors, result.output.strip()).partition(" The nvcc flag")[0]
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs the time again
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None
