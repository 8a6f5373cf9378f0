"""Chooses the CUDA toolkit that fits the cards, the driver, the C library and the compiler."""

import functools
import logging
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl import process
from forkctl.builds.toolchain import compilers, cuda
from forkctl.builds.toolchain.bundled import BUNDLES, Bundle
from forkctl.errors import ForkctlError, InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    toolkit: cuda.Toolkit
    version: str
    host: compilers.Compiler
    architectures: tuple[str, ...]
    """Those asked for. Of this machine's cards, those that the toolkit has code for."""


@dataclass(frozen=True)
class Needs:
    architectures: tuple[str, ...]
    of_this_machine: bool
    """Then only the newest card decides, so that an old one which drives the display stops no build."""
    cxx: compilers.Compiler
    named_host: str | None = None

    @property
    def required(self) -> tuple[str, ...]:
        newest = sorted(self.architectures, key=cuda.number_of)[-1:]
        return tuple(newest) if self.of_this_machine else self.architectures


def choose(needs: Needs, named_root: str | None, cc: Path) -> Choice:
    """Downloads a toolkit if none of this machine's fits, but only one that will."""
    if named_root:
        toolkit = cuda.Toolkit(Path(named_root).expanduser())
        if missing := toolkit.missing():
            raise InputError(
                f"The CUDA toolkit in {named_root} lacks {', '.join(missing)}.",
                "Install the rest of it, or remove CUDAToolkit_ROOT and forkctl will assemble one.",
            )
        found = _tried(toolkit, needs)
    else:
        best, passed_over = survey(needs)
        if isinstance(best, Bundle):
            for reason in passed_over:
                log.info("%s", reason)
            best = _tried(cuda.Toolkit(best.assemble(cc)), needs)
        found = best
    if left_out := [name for name in needs.architectures if name not in found.architectures]:
        _say_once(left_out_note(found.version, left_out, needs))
    return found


def survey(needs: Needs) -> tuple[Choice | Bundle, list[str]]:
    """The toolkit to use, or the one to download first. Also says why each installed one was passed over."""
    reasons = []
    for toolkit in cuda.installed_toolkits():
        if missing := toolkit.missing():
            reasons.append(f"The CUDA toolkit in {toolkit.root} lacks {', '.join(missing)}.")
            continue
        try:
            return _tried(toolkit, needs), reasons
        except ForkctlError as error:
            reasons.append(f"The CUDA toolkit in {toolkit.root} does not fit. {error.message}")
    try:
        bundle = bundle_for(needs.required)
        if bundle.folder.exists():
            return _tried(cuda.Toolkit(bundle.folder), needs), reasons
        _require_compiler(bundle, needs)
    except ForkctlError as error:
        kind = InputError if isinstance(error, InputError) else ForkctlError
        raise kind("\n".join([*reasons, error.message]), error.fix) from None
    return bundle, reasons


def bundle_for(required: Sequence[str]) -> Bundle:
    """The first that has code for these architectures, and suits the driver and the C library."""
    libc, libc_version = platform.libc_ver()
    if libc != "glibc":
        raise ForkctlError("CUDA builds need Linux with glibc.", "Build a profile without CUDA, such as cpu.")
    numbers = set(map(cuda.number_of, required))
    able = [b for b in BUNDLES if numbers <= set(b.architectures) and b.takes_glibc(libc_version)]
    if not able:
        known = sorted({number for bundle in BUNDLES for number in bundle.architectures})
        unknown = sorted(numbers.difference(known))
        older = unknown and unknown[0] < known[0]
        raise InputError(
            f"No toolkit that forkctl can fetch has code for {' and '.join(map(str, unknown or sorted(numbers)))}.",
            "Install CUDA 11 and point CUDA_HOME at it; the fork's patches have not been compiled with it."
            if older
            else f"Give --cuda-arch some of {', '.join(map(str, known))}, or point CUDA_HOME at a toolkit with it.",
        )
    # If the driver runs none of them, the oldest asks least of it.
    chosen = next((bundle for bundle in able if cuda.driver_runs(bundle.version)), able[-1])
    cuda.check_driver(chosen.version)
    return chosen


def left_out_note(version: str, left_out: Sequence[str], needs: Needs) -> str:
    numbers = set(map(cuda.number_of, needs.architectures))
    note = f"CUDA {version} has no code for the GPU of architecture {cuda.number_of(left_out[0])}, so it is left out."
    if any(numbers <= set(bundle.architectures) for bundle in BUNDLES):
        note += f" `--cuda-arch {','.join(map(str, sorted(numbers)))}` builds for all, with an older toolkit."
    return note


def _tried(toolkit: cuda.Toolkit, needs: Needs) -> Choice:
    version = toolkit.version()
    cuda.check(toolkit, version, needs.required)
    known = toolkit.architectures()
    kept = tuple(name for name in needs.architectures if cuda.number_of(name) in known)
    return Choice(toolkit, version, cuda.host_compiler(toolkit, needs.cxx, needs.named_host), kept)


def _require_compiler(bundle: Bundle, needs: Needs) -> None:
    """From version numbers, since there is no nvcc to ask yet."""
    candidates = list(cuda.host_candidates(needs.cxx, needs.named_host))
    for compiler in candidates:
        macros = process.run([compiler.path, "-dM", "-E", "-x", "c++", "-"], input=b"").text
        gcc = re.search(r"__GNUC__ (\d+)", macros)  # clang gives 4, and is left for nvcc to judge
        if gcc and int(gcc[1]) <= bundle.newest_gcc:
            return
    raise ForkctlError(
        f"This machine needs CUDA {bundle.version}, whose nvcc does not accept {candidates[0].version}.",
        f"Install g++-{bundle.newest_gcc}, which forkctl will find on the PATH, or name one with CUDAHOSTCXX.",
    )


@functools.cache
def _say_once(note: str) -> None:
    log.warning("%s", note)
