"""What a search for the best flags stores, beside the manifest and measurements of its confirmation."""

import json
import math
import shlex
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from forkctl import storage
from forkctl.errors import InputError
from forkctl.runs.metrics import METRICS, Metric
from forkctl.runs.record import Record, Sample, Settings

FORMAT = 1
FILE = "tuning.json"

REQUEST = Metric("request", "s", "lower", ".3g", "time of a whole request")

Point = tuple[int, ...]
"""The index of a choice in each dimension. All zeros are the defaults."""


def metric_of(name: str) -> Metric:
    return REQUEST if name == REQUEST.name else METRICS[name]


def values_of(sample: Sample, settings: Settings) -> dict[str, float]:
    """Its metrics, and the time of a request with an answer of `generate` tokens.

    Real answers differ in length, and a setting must not win by ending them sooner.
    """
    streams = [stream for stream in sample.streams if stream.counts.size]
    tokens = sum(int(stream.counts[-1] - stream.counts[0]) for stream in streams)
    if not tokens:
        return dict(sample.metrics)
    a_token = sum(int(stream.times_us[-1] - stream.times_us[0]) for stream in streams) / tokens
    seconds = (
        statistics.fmean(int(s.times_us[0]) for s in streams) + (settings.generate - 1) * a_token
    ) / 1e6
    if (
        settings.turns == 1 and sample.prompt_tokens_per_second
    ):  # later turns have read `prompt` tokens already
        seconds += settings.prompt / sample.prompt_tokens_per_second
    return sample.metrics | {REQUEST.name: seconds}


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


class Limit(Record):
    metric: str
    bound: float
    """The worst value that is allowed."""

    def excess(self, values: Mapping[str, float]) -> float:
        """As the logarithm of a ratio, and at most 0 if the limit is kept. Only a share may be unmeasured."""
        metric = metric_of(self.metric)
        if self.metric not in values:
            return 1 if metric.unit else 0
        ratio = math.log(max(values[self.metric], 1e-9) / self.bound)
        return ratio if metric.better == "lower" else -ratio

    def __str__(self) -> str:
        metric = metric_of(self.metric)
        return f"{metric.title} of at {'most' if metric.better == 'lower' else 'least'} {metric.show(self.bound)}"


class Need(Record):
    objective: str = REQUEST.name
    limits: tuple[Limit, ...] = ()
    context: int = 0
    """Tokens that must fit, for each stream. 0 if the user's own flags set the context."""
    allow_loss: bool = False

    def excess(self, values: Mapping[str, float]) -> float:
        return sum(max(0, limit.excess(values)) for limit in self.limits)

    def merit(self, values: Mapping[str, float]) -> float:
        """The objective, turned so that more is better."""
        value = values[self.objective]
        return value if metric_of(self.objective).better == "higher" else 1 / value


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
    file = run / FILE
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
        storage.check_format(content.get("format"), FORMAT, file)
        return Tuning.model_validate(content)
    except (ValueError, AttributeError):
        raise InputError(
            f"{file} is damaged.", "Restore it from a copy, or delete it to read the rest."
        ) from None
