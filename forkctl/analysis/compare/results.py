"""What a run and a file of llama-bench output have in common."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    """One test, as one process measured it."""

    tokens_per_second: float
    spread: float = 0.0
    """The standard deviation of its repetitions, as a share of their mean."""
    repetitions: int = 1


@dataclass(frozen=True)
class Result:
    test: str
    """The model and workload. Only results of the same test are compared."""
    settings: dict[str, str]
    processes: tuple[Process, ...]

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
