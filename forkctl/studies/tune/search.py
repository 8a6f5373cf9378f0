"""Decides what to try next, and what to put forward. It knows only the trials so far, so a search can resume."""

import functools
import math
import random
import warnings
from collections.abc import Sequence

import numpy as np
import optuna

from forkctl.stats.intervals import Floats
from forkctl.studies.tune.effects import Effects
from forkctl.studies.tune.record import Point, Trial, Tuning
from forkctl.studies.tune.region import Region, changed

ROUND = 5
"""Trials in a round."""
_RANDOM_TRIALS = 15
_CANDIDATES = 24
_POOL = 100
_LEAST_ERROR = 0.006
"""However well it is known, a gain of about this size is not worth a flag."""
_POOR = 0.15
"""Beyond this far below the good trials, a trial counts for little more than being poor."""


class Search:
    def __init__(self, tuning: Tuning, seed: int) -> None:
        self._tuning, self._need = tuning, tuning.need
        self.region = Region(tuning)
        self._random = random.Random(f"{seed}:{len(tuning.trials)}")
        self._ran = [trial for trial in tuning.trials if not trial.failure]
        self._means = {point: tuning.means(point) for point in dict.fromkeys(t.point for t in tuning.trials)}

    def meets_need(self, point: Point) -> bool:
        """Whether its own trials have shown that."""
        return bool(self._means.get(point)) and not self._need.excess(self._means[point])

    def explore(self) -> list[Point]:
        """New points from Optuna's tree-structured Parzen estimator. Each gets one trial, and most no other."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Optuna 4 has both switches off and calls them experimental, and Optuna 5 has both on.
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(
                seed=self._random.getrandbits(31),
                n_startup_trials=_RANDOM_TRIALS,
                n_ei_candidates=_CANDIDATES,
                multivariate=True,  # flags act on each other
                constant_liar=True,  # a round's points are asked for together, and should differ
            )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        space: dict[str, optuna.distributions.BaseDistribution] = {
            str(index): optuna.distributions.CategoricalDistribution(choices)
            for index, choices in enumerate(self.region.open)
        }
        for trial in self._tuning.trials:
            if self.region.holds(trial.point):
                params = dict(zip(space, trial.point, strict=True))
                study.add_trial(
                    optuna.create_trial(params=params, distributions=space, value=self._rank(trial))
                )
        points: dict[Point, None] = {}
        for _ in range(4 * ROUND):
            asked = study.ask(space)
            point = tuple(asked.params[name] for name in space)
            if point not in self._means and self.region.holds(point):
                points[point] = None
            if len(points) == ROUND:
                break
        return list(points)

    def refine(self) -> list[Point]:
        """The best so far, and points near it that may be better, by Thompson sampling. Poor ones never come up."""
        if not self._ran:
            return []
        best = self.best()
        pool = dict.fromkeys([best, *self.region.around(best)])
        for _ in range(_POOL):
            moved = best
            for dimension in self._random.sample(
                range(len(best)), min(len(best), self._random.randint(2, 4))
            ):
                moved = changed(moved, dimension, self._random.choice(self.region.open[dimension]))
            pool[moved] = None
        points = [p for p in pool if self.region.holds(p) and self._means.get(p) != {}]
        spread = np.linalg.cholesky(self._merit.covariance(points) + 1e-8 * np.eye(len(points)))
        noise = np.random.default_rng(self._random.getrandbits(64)).standard_normal((ROUND, len(points)))
        chosen = dict.fromkeys([best])
        for draw in self._score(points, boldly=True) + noise @ spread.T:
            if len(chosen) < ROUND:
                chosen[next((points[i] for i in np.argsort(-draw) if points[i] not in chosen), best)] = None
        return self._random.sample(list(chosen), len(chosen))

    def best(self) -> Point:
        """The best by the estimates, which need not have had a trial. At least one trial must have run."""
        points = [point for point, means in self._means.items() if means and self.region.holds(point)]
        points = points or [self.region.start]
        while True:
            best = points[int(self._score(points).argmax())]
            points = [best, *self.region.around(best)]
            if not self._score(points).argmax():
                return best

    def plain(self, point: Point, deviations: float) -> Point:
        """Without each flag that the need does not call for, and whose gain is under so many standard deviations."""
        start = self.region.start
        while True:
            others = [changed(point, i, start[i]) for i in range(len(point)) if point[i] != start[i]]
            if not (others := list(filter(self.region.holds, others))):
                return point
            gains, errors = self._merit.gains(point, others)
            shortfalls = self._shortfall([point, *others])
            doubts = np.maximum(max(deviations, 1) * _LEAST_ERROR, deviations * errors) - gains
            doubts[shortfalls[1:] > shortfalls[0]] = -1
            if doubts.max() < 0:
                return point
            point = others[int(np.where(doubts >= 0, gains, np.inf).argmin())]

    def ranked(self) -> list[Point]:
        """The points whose trials ran, the best first. Any that miss the need come last, the nearest first."""
        points = [point for point, means in self._means.items() if means and self.region.holds(point)]
        merits = dict(zip(points, self._merit.mean(points), strict=True)) if points else {}
        return sorted(points, key=lambda p: (self._need.excess(self._means[p]), -merits[p]))

    def effects(self, point: Point) -> dict[str, tuple[float, float]]:
        """For each of its choices, the estimated gain over the point without it, and its standard deviation."""
        own = [i for i, choice in enumerate(point) if choice and choice != self.region.start[i]]
        gains, errors = self._merit.gains(point, [changed(point, i, self.region.start[i]) for i in own])
        labels = (self._tuning.space[i].choices[point[i]].label for i in own)
        return dict(zip(labels, zip(gains.tolist(), errors.tolist(), strict=True), strict=True))

    def gain(self, point: Point) -> float:
        return math.exp(self._merit.gains(point, [self.region.start])[0][0])

    def _rank(self, trial: Trial) -> float:
        """Only the order counts: failures last, and before them the trials that miss a limit."""
        if trial.failure:
            return -1e6
        excess = self._need.excess(trial.values)
        return -1e3 - excess if excess else math.log(self._need.merit(trial.values))

    def _score(self, points: Sequence[Point], boldly: bool = False) -> Floats:
        shortfall = self._shortfall(points, 0.03 if boldly else 0)
        return np.asarray(self._merit.mean(points) - np.where(shortfall > 0, 10 + 100 * shortfall, 0))

    def _shortfall(self, points: Sequence[Point], leeway: float = 0) -> Floats:
        """How far each is from the need: by its own trials, or else by the estimates less `leeway`."""
        found = np.zeros(len(points))
        for excess in self._excesses:
            found += np.maximum(excess.mean(points) - leeway, 0)
        if self._failing:
            found += 10 * (self._failing.mean(points) < -0.4 * _POOR)
        for index, point in enumerate(points):
            if point in self._means:
                found[index] = self._need.excess(self._means[point]) if self._means[point] else 20
        return found

    @functools.cached_property
    def _merit(self) -> Effects:
        logs = np.log([self._need.merit(trial.values) for trial in self._ran])
        # The few settings that are several times slower would otherwise decide every estimate.
        meeting = [not self._need.excess(trial.values) for trial in self._ran]
        knee = np.quantile(logs[meeting] if any(meeting) else logs, 0.5) - _POOR
        logs = np.where(logs < knee, knee - _POOR * np.log1p(np.maximum(knee - logs, 0) / _POOR), logs)
        return Effects([t.point for t in self._ran], [t.round for t in self._ran], logs.tolist())

    @functools.cached_property
    def _excesses(self) -> list[Effects]:
        return [
            _fitted(self._ran, [limit.excess(t.values) for t in self._ran]) for limit in self._need.limits
        ]

    @functools.cached_property
    def _failing(self) -> Effects | None:
        trials = [trial for trial in self._tuning.trials if self.region.holds(trial.point)]
        if not any(trial.failure for trial in trials):
            return None
        return _fitted(trials, [-_POOR if trial.failure else 0 for trial in trials])


def _fitted(trials: Sequence[Trial], values: Sequence[float]) -> Effects:
    return Effects([t.point for t in trials], [t.round for t in trials], values)
