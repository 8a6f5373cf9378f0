"""Compiles the CUPTI tracer for this machine's toolkit, once."""

import logging
from importlib import resources
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.builds.toolchain import choice, compilers, cuda
from forkctl.errors import ForkctlError

log = logging.getLogger(__name__)

_LEAST_CUPTI = 12  # the first with the records that tracer.cpp reads


def library() -> Path:
    cxx = compilers.find_cxx()
    toolkit = _toolkit(cxx)
    folders = {
        name: (toolkit.find(name) or toolkit.nvcc).parent for name in ("cupti.h", "cuda.h", "libcupti.so")
    }
    source = (resources.files(__package__) / "tracer.cpp").read_bytes()
    folder = storage.cache_dir() / "toolkits" / f"tracer-{storage.digest(source, folders, toolkit.version())}"
    with storage.locked(folder, "the tracer"):
        if not folder.exists():
            with progress.task("Compiling the CUPTI tracer"), storage.staged(folder) as staging:
                flags = ["-std=c++17", "-O2", "-shared", "-fPIC"]
                flags += ["-x", "c++", "-", "-o", f"{staging}/tracer.so"]
                flags += [f"-I{folders['cupti.h']}", f"-I{folders['cuda.h']}", f"-L{folders['libcupti.so']}"]
                flags += ["-lcupti", "-Xlinker", "-rpath", "-Xlinker", str(folders["libcupti.so"])]
                process.run([cxx.path, *flags], input=source)
    return folder / "tracer.so"


def _toolkit(cxx: compilers.Compiler) -> cuda.Toolkit:
    """One whose CUPTI is new enough for the tracer, and not too new for the driver or the card."""
    newest = sorted(cuda.native_architectures(), key=cuda.number_of)[-1:]
    for toolkit in cuda.installed_toolkits():
        if not (toolkit.find("cupti.h") and toolkit.find("libcupti.so")):
            continue
        version = toolkit.version()
        if int(version.partition(".")[0]) < _LEAST_CUPTI:
            log.info(
                "The tracer needs CUPTI %d or later, and %s has CUDA %s.", _LEAST_CUPTI, toolkit.root, version
            )
        elif cuda.driver_runs(version) and set(map(cuda.number_of, newest)) <= set(toolkit.architectures()):
            return toolkit
    try:
        return cuda.Toolkit(choice.bundle_for(newest).assemble(compilers.find_cc(cxx).path))
    except ForkctlError as error:
        raise ForkctlError(
            f"The tracer needs CUPTI {_LEAST_CUPTI} or later. {error.message}", error.fix
        ) from None
