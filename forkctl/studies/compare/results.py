"""What a run and a file of llama-bench output have in common."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Process:
    """One test, as one process measured it."""

    tokens_per_second: float
    spread: float = 0.0
    """The standard deviation of its repetitions, as a share of their mean."""
    repetitions: int = 1
    mean_of_rates: float | None = None
    """llama-bench's own figure, which is higher where the repetitions differ."""
    timed: bool = True
    """False if that figure is all there is."""


class Amount(NamedTuple):
    """A figure that may have been rounded, by up to `error` either way."""

    value: float
    error: float


@dataclass(frozen=True)
class Model:
    """All that a row of llama-bench says of its model."""

    label: str
    file: str = ""
    size: Amount | None = None
    parameters: Amount | None = None
    ik: bool = False
    """Whether the row shows that ik_llama.cpp wrote it."""
    driver: str = ""
    """For a row that forkctl made of another driver's measurement: that driver and its workload."""


@dataclass(frozen=True)
class Result:
    test: str
    """The model and workload. Only results of the same test are compared."""
    settings: dict[str, str]
    processes: tuple[Process, ...]
    model: Model | None = None
    """None for a run's, whose `test` names the model beyond doubt."""
    sparse: bool = False
    """Whether it omits the settings that have their defaults, as Markdown does."""

    @property
    def tokens_per_second(self) -> float:
        rates = [process.tokens_per_second for process in self.processes]
        return rates[0] if len(rates) == 1 else statistics.geometric_mean(rates)


@dataclass(frozen=True)
class Side:
    name: str
    results: tuple[Result, ...]
    machine: dict[str, str]
    """Only what it records."""
    notes: tuple[str, ...] = ()
