"""Turns a profile and a source tree into everything that identifies a build."""

import hashlib
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from forkctl import storage
from forkctl.builds import names, profiles
from forkctl.builds.binaries import BuildRecord
from forkctl.builds.lean import overlay
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.profiles import Profile, is_on
from forkctl.builds.toolchain import choice, compilers, cuda
from forkctl.fork import Fork, PypiPin
from forkctl.host import resources
from forkctl.series.source import SourceTree, read_file

WORKAROUNDS = 1
"""The version of workarounds.cmake, which is part of a build's identity."""

_DEFAULTS = {
    "CMAKE_BUILD_TYPE": "Release",
    # Relocatable.
    "CMAKE_INSTALL_RPATH": "@loader_path" if platform.system() == "Darwin" else "$ORIGIN",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    # Nothing downloads, and nothing is linked just because this machine has it.
    "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_CURL": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "GGML_CUDA_NCCL": "OFF",
    # forkctl sets the launchers itself, and keeps absolute paths out of the sources that CMake writes.
    "GGML_CCACHE": "OFF",
    "CMAKE_UNITY_BUILD_RELOCATABLE": "ON",
}


@dataclass(frozen=True)
class Overrides:
    """What a command line changes in a profile."""

    cuda_architectures: tuple[str, ...] = ()
    cmake: Mapping[str, str] = field(default_factory=dict)
    lean: Kernels | None = None
    jobs: int | None = None
    tests: tuple[str, ...] = ()
    """Programs of upstream's tests/ to build as well, where the source has them."""
    release: str | None = None
    """The version that it is published as."""
    web_ui: bool = False
    """Whether to build it in, whatever the profile says."""


@dataclass(frozen=True)
class Toolchain:
    cc: compilers.Compiler
    cxx: compilers.Compiler
    toolkit: cuda.Toolkit | None
    cuda_host: compilers.Compiler | None
    versions: dict[str, str]
    """Free of this machine's paths, so that it can be published."""


@dataclass(frozen=True)
class Recipe:
    fork: Fork
    name: str
    source: SourceTree
    options: dict[str, str]
    targets: tuple[str, ...]
    toolchain: Toolchain
    lean: Kernels | None
    version: str
    """What the binaries give as their commit."""
    foreign: bool = False
    """Whether it holds code from another ref than the pin, and so is confined."""
    web_ui: bool = False
    release: str | None = None

    @property
    def pypi(self) -> PypiPin | None:
        pin = self.fork.upstream
        return pin.pypi if self.source.upstream_commit == pin.commit else None

    @property
    def native(self) -> bool:
        return is_on(self.options.get("GGML_NATIVE", "ON"))

    @property
    def chosen_options(self) -> set[str]:
        """The names of those that come from the user."""
        return self.options.keys() - _DEFAULTS.keys()

    @property
    def configuration(self) -> str:
        """Builds that differ only in source and targets share this, and with it a workspace."""
        cpu = resources.cpu_name() if self.native else None
        return storage.digest(
            self.options, self.toolchain.versions, self.lean and self.lean.model_dump(), cpu
        )

    @property
    def id(self) -> str:
        source = self.source
        patches = [(patch.name, patch.sha256) for patch in source.patches]
        inputs = (self.targets, self.version, source.tree, patches, self.pypi and self.pypi.sha256)
        extras = [*([overlay.VERSION] if self.lean else []), *(["web-ui"] if self.web_ui else [])]
        return storage.digest(self.configuration, *inputs, *extras, WORKAROUNDS)

    @property
    def record(self) -> BuildRecord:
        """What the finished build will have."""
        source = self.source
        return BuildRecord(
            id=self.id,
            profile=self.name,
            fork=self.fork.name,
            version=self.version,
            upstream_url=re.sub(r"(?<=://)[^/]*@", "", self.fork.upstream.url),  # without credentials
            upstream_commit=source.upstream_commit,
            upstream_time=source.upstream_time,
            pypi=self.pypi,
            tree=source.tree,
            patches={patch.name: hashlib.sha256(patch.whole()).hexdigest() for patch in source.patches},
            unexported=source.unexported,
            foreign=self.foreign,
            native=self.native,
            lean=self.lean,
            options=self.options,
            targets=self.targets,
            toolchain=self.toolchain.versions,
            web_ui=self.web_ui,
            release=self.release,
        )

    @property
    def folder(self) -> Path:
        """Of the finished build."""
        return (
            self.fork.builds_dir / f"{names.as_file_name(self.name)}{'-lean' if self.lean else ''}-{self.id}"
        )


