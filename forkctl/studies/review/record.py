"""What a review stores in its run's folder, besides the measurements and the quality check."""

from pathlib import Path
from typing import Self

from forkctl import storage
from forkctl.errors import InputError
from forkctl.runs.folder import read_stored
from forkctl.runs.record import FORMAT, Record

FILE = "review.json"


class OperationTests(Record):
    """test-backend-ops on the build with the change."""

    missing: str | None = None
    """Why they could not be run."""
    scope: str = ""
    """Which cases, against what, in words."""
    passed: int = 0
    failed: tuple[str, ...] = ()
    """The cases that fail, or a crash, with the change and not without it."""
    failed_before: tuple[str, ...] = ()
    """Those that fail on both builds."""
    sporadic: tuple[str, ...] = ()
    """Those that failed once with the change, and passed each time that they were tried again."""


class OperationTimes(Record):
    missing: str | None = None
    timed: int = 0
    """Cases that both builds timed in the first pass."""
    suspects: int = 0
    """Those among them that differed by more than the margin."""
    microseconds: dict[str, tuple[tuple[float, float], ...]] = {}
    """For the suspects that were timed again: in each later round, without and with the change."""


class Review(Record):
    format: int = FORMAT
    subject: str
    """The change, in words."""
    skipped: tuple[str, ...] = ()
    """The parts that the user left out."""
    ops: str | None = None
    op_params: str | None = None
    """The user's choice of upstream's cases, as test-backend-ops takes it in -o and -p."""
    quality_missing: str | None = None
    tests: OperationTests | None = None
    times: OperationTimes | None = None

    def save(self, run: Path, **changes: object) -> Self:
        changed = self.model_copy(update=changes)
        storage.write_atomically(run / FILE, changed.model_dump_json(indent=2))
        return changed

    @classmethod
    def read(cls, run: Path) -> Self:
        if not (run / FILE).is_file():
            raise InputError(f"{run} is not a review: it has no {FILE}.", "Start a new review.")
        return read_stored(cls, run / FILE, "Start a new review.")
