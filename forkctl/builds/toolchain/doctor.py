"""What this machine lacks, each with its fix."""

import importlib.util
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from forkctl import process, storage
from forkctl.builds.toolchain import choice, compilers, cuda
from forkctl.builds.toolchain.bundled import Bundle
from forkctl.errors import ForkctlError, install_extra
from forkctl.host import gpu, resources

State = Literal["ok", "note", "missing"]

_LEAST_GIT = (2, 32)  # for GIT_CONFIG_GLOBAL, which keeps the user's settings out of the source tree
_EXTRAS = {
    "convert": ("hf: models in safetensors", ["torch", "transformers", "sentencepiece"]),
    "python": ("the python driver", ["diskcache", "jinja2"]),
    "slurm": ("run --slurm", ["submitit"]),
}


@dataclass(frozen=True)
class Finding:
    topic: str
    state: State
    """`missing` stops the main job; `note` only limits it."""
    detail: str
    fix: str | None = None


def examine() -> Iterator[Finding]:
    required: dict[str, Callable[[], str]] = {
        "git": _git,
        "compiler": _compiler,
        "cmake": _cmake,
        "ninja": lambda: compilers.describe(str(compilers.build_tool("ninja"))).version,
        "disk": _disk,
    }
    for topic, probe in required.items():
        yield _attempt(topic, probe, "missing")
    cpus, memory = resources.usable_cpus(), resources.usable_memory()
    jobs = resources.compile_jobs(True, cpus, memory)
    yield Finding(
        "machine", "ok", f"{cpus} CPUs, {memory / resources.GIB:.0f} GiB free: {jobs} CUDA jobs at once"
    )
    yield _attempt("ccache", _ccache, "note")
    yield _attempt("GPU", _gpus, "note")
    yield from _lean()
    yield from _cuda()
    yield _attempt("release", _release, "note")
    for extra, (purpose, modules) in _EXTRAS.items():
        if all(importlib.util.find_spec(module) for module in modules):
            yield Finding(extra, "ok", f"extra installed, for {purpose}")
        else:
            yield Finding(extra, "note", f"extra not installed; only for {purpose}", install_extra(extra))


def _attempt(topic: str, probe: Callable[[], str], state: State) -> Finding:
    try:
        return Finding(topic, "ok", probe())
    except ForkctlError as error:
        return Finding(topic, state, error.message, error.fix)


def _git() -> str:
    if not shutil.which("git"):
        raise ForkctlError("git is not on the PATH.", "Install it, such as with `apt-get install git`.")
    version = process.run(["git", "--version"]).text
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _LEAST_GIT:
        raise ForkctlError(f"{version} is too old.", f"Install git {_LEAST_GIT[0]}.{_LEAST_GIT[1]} or later.")
    return version


def _compiler() -> str:
    cxx = compilers.find_cxx()
    compilers.find_cc(cxx)
    compilers.check_cxx(cxx)
    return cxx.version


def _disk() -> str:
    cache = storage.cache_dir()
    resources.require_disk(cache, 2 * resources.GIB, "A build")
    return f"{resources.free_disk(cache) / resources.GIB:.0f} GiB free in {cache}"


def _ccache() -> str:
    if not shutil.which("ccache"):
        raise ForkctlError(
            "Not installed: each profile compiles from scratch once, and edits recompile only what they touch.",
            "Install it, such as with `apt-get install ccache`, and profiles share their work.",
        )
    return compilers.describe("ccache").version


def _release() -> str:
    header = b"#include <openssl/ssl.h>\n#if OPENSSL_VERSION_MAJOR < 3\n#error\n#endif\n"
    probe = process.run([compilers.find_cxx().path, "-E", "-xc++", "-"], input=header, check=False)
    needs = {
        "libssl-dev": ("OpenSSL 3's headers, for the release profiles", probe.returncode == 0),
        "openssh-client": ("ssh-keygen, for signatures", shutil.which("ssh-keygen")),
        "umoci": ("umoci, for images", shutil.which("umoci")),
    }
    if lacking := {package: what for package, (what, found) in needs.items() if not found}:
        raise ForkctlError(
            f"Only releases need what is not installed: {'; '.join(lacking.values())}.",
            f"Install it, such as with `apt-get install {' '.join(lacking)}`.",
        )
    return "OpenSSL 3, ssh-keygen and umoci are installed"


def _gpus() -> str:
    if not (devices := gpu.devices()):
        raise ForkctlError(
            "No NVIDIA GPU: `run` measures on the CPU.",
            "If there is one, install its driver. To build for another machine, give --cuda-arch.",
        )
    return f"{', '.join(device.name for device in devices)}; driver {gpu.driver_version()}"


def _cmake() -> str:
    compilers.check_cmake(version := compilers.cmake_version(), lean=False)
    return f"cmake version {version}"


def _lean() -> Iterator[Finding]:
    try:
        compilers.check_cmake(compilers.cmake_version(), lean=True)
    except ForkctlError as error:
        yield Finding("lean", "note", error.message, error.fix)


def _cuda() -> Iterator[Finding]:
    """Makes the very choice that a build would."""
    cuda.forget_probes()
    try:
        needs = choice.Needs(cuda.native_architectures(), True, compilers.find_cxx())
        best, passed_over = choice.survey(needs)
        if isinstance(best, Bundle):
            best.require_room()
    except ForkctlError as error:
        yield Finding(
            "CUDA", "missing" if gpu.devices() else "note", error.message.replace("\n", " "), error.fix
        )
        return
    if isinstance(best, Bundle):
        fix = f"None needed: the first CUDA build assembles CUDA {best.version} from {best.origin}."
        yield Finding("CUDA", "note", " ".join(passed_over) or "no toolkit is installed", fix)
    else:
        yield Finding("CUDA", "ok", f"{best.version} in {best.toolkit.root}, with {best.host.path.name}")
        yield from (Finding("CUDA", "note", reason) for reason in passed_over)
    known = best.architectures if isinstance(best, Bundle) else tuple(map(cuda.number_of, best.architectures))
    if left_out := [name for name in needs.architectures if cuda.number_of(name) not in known]:
        yield Finding("GPU", "note", choice.left_out_note(best.version, left_out, needs))
