"""What a review stores in its run's folder, besides the measurements and the quality check."""

from pathlib import Path
from typing import Self

import pydantic

from forkctl import storage
from forkctl.errors import InputError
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
        try:
            review = cls.model_validate_json((run / FILE).read_bytes())
        except (FileNotFoundError, pydantic.ValidationError):
            raise InputError(
                f"{run} is not a review: its {FILE} is missing or damaged.", "Start a new review."
            ) from None
        storage.check_format(review.format, FORMAT, run / FILE)
        return review
