"""Runs CMake and Ninja in a workspace that all builds of one configuration share.

A workspace holds a copy of the source in which only changed files are rewritten, so Ninja recompiles only
those, whichever fork or patch set came before. Each lies at the same depth in the cache, so that ccache sees
the same relative paths in all of them.
"""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.builds import buildlog, strangers, web_ui
from forkctl.builds.lean import overlay
from forkctl.builds.profiles import is_on
from forkctl.builds.recipe import Recipe
from forkctl.builds.toolchain import compilers
from forkctl.errors import ForkctlError
from forkctl.series.source import materialize

log = logging.getLogger(__name__)

_WORKAROUNDS = Path(__file__).with_name("workarounds.cmake")


class CompileError(ForkctlError):
    """CMake or a compiler refused the source."""


class Workspace:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.root = storage.cache_dir() / "work" / recipe.configuration
        self.source = self.root / "src"
        self.build = self.root / "build"
        self.bin_dir = self.build / "bin"
        self._ccache = shutil.which("ccache")

    def compile(self, jobs: int, log_file: Path, ui: web_ui.WebUi | None = None) -> None:
        """Leaves exactly this recipe's programs in `bin_dir`. Hold `storage.locked(root)` around it."""
        self.build.mkdir(parents=True, exist_ok=True)
        log_file.write_bytes(b"")
        with progress.task(f"Configuring {self.recipe.name}"):
            materialize(self.recipe.source, self.source)
            if ui:
                ui.place_in(self.source)
            self._configure(log_file)
        shutil.rmtree(self.bin_dir, ignore_errors=True)  # another source may have left other libraries
        with progress.task(f"Building {self.recipe.name}") as update:

            def show(line: str) -> None:
                if step := re.match(r"\[(\d+)/(\d+)\] .*?([^/ ]*)$", line):
                    update(int(step[1]), int(step[2]), step[3])

            self._run([compilers.build_tool("ninja"), f"-j{jobs}", *self.recipe.targets], log_file, show)

    def _configure(self, log_file: Path) -> None:
        options = self._options()
        shutil.copyfile(_WORKAROUNDS, self.root / _WORKAROUNDS.name)
        if self.recipe.lean:
            script = overlay.write(self.source, self.root / "lean", self.recipe.lean)
            options["CMAKE_PROJECT_llama.cpp_INCLUDE"] = str(script)
        # CMake's cache would keep the defaults of other CMake files, or the state of a killed run.
        scripts = sorted([*self.source.rglob("CMakeLists.txt"), *self.source.rglob("*.cmake")])
        state = storage.digest([storage.sha256_of(script) for script in scripts], options)
        marker = self.root / "configured"
        fresh = not marker.exists() or marker.read_text() != state
        marker.unlink(missing_ok=True)
        # Upstream's build number counts its commits, which a shallow clone cannot know.
        options = {"LLAMA_BUILD_NUMBER": "0", "LLAMA_BUILD_COMMIT": self.recipe.version} | options
        command = [compilers.build_tool("cmake"), "-S", self.source, "-B", self.build, "-G", "Ninja"]
        self._run(
            [
                *map(str, command),
                *(["--fresh"] if fresh else []),
                *(f"-D{k}={v}" for k, v in options.items()),
            ],
            log_file,
        )
        _warn_of_unused(log_file.read_text(errors="replace"), self.recipe)
        self._require_https()
        marker.write_text(state)

    def _require_https(self) -> None:
        """Without OpenSSL, upstream's CMake only warns. A commit that has no such option is left alone."""
        if (
            is_on(self.recipe.options.get("LLAMA_OPENSSL"))
            and b"LLAMA_OPENSSL" in (self.source / "CMakeLists.txt").read_bytes()
            and b"CPPHTTPLIB_OPENSSL_SUPPORT" not in (self.build / "build.ninja").read_bytes()
        ):
            raise CompileError(
                f"The build {self.recipe.name} asks for HTTPS, and CMake finds no OpenSSL 3.",
                "Install it, such as with `apt-get install libssl-dev`, or give -D LLAMA_OPENSSL=OFF.",
            )

    def _options(self) -> dict[str, str]:
        tools = self.recipe.toolchain
        options = self.recipe.options | {
            "CMAKE_MAKE_PROGRAM": str(compilers.build_tool("ninja")),
            "CMAKE_C_COMPILER": str(tools.cc.path),
            "CMAKE_CXX_COMPILER": str(tools.cxx.path),
            "CMAKE_PROJECT_ggml_INCLUDE": str(self.root / _WORKAROUNDS.name),
        }

        def extend(name: str, *flags: str) -> None:
            # Double quotes, since CMake strips single ones from the ends of a value.
            quoted = [flag if shlex.quote(flag) == flag else f'"{flag}"' for flag in flags]
            options[name] = " ".join([options.get(name, ""), *quoted]).strip()

        # __FILE__ then reads the same in any folder, with or without ccache, which makes paths relative too.
        maps = [f"-ffile-prefix-map={self.source}=../src", f"-ffile-prefix-map={self.build}=."]
        extend("CMAKE_C_FLAGS", *maps)
        extend("CMAKE_CXX_FLAGS", *maps)
        if tools.toolkit and tools.cuda_host:
            options["CUDAToolkit_ROOT"] = str(tools.toolkit.root)
            options["CMAKE_CUDA_COMPILER"] = str(tools.toolkit.nvcc)
            options["CMAKE_CUDA_HOST_COMPILER"] = str(tools.cuda_host.path)
            extend("CMAKE_EXE_LINKER_FLAGS", "-Wl,--allow-shlib-undefined")  # there may be no driver here
            if not self._ccache:  # ccache would hash this flag's path for nvcc, and share nothing
                extend("CMAKE_CUDA_FLAGS", f"-Xcompiler=-ffile-prefix-map={self.root}=..")
        for language in ("C", "CXX", "CUDA"):
            options.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", self._ccache or "")
        return options

    def _environment(self) -> dict[str, str]:
        cache = storage.cache_dir()
        given = strangers.environment(str(self.build)) if self.recipe.foreign else os.environ
        inherited = {name: value for name, value in given.items() if name not in compilers.HIDDEN_INPUTS}
        return (
            {"CCACHE_DIR": str(cache / "ccache"), "CCACHE_MAXSIZE": "20G"}
            | inherited
            | {
                "CCACHE_BASEDIR": str(cache),
                "CCACHE_NOHASHDIR": "1",
                "CCACHE_COMPILERCHECK": "content",
                # The source is fresh on purpose, and nothing else writes to it during a build.
                "CCACHE_SLOPPINESS": "include_file_mtime,include_file_ctime",
                "GIT_CEILING_DIRECTORIES": str(self.root),  # or CMake would stamp some enclosing repository
                "NINJA_STATUS": "[%f/%t] ",
            }
        )

    def _run(
        self, command: process.Command, log_file: Path, show: Callable[[str], None] | None = None
    ) -> None:
        lines = []
        with (
            log_file.open("a", encoding="utf-8", buffering=1) as file,
            process.spawn(command, cwd=self.build, env=self._environment()) as child,
        ):
            file.write(f"$ {shlex.join(map(str, command))}\n")
            for raw in child.stdout or ():
                line = raw.decode(errors="replace").rstrip()
                lines.append(line)
                file.write(line + "\n")
                log.debug("%s", line)
                if show:
                    show(line)
            status = child.wait()
        if status != 0:
            error = buildlog.first_error("\n".join(lines))
            # The user edits the checkout, not this copy of it.
            error = error.replace(f"{self.source}/", "llama.cpp/").replace("../src/", "llama.cpp/", 1)
            raise CompileError(
                f"The build of {self.recipe.name} failed:\n{error}\nThe whole log: {log_file}",
                buildlog.fix_for(error),
            )


def _warn_of_unused(output: str, recipe: Recipe) -> None:
    unused = output.partition("variables were not used by the project:")[2].partition("\n--")[0].split()
    for name in recipe.chosen_options.intersection(unused):
        log.warning("llama.cpp's CMake files do not use the option %s. Is it misspelt?", name)
