"""Spends the budget: on fitting, exploring and refining, and then on confirming the few best."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Protocol

from forkctl import progress
from forkctl.errors import InputError
from forkctl.runs.metrics import METRICS
from forkctl.stats import words
from forkctl.studies.tune.record import Loss, Pick, Point, Trial, Tuning
from forkctl.studies.tune.region import changed
from forkctl.studies.tune.search import Search

# Shares of the budget.
_EXPLORATION, _CONFIRMATION, _LONGEST_TRIAL, _LONGEST_FIT = 0.25, 0.33, 0.25, 0.5
_LEAST_TO_EXPLORE = 24
"""Measurements in the budget. With fewer, the search stays near its best guess."""
_MOST_TRIALS, _MOST_TRIALS_A_POINT = 400, 8
_HOPELESS = 12
"""Trials without one that ran."""
_TOO_SLOW = 4
"""A trial is stopped when it has taken this many times as long as the best so far."""
_MOST_FINALISTS, _ROUNDS_KEPT, _ROUNDS_WANTED, _MOST_ROUNDS = 3, 4, 6, 20
SURE_ROUNDS = 3
"""Once planned, these are measured whatever the time."""
_LIKELY, _SURE, _CERTAIN = 1.1, 1.7, 3.5
"""Standard deviations by which a flag must gain in order to stay. The confirmation decides between them."""
_TOGETHER = 0.012


class Lab(Protocol):
    """Where settings are measured. The simulation has its own."""

    seed: int

    def clock(self) -> float:
        """Seconds."""

    def save(self, tuning: Tuning) -> None: ...

    def usage(self, point: Point) -> str: ...

    def trial(self, point: Point, round: int, timeout: float) -> Trial: ...

    def loss(self, start: Point, point: Point, seconds: float) -> Loss:
        """What `quality` finds for the point, if that can be had in the time."""

    def with_less_context(self, point: Point, round: int, seconds: float) -> str | None:
        """The usage of the point with a context at which it runs."""

    def enter(self, finalists: Sequence[Point], rounds: int) -> None:
        """Plans the confirmation. The first is the baseline."""

    def confirm(self, seconds: float) -> None:
        """Measures what is missing of it, as far as the time allows."""


def tune(tuning: Tuning, lab: Lab) -> Tuning:
    """Goes on from wherever `tuning` stands."""
    session = _Session(tuning, lab)
    try:
        if tuning.stage == "searching":
            session.search()
            session.nominate()
        if session.tuning.stage == "confirming":
            lab.confirm(session.left)
            session.update(stage="done")
    finally:
        session.update()
    return session.tuning


class _Session:
    def __init__(self, tuning: Tuning, lab: Lab) -> None:
        self.tuning, self._lab = tuning, lab
        self._began = lab.clock() - tuning.spent_seconds

    @property
    def spent(self) -> float:
        return self._lab.clock() - self._began

    @property
    def left(self) -> float:
        return self.tuning.budget_seconds - self.spent

    def update(self, **changes: Any) -> None:
        self.tuning = self.tuning.model_copy(update=changes | {"spent_seconds": self.spent})
        self._lab.save(self.tuning)

    def search(self) -> None:
        before, budget, best = self.spent, self.tuning.budget_seconds, "measuring the defaults"
        with progress.task("Searching") as show:
            while points := self._next_round(search := self._search()):
                if (leader := self._lead(search)) is not None:
                    gain = words.change(search.gain(leader)) if search.meets_need(leader) else "over a limit"
                    best = f"best so far, {gain}: {self.tuning.label(leader)}"
                round, timeout = self._new_round(), self._timeout(search)
                for number, point in enumerate(points):
                    if not number or self._searches_on:
                        show(self.spent - before, budget - before, best)
                        self._try(point, round, timeout)

    def nominate(self) -> None:
        """Fixes the finalists and their rounds in advance, so that the verdicts owe nothing to the search."""
        while self._check_losses(self._search()):
            pass
        search = self._search()
        if not search.ranked():
            self._give_up(search)
            return
        best = search.best()
        wanted = [search.plain(best, deviations) for deviations in (_SURE, _CERTAIN, _LIKELY)]
        # Several gains that are each in doubt can add up to a sure one.
        if search.gain(whole := search.plain(best, 0)) > (1 + _TOGETHER) * search.gain(wanted[-1]):
            wanted.insert(1, whole)
        wanted += [search.plain(point, _SURE) for point in search.ranked()[:4]]
        wanted = [
            point for point in dict.fromkeys(wanted) if point != search.region.start and self._sound(point)
        ]
        if self.tuning.need.limits:  # the estimates alone must not decide that a limit is kept
            round, timeout = self._new_round(), self._timeout(search)
            for point in [point for point in wanted[:_MOST_FINALISTS] if not self.tuning.means(point)]:
                if self.left > 2 * _ROUNDS_WANTED * self._cost():
                    self._try(point, round, timeout)
            search = self._search()
            wanted = [point for point in wanted if search.meets_need(point)]
        self._lead(search)
        meeting = [point for point in search.ranked() if search.meets_need(point) and self._sound(point)]
        if not meeting:
            self.update(stage="done")
            return
        start = search.region.start
        baseline = (
            start if self.tuning.means(start) else min(meeting, key=lambda p: len(self.tuning.choices(p)))
        )
        if not search.meets_need(baseline):
            wanted.append(meeting[0])
        wanted = [point for point in dict.fromkeys(wanted) if point != baseline]
        points = [baseline, *wanted[:_MOST_FINALISTS]]
        while self._rounds(points) < _ROUNDS_WANTED and points[2:]:
            if not points[3:] and search.gain(points[2]) > (1 + _TOGETHER) * search.gain(points[1]):
                points.pop(1)  # the only rival must not lack a gain that few trials could not prove
            else:
                points.pop()
        rounds = max(min(self._rounds(points), _MOST_ROUNDS if wanted else _ROUNDS_WANTED), 2)
        self._lab.enter(points, rounds)
        self.update(stage="confirming", finalists=tuple(self._pick(search, point) for point in points))

    def _rounds(self, finalists: Sequence[Point]) -> int:
        """That the rest of the budget allows. A third makes the interval a third as wide, so it may overrun."""
        rounds = self.left / sum(map(self._cost, finalists)) - self._output_check
        return SURE_ROUNDS if round(rounds) == SURE_ROUNDS else int(rounds)

    @property
    def _output_check(self) -> int:
        """What it costs, in rounds."""
        return 2 if self.tuning.checks_output else 0

    def _search(self) -> Search:
        return Search(self.tuning, self._lab.seed)

    def _next_round(self, search: Search) -> list[Point]:
        tuning, share = self.tuning, self.spent / self.tuning.budget_seconds
        most = min(_MOST_TRIALS, _MOST_TRIALS_A_POINT * search.region.size)
        if search.region.to_fit is not None:
            return [search.region.to_fit] if self.left > 0 or not tuning.trials else []
        if tuning.trials and self.left > 0 and all(t.point != search.region.promising for t in tuning.trials):
            return [search.region.promising]
        hopeless = len(tuning.trials) >= _HOPELESS and all(trial.failure for trial in tuning.trials)
        if hopeless or not self._searches_on or len(tuning.trials) >= most or search.region.size == 1:
            return []
        if not search.ranked() or (
            share < _EXPLORATION
            and len(tuning.trials) < most / 3
            and tuning.budget_seconds >= _LEAST_TO_EXPLORE * self._cost()
        ):
            return search.explore() or search.refine()
        if self._check_losses(search):
            return self._next_round(self._search())
        return search.refine()

    def _new_round(self) -> int:
        return max((trial.round for trial in self.tuning.trials), default=-1) + 1

    def _cost(self, point: Point | None = None) -> float:
        """Of one measurement: the point's own if that is known, or else what the latest trials took."""
        ran = [trial for trial in self.tuning.trials if not trial.failure]
        own = [trial for trial in ran if trial.point == point] or ran[-15:]
        return 1.05 * statistics.median(trial.seconds for trial in own)

    def _timeout(self, search: Search) -> float:
        budget = self.tuning.budget_seconds
        if search.region.to_fit is None and (ranked := search.ranked()):
            usual = self._cost(ranked[0])
            return max(min(_TOO_SLOW * usual, _LONGEST_TRIAL * budget), 1.5 * usual, 10)
        return max(_LONGEST_FIT * budget, 10)

    @property
    def _searches_on(self) -> bool:
        """A large budget needs only a small share for the confirmation, and a small one most of itself."""
        kept = _CONFIRMATION * self.tuning.budget_seconds
        if any(not trial.failure for trial in self.tuning.trials):
            least = 2 * (_ROUNDS_KEPT + self._output_check) + 1
            most = (_MOST_FINALISTS + 1) * (_MOST_ROUNDS + self._output_check)
            kept = min(max(kept, least * self._cost()), most * self._cost())
        return self.left > kept

    def _try(self, point: Point, round: int, timeout: float) -> None:
        trial, need = self._lab.trial(point, round, min(timeout, max(self.left, 5))), self.tuning.need
        wanted = [need.objective, *(limit.metric for limit in need.limits if METRICS[limit.metric].unit)]
        if not trial.failure and (absent := [name for name in wanted if name not in trial.values]):
            if all(earlier.failure for earlier in self.tuning.trials):
                raise InputError(
                    f"This build and workload give no `{absent[0]}` on this machine.",
                    f"Optimise or limit one of: {', '.join(trial.values)}.",
                )
            trial = trial.model_copy(update={"failure": f"it gave no `{absent[0]}`"})
        self.update(trials=(*self.tuning.trials, trial))

    def _check_losses(self, search: Search) -> bool:
        """Has `quality` judge one lossy choice, once the search would recommend it. False if there was none."""
        start, ranked = search.region.start, search.ranked()
        if not ranked:
            return False
        points = [search.plain(search.best(), _LIKELY), *([] if search.meets_need(start) else ranked[:1])]
        for point in points:
            for index, (dimension, choice) in enumerate(zip(self.tuning.space, point, strict=True)):
                if (own := dimension.choices[choice]).lossy and own.label not in self.tuning.losses:
                    time = self.left - 0.2 * self.tuning.budget_seconds
                    loss = self._lab.loss(start, changed(start, index, choice), time)
                    self.update(losses=self.tuning.losses | {own.label: loss})
                    return True
        return False

    def _sound(self, point: Point) -> bool:
        """Whether each lossy choice of it has been judged. One that was refused has left the region."""
        return all(c.label in self.tuning.losses for c in self.tuning.choices(point) if c.lossy)

    def _lead(self, search: Search) -> Point | None:
        leader = next(filter(self._sound, search.ranked()), None)
        if leader is not None:
            self.update(leader=self._pick(search, leader))
        return leader

    def _pick(self, search: Search, point: Point) -> Pick:
        found = search.effects(point)
        return Pick(
            point=point,
            usage=self._lab.usage(point),
            effects={label: math.exp(gain) for label, (gain, _) in found.items()},
            doubtful=tuple(label for label, (gain, error) in found.items() if gain < _SURE * error),
        )

    def _give_up(self, search: Search) -> None:
        start = search.region.start
        usage = self._lab.with_less_context(start, self._new_round(), self.left)
        self.update(stage="done", leader=Pick(point=start, usage=usage) if usage else None)
