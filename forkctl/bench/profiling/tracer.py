"""Compiles the CUPTI tracer for this machine's toolkit, once."""

from importlib import resources
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.build import compilers, cuda, cuda_wheels


def library() -> Path:
    cxx = compilers.find_cxx()
    usable = (t for t in cuda.installed_toolkits() if t.find("cupti.h") and t.find("libcupti.so"))
    toolkit = next(usable, None) or cuda.Toolkit(cuda_wheels.assemble(compilers.find_cc(cxx).path))
    folders = {
        name: (toolkit.find(name) or toolkit.nvcc).parent for name in ("cupti.h", "cuda.h", "libcupti.so")
    }
    source = (resources.files(__package__) / "tracer.cpp").read_bytes()
    folder = storage.cache_dir() / "toolkits" / f"tracer-{storage.digest(source, folders, toolkit.version())}"
    with storage.locked(folder, "the tracer"):
        if not folder.exists():
            with progress.task("Compiling the CUPTI tracer"), storage.staged(folder) as staging:
                flags = [
                    "-std=c++17",
                    "-O2",
                    "-shared",
                    "-fPIC",
                    "-x",
                    "c++",
                    "-",
                    "-o",
                    f"{staging}/tracer.so",
                ]
                flags += [f"-I{folders['cupti.h']}", f"-I{folders['cuda.h']}", f"-L{folders['libcupti.so']}"]
                flags += ["-lcupti", "-Xlinker", "-rpath", "-Xlinker", str(folders["libcupti.so"])]
                process.run([cxx.path, *flags], input=source)
    return folder / "tracer.so"
