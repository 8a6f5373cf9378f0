"""Compares each cell with its baseline, through measurements of the same round and sitting."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, cast

import numpy as np

from forkctl.runs import metrics
from forkctl.runs.folder import Run
from forkctl.runs.record import Cell, Manifest, Measurement
from forkctl.stats import intervals
from forkctl.stats.intervals import Verdict

Metric = str
"""A name in the table of metrics."""
MetricVerdict = Literal["better", "worse", "same", "undecided"]

_LEAST_SHARE = 0.005  # a share of 0 has no logarithm


@dataclass(frozen=True)
class Comparison:
    """A value over another; `faster` is the verdict for a larger one. There is no interval without two values."""

    ratio: float
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "undecided"
    pairs: tuple[float, ...] = ()
    """The ratio in each round."""

    @classmethod
    def from_logs(cls, centre: float, width: float, margin: float, pairs: tuple[float, ...] = ()) -> Self:
        verdict = cast(Verdict, intervals.verdicts(centre, width, margin).item())
        return cls(math.exp(centre), math.exp(centre - width), math.exp(centre + width), verdict, pairs)

    def judged(self, metric: metrics.Metric) -> MetricVerdict:
        if self.verdict in ("same", "undecided"):
            return self.verdict
        return "better" if (self.verdict == "faster") == (metric.better == "higher") else "worse"

    def beyond(self, share: float, side: Literal["higher", "lower"]) -> bool:
        """Whether the whole interval lies more than `share` to that side of no change."""
        if self.low is None or self.high is None:
            return False
        return self.low > 1 + share if side == "higher" else self.high < 1 - share


def rate_of(measurement: Measurement, metric: Metric = "generation") -> float | None:
    """None if the measurement has no usable value for it."""
    value = measurement.metrics.get(metric)
    usable = value is not None and metrics.METRICS[metric].accepts(value) and is_sound(measurement)
    return value if usable else None


def is_sound(measurement: Measurement) -> bool:
    """Whether it measured anything. A running server may hide its speed, and still show how long it takes."""
    sample = measurement.sample
    return bool(sample and (sample.tokens_per_second is None or 0 < sample.tokens_per_second < math.inf))


def by_cell(run: Run) -> dict[str, list[Measurement]]:
    """Each cell's measurements, in the order of their rounds."""
    found: dict[str, list[Measurement]] = {cell.id: [] for cell in run.manifest.cells}
    for measurement in sorted(run.measurements, key=lambda m: m.round):
        found.get(measurement.cell, []).append(measurement)
    return found


def planned(manifest: Manifest) -> list[tuple[Cell, str]]:
    """The cells that the run set out to compare, each with its baseline's id."""
    measured = {cell.id for cell in manifest.cells if not cell.skipped}
    return [
        (cell, cell.baseline)
        for cell in manifest.cells
        if cell.id in measured and cell.baseline is not None and cell.baseline in measured
    ]


class Pairs:
    """One family of comparisons: a run's log ratios in one metric."""

    def __init__(
        self,
        run: Run,
        metric: Metric | None = None,
        value_of: Callable[[Measurement], float | None] | None = None,
    ) -> None:
        """With no `metric`, each workload's main speed. `value_of` gives a figure that is not in the table."""
        manifest = run.manifest
        names = {cell.id: metric or cell.settings.workload.main_speed for cell in manifest.cells}
        value_of = value_of or (lambda measurement: rate_of(measurement, names[measurement.cell]))
        logs = {
            cell: {
                (m.round, m.sitting): math.log(value or _LEAST_SHARE)
                for m in found
                if (value := value_of(m)) is not None
            }
            for cell, found in by_cell(run).items()
        }
        self._margin = manifest.margin
        self._groups: dict[str, dict[str, list[float]]] = defaultdict(dict)
        for cell, baseline in planned(manifest):
            own, base = logs[cell.id], logs[baseline]
            if base or metric in (None, "generation"):  # not every workload has the others
                self._groups[baseline][cell.id] = [own[key] - base[key] for key in own if key in base]
        self.size = sum(map(len, self._groups.values()))
        self._looks = intervals.looks(manifest.rounds) if manifest.auto else [manifest.rounds]
        self._alpha = intervals.error_rate(self.size, len(self._looks) + manifest.earlier_looks)

    def compare(self, at_last_look: bool = False) -> dict[str, Comparison]:
        """By cell id, for the cells with a pair. `at_last_look` leaves out the pairs made since."""
        found: dict[str, Comparison] = {}
        for group in self._groups.values():
            used = {
                cell: max((n for n in self._looks if n <= len(logs)), default=0)
                if at_last_look
                else len(logs)
                for cell, logs in group.items()
            }
            for count in set(used.values()) - {0}:
                # Siblings lend only their first pairs, so that a stopped cell's interval stays as it was.
                rows = {cell: logs[:count] for cell, logs in group.items() if len(logs) >= count}
                found |= {cell: result for cell, result in self._estimate(rows) if used[cell] == count}
        return found

    def _estimate(self, rows: dict[str, list[float]]) -> list[tuple[str, Comparison]]:
        logs = np.array(list(rows.values()))
        ratios = [tuple(row) for row in np.exp(logs).tolist()]
        if logs.shape[1] == 1:
            return [(cell, Comparison(row[0], pairs=row)) for cell, row in zip(rows, ratios, strict=True)]
        centres, widths = intervals.estimate(logs, self._alpha)
        return [
            (cell, Comparison.from_logs(centre, width, self._margin, row))
            for cell, centre, width, row in zip(rows, centres, widths, ratios, strict=True)
        ]
