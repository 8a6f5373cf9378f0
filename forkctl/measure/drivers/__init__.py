"""One module a way of measuring. Each has what `Driver` lists; a module whose name starts with `_` is not one."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from forkctl.measure.job import Job
    from forkctl.measure.target import Target
    from forkctl.runs.record import Clock, Sample

DEFAULT = "server"
SERVED_MODEL = "served"
"""The model of a matrix that names none, and has only running servers: whichever they serve."""
NEVER_TOGETHER = "the streams never ran at the same time"
"""A busy machine can cause this too, by holding one short stream up. So such a measurement is taken again."""


@dataclass(frozen=True)
class Problem:
    """Why a run would mislead. It is refused, unless the user forces it."""

    cause: str
    fix: str


class Driver(Protocol):
    """A driver may also have `reach(build, among) -> Target | None`, to take on a kind of BUILD as its own."""

    PROGRAM: str
    """The program or library of the build that does the work."""
    OWN_FLAGS: tuple[str, ...]
    """Those that a cell's `args` must leave to the driver."""
    CLOCK: "Clock"
    """If this is `client`, every cell that is compared with one of this driver's is timed by the client too."""

    def unsupported(self, job: "Job") -> str | None:
        """Why this driver cannot measure the job, if it cannot. The cell is then skipped."""

    def check(self, jobs: Sequence["Job"]) -> Iterable[Problem | str]:
        """Looks at all of a run's jobs for this driver. A string is a note for the readers of the report."""

    def command(self, job: "Job") -> list[str]:
        """What measures the job, as it is recorded and as a dry run shows it."""

    def usage(self, job: "Job") -> str:
        """A shell command that uses the job's settings outside a benchmark."""

    def session(self, job: "Job", log_file: Path) -> AbstractContextManager[Any]:
        """Starts a program, and gives its `Child`, or connects to one. Raises CellError."""

    def measure(self, job: "Job", child: Any) -> "Sample":
        """`child` is what `session` gave. Returns named metrics, through `Sample.of`. Raises CellError."""


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def get(name: str) -> Driver:
    return cast(Driver, importlib.import_module(f"{__name__}.{name}"))


def of(job: "Job") -> Driver:
    """The matrix names the driver, unless the build can only be reached by a driver of its own."""
    return get(job.target.driver or job.settings.driver)


def reach(build: str, among: Iterable[str] = ()) -> "Target | None":
    """The target for a BUILD that a driver takes on as its own, such as a URL. None for programs on disk.

    `among` are all of the run's builds.
    """
    found = (getattr(get(name), "reach", lambda *_: None)(build, list(among)) for name in names())
    return next(filter(None, found), None)
