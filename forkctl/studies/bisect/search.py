"""Finds the commit that cost the speed. scripts/simulate_bisect.py measures how often it blames a wrong one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forkctl.errors import ForkctlError
from forkctl.runs.folder import Run
from forkctl.series import bisect
from forkctl.stats import intervals, words
from forkctl.stats.pairing import Comparison, Pairs

Verdict = Literal["good", "bad", "skip", "undecided"]
Settled = Callable[[Sequence[float]], bool]
Measure = Callable[[str, Settled], Sequence[float] | str]
"""Pairs a commit with the good one until its ratios are settled or time is up. A string says why it cannot."""


@dataclass(frozen=True)
class Step:
    commit: str
    verdict: Verdict
    found: Comparison | None = None
    """Its speed over the good commit's."""
    reason: str = ""

    def __str__(self) -> str:
        if not self.found:
            return self.reason
        rounds = words.count(len(self.found.pairs), "round")
        return f"{words.change(self.found.ratio)} ({words.interval(self.found)}) in {rounds}"


@dataclass(frozen=True)
class Outcome:
    suspects: Sequence[str]
    """One commit, unless noise or commits that cannot be measured leave a range."""
    steps: Sequence[Step]


@dataclass(frozen=True)
class _Test:
    """A commit is good if its interval lies above `good_above`, and else bad if it lies below `bad_below`."""

    good_above: float
    bad_below: float
    looks: Sequence[int]
    alpha: float

    def judge(self, commit: str, ratios: Sequence[float]) -> Step:
        """Only the planned looks count, since the error rate is shared out among those."""
        step = Step(commit, "undecided", reason="there were too few rounds")
        for count in (count for count in self.looks if 1 < count <= len(ratios)):
            centre, width = intervals.estimate(np.log([ratios[:count]]), self.alpha)
            found = Comparison.from_logs(centre[0], width[0], 0, tuple(ratios[:count]))
            if math.exp(centre[0] - width[0]) > self.good_above:
                return Step(commit, "good", found)
            if math.exp(centre[0] + width[0]) < self.bad_below:
                return Step(commit, "bad", found)
            step = Step(commit, "undecided", found)
        return step


class NoLossError(ForkctlError):
    """The bad commit was not shown to be slower, so there is nothing to search for."""


class _Unsettled(Exception):
    pass


def search(
    line: Sequence[str], percent: float, most_rounds: int, measure: Measure, tell: Callable[[Step], None]
) -> Outcome:
    """`line` runs from the good commit to the bad one."""
    looks, steps = intervals.looks(most_rounds), list[Step]()
    alpha = intervals.error_rate((len(line) - 2).bit_length() + 2, len(looks))

    def take(commit: str, test: _Test) -> Step:
        ratios = measure(commit, lambda so_far: test.judge(commit, so_far).verdict != "undecided")
        steps.append(
            Step(commit, "skip", reason=ratios) if isinstance(ratios, str) else test.judge(commit, ratios)
        )
        tell(steps[-1])
        return steps[-1]

    # A loss of just PERCENT could never be shown to be more than PERCENT, so half of it is proof enough.
    last = take(line[-1], _Test(1 - percent / 100, 1 - percent / 200, looks, alpha))
    if last.verdict != "bad" or not last.found:
        raise _no_regression(last, percent)
    limit = max(1 - percent / 100, math.sqrt(last.found.ratio))

    def judge(commit: str) -> bisect.Verdict:
        verdict = take(commit, _Test(limit, limit, looks, alpha)).verdict
        if verdict == "undecided":
            raise _Unsettled
        return verdict

    try:
        return Outcome(bisect.search(line, judge), steps)
    except _Unsettled:
        good = max((line.index(step.commit) for step in steps if step.verdict == "good"), default=0)
        bad = min(line.index(step.commit) for step in steps if step.verdict == "bad")
        return Outcome(line[good + 1 : bad + 1], steps)


def ratios_in(run: Run) -> Sequence[float]:
    """Of a run of two cells: the second's speed over the first's, in each round."""
    return next((found.pairs for found in Pairs(run).compare().values()), ())


def _no_regression(step: Step, percent: float) -> NoLossError:
    if step.verdict == "skip":
        return NoLossError(f"The bad commit cannot be measured: {step}", "Name one that builds and runs.")
    if step.verdict == "good":
        return NoLossError(
            f"The bad commit is not {percent:g}% slower than the good one: {step}.",
            "Lower --slower, or give the workload on which you saw the loss.",
        )
    return NoLossError(
        f"Noise hides whether the bad commit is {percent:g}% slower than the good one: {step}.",
        "Use a quieter machine, a longer `generate` or a larger --budget.",
    )
