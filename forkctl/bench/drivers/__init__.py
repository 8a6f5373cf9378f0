"""One module a driver. Each has what `Driver` lists; a module whose name starts with `_` is not one."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from forkctl.bench.child import Child
    from forkctl.bench.job import Job
    from forkctl.runs.record import Sample


class Driver(Protocol):
    PROGRAM: str
    """The program or library of the build that does the work."""
    OWN_FLAGS: tuple[str, ...]
    """Those that a cell's `args` must leave to the driver."""

    def unsupported(self, job: "Job") -> str | None:
        """Why this driver cannot measure the job, if it cannot."""

    def command(self, job: "Job") -> list[str]: ...

    def measure(self, job: "Job", child: "Child") -> "Sample":
        """`child` runs `command(job)`. Raises CellError."""


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def get(name: str) -> Driver:
    return cast(Driver, importlib.import_module(f"{__name__}.{name}"))