def make_recipe(
    fork: Fork, profile: Profile, source: SourceTree, overrides: Overrides, like: BuildRecord | None = None
) -> Recipe:
    """With `like` it takes the tools and architectures of that build, and is good only for its id."""
    options = {**_DEFAULTS, **profile.cmake, **overrides.cmake}
    with_cuda = is_on(options.get("GGML_CUDA"))
    explicit = options.get("CMAKE_CUDA_ARCHITECTURES")
    wanted = overrides.cuda_architectures or ([explicit] if explicit else profile.cuda_architectures)
    version = source.upstream_commit[:9]
    if source.patches or source.unexported:
        version += f"+{fork.name}.{source.tree[:7]}" + (".unexported" if source.unexported else "")
    if overrides.release:
        version += f"{'.' if '+' in version else '+'}{overrides.release}"
    if like:
        unknown = compilers.Compiler(Path(), "")
        toolchain = Toolchain(unknown, unknown, None, None, like.toolchain)
        built = tuple(profiles.architectures(like.options))
        architectures = built if cuda.means_native(wanted) else cuda.architectures(wanted)
    else:
        toolchain, architectures = _toolchain(options, wanted if with_cuda else None, bool(overrides.lean))
    if with_cuda:
        options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(architectures)
    lean = overrides.lean if with_cuda else None
    tests = overrides.tests if is_on(options.get("LLAMA_BUILD_TESTS", "ON")) else ()
    targets = dict.fromkeys([*profile.targets, *(t for t in tests if read_file(source, f"tests/{t}.cpp"))])
    foreign = source.upstream_commit != fork.upstream.commit or ":with=" in profile.name
    web_ui = profile.web_ui or overrides.web_ui
    return Recipe(
        fork,
        profile.name,
        source,
        options,
        tuple(targets),
        toolchain,
        lean,
        version,
        foreign,
        web_ui,
        overrides.release,
    )


def _toolchain(
    options: Mapping[str, str], wanted: Sequence[str] | None, lean: bool
) -> tuple[Toolchain, tuple[str, ...]]:
    """Also gives the CUDA architectures that it builds of those `wanted`. None is for a build without CUDA."""
    cxx = compilers.find_cxx(options.get("CMAKE_CXX_COMPILER"))
    cc = compilers.find_cc(cxx, options.get("CMAKE_C_COMPILER"))
    versions = {
        "system": f"{platform.system().lower()}-{platform.machine()}",
        "libc": " ".join(platform.libc_ver()),
        "cc": cc.version,
        "cxx": cxx.version,
        "cmake": compilers.cmake_version(),
    }
    compilers.check_cmake(versions["cmake"], lean and wanted is not None)
    if wanted is None:
        return Toolchain(cc, cxx, None, None, versions), ()
    needs = choice.Needs(
        cuda.architectures(wanted), cuda.means_native(wanted), cxx, options.get("CMAKE_CUDA_HOST_COMPILER")
    )
    found = choice.choose(needs, options.get("CUDAToolkit_ROOT"), cc.path)
    versions |= {"cuda": found.version, "cuda_host": found.host.version}
    return Toolchain(cc, cxx, found.toolkit, found.host, versions), found.architectures
