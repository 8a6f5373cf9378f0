"""Compiling the C++ programs of this folder against a build."""

import os
import subprocess
from pathlib import Path

from forkctl.builds.toolchain import compilers
from forkctl.fork import Fork
from forkctl.series.source import materialize, source_tree

_INCLUDES = ("common", "src", "include", "ggml/include")


class Harnesses:
    """TEST_SOURCE names a patched source folder, for a machine that cannot fetch upstream. Headers suffice."""

    def __init__(self, build, output):
        self._libraries, self._output = build.program("llama-server").parent, output
        self._source = os.environ.get("TEST_SOURCE")
        if not self._source:
            self._source = output / "src"
            materialize(source_tree(Fork.load(Path(__file__).parents[2])), self._source)

    def compile(self, name, *more_flags):
        program, folder = self._output / name, self._libraries
        command = [compilers.find_cxx().path, Path(__file__).with_name(f"{name}.cpp"), "-o", program]
        command += ["-std=c++17", "-O1", "-D_GLIBCXX_ASSERTIONS", *(f"-I{each}" for each in _INCLUDES)]
        command += [
            f"-L{folder}",
            f"-Wl,-rpath,{folder}",
            "-lllama-common",
            "-lllama",
            "-lggml",
            "-lggml-base",
        ]
        subprocess.run([*command, *more_flags], cwd=self._source, check=True)
        return program

    def lazy_device(self):
        """The environment in which a CPU build finds a CUDA0."""
        library = self.compile("lazy_device", "-shared", "-fPIC", "-Iggml/src", "-lggml-cpu")
        return {"GGML_BACKEND_PATH": str(library), "LLAMA_SERVER_OVERLAP": "1"}

    def write_tiny_models(self, folder, architectures, jobs):
        """Returns a line for each model that cannot be made. `architectures` is a regular expression."""
        program = self.compile("tiny_models_harness", "-Itests", "-Ivendor")
        return subprocess.check_output([program, folder, architectures, str(jobs)], text=True).splitlines()
