"""Runs CMake and Ninja in a workspace that all builds of one configuration share.

A workspace holds a copy of the source in which only changed files are rewritten, so Ninja recompiles only
those, whichever fork or patch set came before. Each lies at the same depth in the cache, so that ccache sees
the same relative paths in all of them.
"""

import contextlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.builds import buildlog, loans, strangers, web_ui
from forkctl.builds.lean import overlay
from forkctl.builds.profiles import is_on
from forkctl.builds.recipe import Recipe
from forkctl.builds.toolchain import compilers
from forkctl.errors import ForkctlError
from forkctl.host.confinement import Rules
from forkctl.series.source import materialize

log = logging.getLogger(__name__)

_WORKAROUNDS = Path(__file__).with_name("workarounds.cmake")
_CONFINED = (
    "A ref's build may read only the system and the toolchain. If you trust it, use `forkctl --trust-refs`."
)
_COMPILED = re.compile(r"\.(o|[gp]ch)$|^\.ninja_")
_NINJAS = re.compile(r"\.ninja$")  # if these were older than CMake's files, Ninja would configure again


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
        self._confined = recipe.foreign and not strangers.trusted()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Against other forkctl processes. A ref gets a copy."""
        with storage.locked(self.root, "the same compiler output"):
            loans.take_back(self.root)
            loan = loans.lent(self.root, self.recipe.source, self.recipe.fork.upstream.commit)
            with loan if self.recipe.foreign else contextlib.nullcontext():
                yield

    def collect(self, function: Callable[[], None], folder: Path) -> None:
        """Calls a function that copies from here into `folder`."""
        if not self._confined:
            function()
            return
        try:
            strangers.rules({}, [self.root], [folder]).call(function)
        except (PermissionError, shutil.Error):
            raise CompileError(
                f"The build of {self.recipe.name} left a link to a file that is not its own."
            ) from None

    def compile(self, jobs: int, log_file: Path, ui: web_ui.WebUi | None = None) -> None:
        """Leaves exactly this recipe's programs in `bin_dir`. The workspace must be `held`."""
        self.build.mkdir(parents=True, exist_ok=True)
        log_file.write_bytes(b"")
        with progress.task(f"Configuring {self.recipe.name}"):
            materialize(self.recipe.source, self.source)
            if self.recipe.foreign:
                strangers.drop_outward_links(self.source)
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
        state = storage.digest([storage.sha256_of(script) for script in scripts], options, _COMPILED.pattern)
        marker = self.root / "configured"
        fresh = not marker.exists() or marker.read_text() != state
        marker.unlink(missing_ok=True)
        # Upstream's build number counts its commits, which a shallow clone cannot know.
        options = {"LLAMA_BUILD_NUMBER": "0", "LLAMA_BUILD_COMMIT": self.recipe.version} | options
        command = [
            str(compilers.build_tool("cmake")),
            "-S",
            str(self.source),
            "-B",
            str(self.build),
            "-GNinja",
        ]
        with self._without_generated_files() if fresh else contextlib.nullcontext():
            self._run([*command, *(f"-D{name}={value}" for name, value in options.items())], log_file)
        _warn_of_unused(log_file.read_text(errors="replace"), self.recipe)
        self._require_https()
        marker.write_text(state)

    @contextlib.contextmanager
    def _without_generated_files(self) -> Iterator[None]:
        """A header that other CMake files wrote must not be found. One that comes back the same keeps its time."""
        before = {}
        for file in self.build.rglob("*"):
            if file.is_symlink():
                file.unlink()
            elif file.is_file() and not _COMPILED.search(file.name):
                before[file] = storage.sha256_of(file), file.stat().st_mtime_ns
                file.unlink()
        yield
        for file, (sha256, time) in before.items():
            if file.is_file() and not _NINJAS.search(file.name) and storage.sha256_of(file) == sha256:
                os.utime(file, ns=(time, time))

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

    def _environment(self, scratch: Path) -> dict[str, str]:
        cache = storage.cache_dir()
        given = dict(os.environ)
        if self.recipe.foreign:
            given = given if strangers.trusted() else strangers.environment(scratch)
            given |= {"CCACHE_READONLY": "1", "CCACHE_NOSTATS": "1", "CCACHE_TEMPDIR": str(scratch)}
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

    def _rules(self, env: dict[str, str], scratch: Path) -> Rules:
        """The source can be written too, since older commits and ik_llama.cpp generate a file there."""
        tools = self.recipe.toolchain
        programs = [*map(compilers.build_tool, ("cmake", "ninja")), tools.cc.path, tools.cxx.path]
        programs += [Path(self._ccache)] if self._ccache else []
        programs += [tools.toolkit.nvcc, tools.cuda_host.path] if tools.toolkit and tools.cuda_host else []
        named = [Path(part) for value in self.recipe.options.values() for part in value.split(";")]
        read = [self.root, Path(env["CCACHE_DIR"]), *filter(Path.is_absolute, named)]
        read += [path for program in programs for path in strangers.installed_with(program)]
        return strangers.rules(env, read, [self.source, self.build, scratch])

    @contextlib.contextmanager
    def _start(self, command: process.Command) -> Iterator["subprocess.Popen[bytes]"]:
        with tempfile.TemporaryDirectory(prefix="forkctl-", ignore_cleanup_errors=True) as scratch:
            env, confine = self._environment(Path(scratch)), None
            if self._confined:
                rules = self._rules(env, Path(scratch))
                env["PATH"], confine = strangers.usable_path(env, rules), rules.enforce
            with process.spawn(command, cwd=self.build, env=env, before=confine) as child:
                yield child

    def _run(
        self, command: process.Command, log_file: Path, show: Callable[[str], None] | None = None
    ) -> None:
        lines = []
        with log_file.open("a", encoding="utf-8", buffering=1) as file, self._start(command) as child:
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
                _CONFINED if self._confined and "Permission denied" in error else buildlog.fix_for(error),
            )


def _warn_of_unused(output: str, recipe: Recipe) -> None:
    unused = output.partition("variables were not used by the project:")[2].partition("\n--")[0].split()
    for name in recipe.chosen_options.intersection(unused):
        log.warning("llama.cpp's CMake files do not use the option %s. Is it misspelt?", name)
