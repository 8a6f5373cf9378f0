"""Decides when output that loops spoils a speed. Drafts predict a loop for free."""

from collections.abc import Sequence
from dataclasses import dataclass

from forkctl.runs.record import Sample
from forkctl.stats import words


@dataclass(frozen=True)
class Loops:
    """Of a cell whose output looped."""

    measurements: int
    repetition: float
    """The largest share of a measurement's output that only repeats itself."""
    misleading: bool
    """Whether the loop may have made the speed, so that no recommendation can rest on it."""

    def describe(self, total: int) -> str:
        effect = (
            "so its speed says nothing about real text"
            if self.misleading
            else "but nothing was drafted from it"
        )
        return (
            f"the output loops in {self.measurements} of {words.count(total, 'measurement')} "
            f"(up to {self.repetition:.0%} is repetition), {effect}"
        )


def judge(samples: Sequence[Sample], baseline: Sequence[Sample], synthetic: bool) -> Loops | None:
    """Without drafts a token costs the same whatever it is, so a loop then counts only if the cell causes it.

    Random weights make no text, so their loops matter only to drafts.
    """
    looping = [sample for sample in samples if sample.loops and (sample.speculative or not synthetic)]
    if not looping:
        return None
    own_fault = 2 * len(looping) > len(samples) and bool(baseline) and not any(s.loops for s in baseline)
    drafted = any(sample.speculative for sample in looping)
    return Loops(len(looping), max(sample.repetition or 0 for sample in looping), drafted or own_fault)
