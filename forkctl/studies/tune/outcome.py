"""Chooses the winner of a search, from the rounds of its confirmation alone."""

import math
import statistics
from dataclasses import dataclass

from forkctl.runs.record import Measurement
from forkctl.stats import rule
from forkctl.stats.pairing import Comparison, Pairs, rate_of
from forkctl.stats.summary import CellSummary, Summary
from forkctl.studies.tune.need import values_of
from forkctl.studies.tune.record import Loss, Pick, Tuning

_WORTH_A_FLAG = 0.006
_PAID_WITH_TIME = ("peak_ram", "peak_vram", "energy")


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
    risks = {name: _risk(tuning, pick) for name, pick in picks.items()}
    standings = rule.standings(summary, risks, tuning.need.allow_loss)
    # Whoever asks for the least memory or energy has chosen to pay for it with time.
    may_be_slower = tuning.need.objective in _PAID_WITH_TIME
    finalists = []
    for cell in summary.cells:
        own, name = list(map(values, cell.measurements)), cell.cell.id
        metrics = dict.fromkeys(metric for found in own for metric in found)
        means = {key: statistics.fmean(found[key] for found in own if key in found) for key in metrics}
        objection = _objection(standings[name], may_be_slower) or _misses(tuning, means)
        finalists.append(Finalist(picks[name], cell, means, gains.get(name), objection))
        if cell.is_baseline and objection:  # then it is no choice, and being slower than it is no fault
            may_be_slower = True
    return Outcome(tuning, tuple(finalists), _winner(tuning, finalists))


def _risk(tuning: Tuning, pick: Pick) -> rule.Risk | None:
    """Each lossy choice was scored by itself during the search, and the worst counts."""
    labels = [choice.label for choice in tuning.choices(pick.point) if choice.lossy]
    losses = [tuning.losses.get(label, Loss(verdict="unchecked")) for label in labels]
    order = ("worse", "unchecked", "equivalent", "identical")
    worst = min(losses, key=lambda loss: order.index(loss.verdict), default=None)
    return (
        rule.Risk(" ".join(labels), worst.verdict, f"its quality is worse ({worst.detail})")
        if worst
        else None
    )


def _misses(tuning: Tuning, values: dict[str, float]) -> str | None:
    return next((f"it misses the {limit}" for limit in tuning.need.limits if limit.excess(values) > 0), None)


def _objection(standing: rule.Standing, may_be_slower: bool) -> str | None:
    return next(
        (each.text for each in standing.objections if each.kind != "slower" or not may_be_slower), None
    )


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
