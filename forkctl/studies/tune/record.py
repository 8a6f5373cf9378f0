"""What a search for the best flags stores, beside the manifest and measurements of its confirmation."""

import shlex
import statistics
from pathlib import Path
from typing import Literal

from forkctl import storage
from forkctl.runs.folder import read_stored
from forkctl.runs.record import Record, Settings
from forkctl.studies.tune.need import Need

FORMAT = 1
FILE = "tuning.json"

Point = tuple[int, ...]
"""The index of a choice in each dimension. All zeros are the defaults."""


class Choice(Record):
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    lossy: bool = False
    """Whether it may change the output by more than rounding."""
    promising: bool = False
    """Whether it takes work away on most machines. Such choices get the first trial, together."""
    frees_mib: float = 0
    """The weights that it moves out of VRAM."""

    @property
    def label(self) -> str:
        words = [*(f"{name}={shlex.quote(value)}" for name, value in self.env.items()), shlex.join(self.args)]
        return " ".join(words).strip() or "default"


class Dimension(Record):
    name: str
    choices: tuple[Choice, ...]
    """The first is the default, which sets nothing."""
    role: Literal["free", "offload", "if offloaded"] = "free"
    """Each choice of an `offload` takes less VRAM than the one before. It is used only if the defaults do not fit,
    and so is a dimension that matters only then."""


class Trial(Record):
    point: Point
    round: int
    seconds: float
    values: dict[str, float] = {}
    failure: str | None = None
    too_slow: bool = False
    """Whether it failed only by being stopped."""


class Loss(Record):
    """What `quality` found for one lossy choice."""

    verdict: Literal["identical", "equivalent", "worse", "unchecked"]
    detail: str = ""


class Pick(Record):
    """A setting that the search puts forward."""

    point: Point
    usage: str
    effects: dict[str, float] = {}
    """By the label of each of its choices: the estimated merit with it, over that without it."""
    doubtful: tuple[str, ...] = ()
    """The labels whose gain the trials could not tell from noise."""


class Tuning(Record):
    format: int = FORMAT
    need: Need
    base: Settings
    """What every setting starts from: the workload, the build, and what the user has fixed."""
    space: tuple[Dimension, ...]
    notes: tuple[str, ...] = ()
    budget_seconds: float
    checks_output: bool = True
    spent_seconds: float = 0
    stage: Literal["searching", "confirming", "done"] = "searching"
    trials: tuple[Trial, ...] = ()
    losses: dict[str, Loss] = {}
    """By the choice's label."""
    leader: Pick | None = None
    """The best so far or, if nothing meets the need, the nearest."""
    finalists: tuple[Pick, ...] = ()
    """One for each cell of the manifest, so the baseline comes first. Empty before the confirmation."""

    def choices(self, point: Point) -> list[Choice]:
        """Those that are not defaults."""
        return [dimension.choices[index] for dimension, index in zip(self.space, point, strict=True) if index]

    def label(self, point: Point) -> str:
        return " ".join(choice.label for choice in self.choices(point)) or "the defaults"

    def means(self, point: Point) -> dict[str, float]:
        """Over the trials of it that ran. Empty if none did."""
        found = [trial.values for trial in self.trials if trial.point == point and not trial.failure]
        names = dict.fromkeys(name for values in found for name in values)
        return {name: statistics.fmean(values[name] for values in found if name in values) for name in names}

    def save(self, run: Path) -> None:
        storage.write_atomically(run / FILE, self.model_dump_json())


def load(run: Path) -> Tuning | None:
    """None for a run that is no search."""
    file, fix = run / FILE, "Restore it from a copy, or delete it to read the rest."
    return read_stored(Tuning, file, fix) if file.is_file() else None
