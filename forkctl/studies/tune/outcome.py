"""Chooses the winner of a search, from the rounds of its confirmation alone."""

import math
import statistics
from dataclasses import dataclass

from forkctl.runs.record import Measurement
from forkctl.stats.pairing import Comparison, Pairs, rate_of
from forkctl.stats.summary import CellSummary, Summary
from forkctl.studies.tune.need import values_of
from forkctl.studies.tune.record import Pick, Tuning

_WORTH_A_FLAG = 0.006


@dataclass(frozen=True)
class Finalist:
    pick: Pick
    cell: CellSummary
    values: dict[str, float]
    """Its means over the confirmation."""
    gain: Comparison | None
    """Its merit over the baseline's, so above 1 is better whatever the objective."""
    objection: str | None
    """Why it cannot be recommended."""


@dataclass(frozen=True)
class Outcome:
    tuning: Tuning
    finalists: tuple[Finalist, ...]
    """The baseline first. Empty until the confirmation has begun."""
    winner: Finalist | None
    """None if no finalist is shown to meet the need."""

    @property
    def pick(self) -> Pick | None:
        """What to show: the winner, or else the best so far or the nearest."""
        return self.winner.pick if self.winner else self.tuning.leader

    @property
    def gain(self) -> Comparison | None:
        if self.winner and self.winner.cell.is_baseline:
            return Comparison(1, 1, 1, "same")
        return self.winner.gain if self.winner else None


def outcome_of(summary: Summary, tuning: Tuning) -> Outcome:
    if not tuning.finalists or not summary.run.measurements:
        return Outcome(tuning, (), None)

    def values(measurement: Measurement) -> dict[str, float]:
        return (
            values_of(measurement.sample, tuning.base) if measurement.sample and rate_of(measurement) else {}
        )

    def merit(measurement: Measurement) -> float | None:
        found = values(measurement)
        return tuning.need.merit(found) if tuning.need.objective in found else None

    gains = Pairs(summary.run, value_of=merit).compare()
    picks = dict(zip((cell.id for cell in summary.manifest.cells), tuning.finalists, strict=False))
    finalists = []
    for cell in summary.cells:
        own, pick = list(map(values, cell.measurements)), picks[cell.cell.id]
        names = dict.fromkeys(name for found in own for name in found)
        means = {name: statistics.fmean(found[name] for found in own if name in found) for name in names}
        finalists.append(
            Finalist(pick, cell, means, gains.get(cell.cell.id), _objection(tuning, pick, cell, means))
        )
    return Outcome(tuning, tuple(finalists), _winner(tuning, finalists))


def _objection(tuning: Tuning, pick: Pick, cell: CellSummary, values: dict[str, float]) -> str | None:
    # A loss that the user allows, or that `quality` found harmless, may well change the greedy text.
    may_differ = cell.output.status == "differs" and any(
        choice.lossy for choice in tuning.choices(pick.point)
    )
    if cell.failures:
        return f"it failed: {cell.failures[-1].failure}"
    if not values:
        return "it was not measured"
    if cell.output.flagged and not may_differ:
        return f"its output is wrong: {cell.output.detail}"
    if cell.speed_misleads:
        return "its output loops"
    return next((f"it misses the {limit}" for limit in tuning.need.limits if limit.excess(values) > 0), None)


def _winner(tuning: Tuning, finalists: list[Finalist]) -> Finalist | None:
    """A finalist must be shown to beat a baseline that meets the need. Of near equals, the plainer wins."""
    baseline = next((each for each in finalists if each.cell.is_baseline and not each.objection), None)
    rivals = [
        each
        for each in finalists
        if not each.objection and (not baseline or (each.gain and each.gain.verdict == "faster"))
    ]

    def worth(finalist: Finalist) -> float:
        merit = finalist.gain.ratio if finalist.gain else tuning.need.merit(finalist.values)
        return math.log(merit) - _WORTH_A_FLAG * len(tuning.choices(finalist.pick.point))

    return max(rivals, key=worth, default=baseline)
