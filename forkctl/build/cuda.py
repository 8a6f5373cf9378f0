"""Finds a CUDA toolkit, and checks it against the architectures, the host compiler and the driver."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl import process
from forkctl.build import compilers, cuda_wheels
from forkctl.errors import ForkctlError, InputError
from forkctl.host import gpu

log = logging.getLogger(__name__)

LEAST_DRIVER = {11: "450", 12: "525", 13: "580"}
_NEEDED = ("cuda_runtime.h", "cublas_v2.h", "nvml.h", "libcudart.so", "libcublas.so", "libcuda.so")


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
            for prefix in ("", "targets/*/", "extras/CUPTI/")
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


def installed_toolkits() -> Iterator[Toolkit]:
    """Whole or not, in the order of preference."""
    nvccs = [os.environ.get("CUDACXX"), shutil.which("nvcc")]
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    roots += [str(Path(nvcc).resolve().parent.parent) for nvcc in nvccs if nvcc]
    roots += ["/usr/local/cuda", "/opt/cuda"]
    for root in dict.fromkeys(Path(root).resolve() for root in roots if root):
        if (root / "include").is_dir() and (root / "bin/nvcc").exists():
            yield Toolkit(root)


def available_toolkit() -> Toolkit | None:
    """A complete toolkit that needs no download."""
    candidates = [*installed_toolkits(), Toolkit(cuda_wheels.folder())]
    return next((toolkit for toolkit in candidates if not toolkit.missing()), None)


def obtain_toolkit(named_root: str | None, cc: Path) -> Toolkit:
    if named_root:
        toolkit = Toolkit(Path(named_root).expanduser())
        if missing := toolkit.missing():
            raise InputError(
                f"The CUDA toolkit in {named_root} lacks {', '.join(missing)}.",
                "Install the rest of it, or remove CUDAToolkit_ROOT and forkctl will assemble one.",
            )
        return toolkit
    if found := available_toolkit():
        return found
    for partial in installed_toolkits():
        log.info("The CUDA toolkit in %s lacks %s.", partial.root, ", ".join(partial.missing()))
    _check_driver(cuda_wheels.VERSION)  # before the download
    return Toolkit(cuda_wheels.assemble(cc))


def architectures(requested: Sequence[str]) -> tuple[str, ...]:
    """CMake's names for them. `90`, `9.0` and `sm_90` mean `90-real`; none or `native` means the GPUs here."""
    names = [name for text in requested for name in re.split(r"[;,\s]+", text.lower()) if name]
    if names in ([], ["native"]):
        names = sorted({"{}{}".format(*device.capability) for device in gpu.devices()})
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
    known = re.findall(r"compute_(\d+)", process.run([toolkit.nvcc, "--list-gpu-arch"]).text)
    for architecture in wanted:
        if re.sub(r"\D", "", architecture) not in known:
            raise InputError(
                f"CUDA {version} does not know the architecture {architecture}.",
                f"Choose from {', '.join(sorted(known, key=int))} with --cuda-arch, or point CUDA_HOME at "
                "a toolkit that has it.",
            )
    _check_driver(version, virtual=any(a.endswith("-virtual") for a in wanted))


def _check_driver(version: str, virtual: bool = False) -> None:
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


def host_compiler(toolkit: Toolkit, preferred: compilers.Compiler, named: str | None) -> compilers.Compiler:
    """`preferred` if nvcc takes it, else another on the PATH that it does take."""
    named = named or os.environ.get("CUDAHOSTCXX")
    first = compilers.describe(named) if named else preferred
    problem = _refusal(toolkit, first.path)
    if problem is None:
        return first
    for name in [] if named else compilers.other_cxx_compilers():
        other = compilers.describe(name)
        if _refusal(toolkit, other.path) is None:
            log.info("nvcc does not accept %s; using %s for CUDA.", first.version, other.path)
            return other
    limit = re.search(r"later than (\d+)", problem)
    raise ForkctlError(
        f"nvcc does not accept {first.version}: {problem}",
        f"Install {f'g++-{limit[1]}' if limit else 'a compiler that this toolkit supports'}, "
        "which forkctl will find on the PATH, or name one with CUDAHOSTCXX.",
    )


def _refusal(toolkit: Toolkit, compiler: Path) -> str | None:
    """nvcc's own header tests the host compiler's version, so preprocessing it alone is enough."""
    header = toolkit.find("crt/host_config.h")
    if header is None:
        raise ForkctlError(
            f"The CUDA toolkit in {toolkit.root} lacks crt/host_config.h.", "Install it again."
        )
    with tempfile.TemporaryDirectory() as folder:
        command = [str(compiler), "-E", "-x", "c++", "-D__CUDACC__", str(header), "-o", f"{folder}/out"]
        result = process.run(command, check=False)
    errors = [
        line.partition("error")[2].strip(": ") for line in result.output.splitlines() if "error" in line
    ]
    return (
        None if result.returncode == 0 else next(iter(errors), result.output).partition(" The nvcc flag")[0]
    )
