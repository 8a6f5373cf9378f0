"""Finds the build that serves a model, and makes one only if none is at hand."""

import contextlib
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl import storage
from forkctl.builds import builder, installed, web_ui
from forkctl.builds.binaries import Build
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.lean.overlay import LayoutError
from forkctl.builds.profiles import profile_files
from forkctl.builds.recipe import Overrides, Recipe
from forkctl.builds.toolchain import compilers, cuda, runtime
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import FILE_NAME, Fork
from forkctl.host import gpu
from forkctl.series import init
from forkctl.series.template import Template, bundled_fork

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Where the programs come from: a profile of a fork, or a build that is finished."""

    fork: Fork | None
    name: str
    finished: Build | None = None
    overrides: Overrides = Overrides()  # noqa: RUF009

    def at_hand(self, kernels: Kernels | None) -> list[Build]:
        """Those that have these kernels, or with None all, for this machine. One with the web UI comes first."""
        if self.finished:
            return [self.finished]
        assert self.fork
        found = [
            build
            for build in builder.at_hand(self.fork, self.name, self.overrides)
            if build.record and (not build.record.lean or (kernels and build.record.lean.cover(kernels)))
            if not objection(build)
        ]
        return sorted(found, key=lambda build: not _has_web_ui(build))

    def expected(self, kernels: Kernels | None, with_ui: bool) -> Build:
        """What `obtain` would give, without making anything."""
        if found := self.at_hand(kernels):
            if self._lacks_ui(found[0], with_ui):
                log.info("The first start builds the web UI into a copy of this build.")
            return found[0]
        planned = builder.plan(self.fork, self.name, replace(self.overrides, lean=kernels, web_ui=with_ui))
        if isinstance(planned, Recipe):
            log.info("The first start builds %s.", self.name)
        return builder.expected(planned)

    def obtain(self, kernels: Kernels | None, with_ui: bool) -> Build:
        build = next(iter(self.at_hand(kernels)), None)
        if build and build.record:  # what it has compiled then serves again
            kernels = build.record.lean
        chosen = build or builder.plan(self.fork, self.name, replace(self.overrides, lean=kernels))
        if self._lacks_ui(build, with_ui) and (planned := self._with_ui(kernels)):
            chosen = planned
        try:
            build = builder.finish(chosen, self.overrides.jobs)
        except LayoutError as error:
            log.info("%s It is built in full.", error.message)
            return self.obtain(None, with_ui)
        if build.cuda_version and gpu.devices():
            runtime.provide(build.cuda_version, build.library_path())
        return build

    def _lacks_ui(self, build: Build | None, wanted: bool) -> bool:
        return wanted and not self.finished and not _has_web_ui(build) and not _ui_failure().exists()

    def _with_ui(self, kernels: Kernels | None) -> Build | Recipe | None:
        """A server without its web UI is better than none, and one failure must not slow every start."""
        try:
            planned = builder.plan(self.fork, self.name, replace(self.overrides, lean=kernels, web_ui=True))
        except ForkctlError as error:
            log.warning("The server will have no web UI. %s", error.message)
            return None
        try:
            if isinstance(planned, Recipe):
                web_ui.obtain(planned.source, planned.foreign)
        except ForkctlError as error:
            log.warning(
                "The server will have no web UI. %s\nTo try again, end with `-- --ui`.", error.message
            )
            _ui_failure().parent.mkdir(parents=True, exist_ok=True)
            _ui_failure().touch()
            return None
        return planned


def choose(fork: Fork | None, name: str | None, overrides: Overrides) -> Source:
    """By default the fork that the user is in, else an installed wheel, else the fork that comes with forkctl."""
    if not name and not fork and (wheels := installed.builds()):
        best = min(wheels, key=lambda b: (bool(objection(b)), (b.backend == "cpu") == bool(gpu.devices())))
        if best.backend == "cpu" and gpu.devices():
            log.warning("The installed programs are for the CPU. `--build cuda` compiles some for your GPU.")
        return _finished(fork, best)
    name = name or ("cuda" if gpu.devices() or overrides.cuda_architectures else "cpu")
    if not fork and name.partition(":")[0].partition("@")[0] in profile_files(bundled_fork()):
        fork = bundled_copy()
        if not builder.finished_builds(fork):
            _require_tools()
    if fork and builder.is_profile(fork, name):
        return Source(fork, name, None, overrides)
    return _finished(fork, builder.obtain(fork, name))


def bundled_copy() -> Fork:
    """In the cache, since a fork is written to. Each version of forkctl's patches has its own."""
    folder = storage.cache_dir() / "forks" / storage.digest(Template.bundled(empty=False).files)
    if not (folder / FILE_NAME).exists():
        with storage.locked(folder, "forkctl's own fork"):
            if not (folder / FILE_NAME).exists():
                init.copy_bundled(folder)
    return Fork.load(folder)


def objection(build: Build) -> InputError | None:
    """Why it would leave this machine's GPUs unused."""
    cards, version = gpu.devices(), build.cuda_version
    if not (cards and version):
        return None
    if not cuda.driver_runs(version):
        major = int(version.partition(".")[0])
        return InputError(
            f"These programs need CUDA {major}, and the driver {gpu.driver_version()} is too old for that.",
            f"Install driver {cuda.LEAST_DRIVER.get(major, 'a newer one')} or later, "
            "or give `--build cuda` to compile them for this driver.",
        )
    if not any(card.runs(build.architectures) for card in cards):
        return InputError(
            f"These programs have no code for the {cards[0].name}.",
            "Give `--build cuda` to compile some for it.",
        )
    return None


def retry_web_ui() -> None:
    _ui_failure().unlink(missing_ok=True)


def _require_tools() -> None:
    """Someone who only wants a server need not know that it is compiled."""
    with contextlib.suppress(ForkctlError):
        compilers.find_cxx()
        if shutil.which("git"):
            return
    raise ForkctlError(
        "There are no programs to serve with, and making them needs git and a C++ compiler.",
        "Install a release's wheel of the programs with pip, give its archive or address as --build, "
        "or run `apt-get install git g++`.",
    )


def _finished(fork: Fork | None, build: Build) -> Source:
    if error := objection(build):
        raise error
    return Source(fork, build.name, build)


def _has_web_ui(build: Build | None) -> bool:
    return bool(build and build.record and build.record.web_ui)


def _ui_failure() -> Path:
    return storage.cache_dir() / "web-ui" / "failed"
