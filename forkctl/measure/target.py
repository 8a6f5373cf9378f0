"""A build as a matrix sees it: which variables and flags it takes, known even before it is compiled."""

import functools
import re
from pathlib import Path

import psutil

from forkctl.builds import elf
from forkctl.builds.binaries import Build
from forkctl.builds.profiles import is_on
from forkctl.builds.recipe import Recipe
from forkctl.host import resources
from forkctl.measure import arguments, child, environment
from forkctl.runs.record import BuildFacts
from forkctl.series.git import Git
from forkctl.series.source import SourceTree

_PROGRAMS = ("llama-server", "llama-bench")
_SOURCES = {
    "libllama": ["src", "ggml/src/ggml-cpu"],
    "llama-bench": ["common", "tools/llama-bench"],
    "llama-server": ["common", "tools/server", "tools/mtmd"],
}


class Target:
    driver: str | None = None
    """Set for a server that is running already: the one driver that can reach it. Such a target takes no
    variables or flags, and its model is no file here."""

    def __init__(self, build: Build, recipe: Recipe | None = None) -> None:
        """With a recipe, `build` only says where the binaries will be, and the source answers for them."""
        self.build = build
        self.recipe = recipe
        self.variables = functools.cache(self._variables)
        self.help = functools.cache(self._help)
        self._programs: dict[str, Path] = {}

    @functools.cached_property
    def backend(self) -> str:
        if self.recipe is None:
            return self.build.backend
        options = self.recipe.options
        return next((name for name in Build.BACKENDS if is_on(options.get(f"GGML_{name.upper()}"))), "cpu")

    @functools.cached_property
    def library_path(self) -> str:
        return self.build.library_path()

    @functools.cached_property
    def has_cuda_graphs(self) -> bool:
        if self.recipe is None:
            return self.build.has_cuda_graphs()
        return self.backend in ("cuda", "hip") and is_on(self.recipe.options.get("GGML_CUDA_GRAPHS", "ON"))

    @functools.cached_property
    def is_ik(self) -> bool:
        """Whether these are ik_llama.cpp's programs, which take the same flags in other ways."""
        built = [name for name in _PROGRAMS if (self.build.bin_dir / name).exists()]
        return any("--run-time-repack" in (self.help(name) or "") for name in built[:1])

    def facts(self) -> BuildFacts:
        build, record = self.build, self.build.record
        return BuildFacts(
            label=build.label,
            fingerprint=build.fingerprint(),
            bin_dir=str(build.bin_dir),
            backend=self.backend,
            version=None if record else self._version(),
            upstream_commit=record.upstream_commit if record else None,
            patches=tuple(record.patches) if record else (),
            options=record.options if record else {},
        )

    def program(self, name: str) -> Path:
        if name not in self._programs:
            self._programs[name] = self.build.bin_dir / name if self.recipe else self.build.program(name)
        return self._programs[name]

    @functools.cached_property
    def thread_limit(self) -> int | None:
        """The CPUs that its programs may use, if that is fewer than the cores which they would count."""
        cpus = resources.usable_cpus()
        return cpus if cpus < (psutil.cpu_count(logical=False) or 0) else None

    def takes(self, program: str, flag: str) -> bool:
        """True also where that cannot be known yet."""
        text = self.help(program)
        return text is None or flag in arguments.flags_in_help(text)

    def mentions(self, program: str, name: str) -> bool:
        """Whether the program's code has this text, as it must in order to read a field of that name."""
        if not self.recipe:
            return any(f"{name}\0".encode() in file.read_bytes() for file in self.build.code_of(program))
        source = self.recipe.source
        search = ("grep", "-qF", f'"{name}"', source.tree, "--", *_SOURCES[program])
        return Git(source.git_dir).run(*search, check=False).returncode == 0

    def _help(self, program: str) -> str | None:
        text = "" if self.recipe else self._ask(program, "--help")
        return text if "--model" in text else None

    def _version(self) -> str | None:
        """llama-bench has no such flag; its version is in the rows that it prints."""
        if not (self.build.bin_dir / "llama-server").exists() or not self.help("llama-server"):
            return None
        found = re.search(r"^version: ([ -~]{1,200})", self._ask("llama-server", "--version"), re.MULTILINE)
        return found and f"{'ik_llama.cpp' if self.is_ik else 'llama.cpp'} {found[1]}"

    def _ask(self, program: str, flag: str) -> str:
        env = environment.controlled(self.library_path, {"CUDA_VISIBLE_DEVICES": ""})  # spares starting CUDA
        return child.answer([str(self.program(program)), flag], env, 20, self.build)

    def _variables(self, program: str) -> set[str]:
        """The LLAMA_* and GGML_* names that the program may read."""
        if self.recipe:
            backend = "cuda" if self.backend in ("hip", "musa") else self.backend
            paths = [*_SOURCES["libllama"], *_SOURCES[program], f"ggml/src/ggml-{backend}"]
            source = self.recipe.source
            # The folders of ggml/src hold the other back ends.
            names = _names_in(source, paths) | _names_in(source, ["ggml/src"], "--max-depth=0")
        else:
            names = {name for file in self.build.code_of(program) for name in elf.variable_names(file)}
        if program == "llama-server":
            return names | {name.replace("_ARG_", "_ARG_NO_") for name in names}
        return {name for name in names if not name.startswith("LLAMA_ARG_")}


def _names_in(source: SourceTree, paths: list[str], *options: str) -> set[str]:
    pattern = '"(LLAMA|GGML)_[A-Z0-9_]+"'
    found = Git(source.git_dir).run(
        "grep", "-hoIE", *options, pattern, source.tree, "--", *paths, check=False
    )
    return set(re.findall(r"\w+", found.text))
