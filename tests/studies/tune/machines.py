"""Simulated machines whose best flags are known, for the tests and scripts/simulate_tuning.py."""

import itertools
import math

import numpy as np

from forkctl.stats.summary import summarize
from forkctl.studies.tune import session
from forkctl.studies.tune.need import Limit, Need
from forkctl.studies.tune.outcome import outcome_of
from forkctl.studies.tune.record import Choice, Dimension, Loss, Trial, Tuning
from tests.stats.runs import cell, measurement, run_of

SIZES = (4, 4, 2, 3, 3, 2, 4, 2)
"""Like threads, micro-batch, attention, cache, slots, sampling, speculation and one variable: 4,608 settings."""
LAYERS = 48


class Machine:
    """A `session.Lab` on which every measurement takes one second.

    `flat`: no flag does anything. `tuned`: the defaults are the best. `plain`: about half of the dimensions matter,
    and two pairs of choices act on each other. `harsh`: as `plain`, and one choice is three times slower, a pair runs
    out of memory, and one measurement in 20 is 5 to 30% slower. `limited`: as `plain`, under a limit on VRAM.
    `hinted`: as `tuned`, but two choices that are tried first gain 5% and 10%.
    """

    def __init__(self, kind, seed, noise=0.03, sizes=SIZES):
        self.seed, self.kind, self.noise, self.now = seed, kind, noise, 0
        self.rng = rng = np.random.default_rng(seed)
        self.space = [
            Dimension(
                name=f"d{d}", choices=(Choice(), *(Choice(args=(f"--d{d}", str(i))) for i in range(1, size)))
            )
            for d, size in enumerate(sizes)
        ]
        self.effects = [
            np.append(0, rng.normal(0, rng.choice([0, 0, 0.03, 0.08]), size - 1)) for size in sizes
        ]
        self.pairs = [(self._pair(sizes), rng.normal(0, 0.04)) for _ in range(2)]
        self.need, self.fatal, self.verdicts, self.drift, self.saved = (
            Need(objective="generation"),
            None,
            {},
            {},
            None,
        )
        if kind in ("flat", "tuned"):
            self.effects, self.pairs = [-np.abs(each) * (kind == "tuned") for each in self.effects], []
        if kind == "harsh":
            self.effects[0][-1], self.fatal = -math.log(3), self._pair(sizes)
        if kind == "limited":
            ladder = (
                Choice(),
                *(Choice(args=("-ncmoe", str(n)), frees_mib=340 * n) for n in range(1, LAYERS + 1)),
            )
            self.space.append(Dimension(name="offload", choices=ladder, role="offload"))
            self.effects.append(-np.log1p(0.04 * np.arange(LAYERS + 1)))
            limit = Limit(metric="peak_vram", bound=rng.uniform(8000, 16000))
            self.need = Need(objective="generation", limits=(limit,))
        if kind == "hinted":
            self.effects, self.pairs = [-np.abs(each) for each in self.effects], []
            for d, gain in (4, 0.05), (5, 0.1):
                default, first, *others = self.space[d].choices
                choices = (default, first.model_copy(update={"promising": True}), *others)
                self.space[d], self.effects[d][1] = Dimension(name=f"d{d}", choices=choices), gain

    def _pair(self, sizes):
        return [(d, self.rng.integers(1, sizes[d])) for d in self.rng.choice(len(sizes), 2, replace=False)]

    def speed(self, point):
        """The truth. None where it runs out of memory."""
        if self.fatal and all(point[d] == choice for d, choice in self.fatal):
            return None
        total = sum(effects[choice] for effects, choice in zip(self.effects, point, strict=True))
        total += sum(size for pair, size in self.pairs if all(point[d] == choice for d, choice in pair))
        return 100 * math.exp(total)

    def vram(self, point):
        """Larger batches take more, and smaller caches and offloaded layers less."""
        if self.kind != "limited":
            return 5000
        return 19_000 - 360 * point[-1] + (0, -150, 300, 900)[point[1]] - (0, 400, 600)[point[3]]

    def meets_need(self, point):
        return self.speed(point) is not None and not self.need.excess({"peak_vram": self.vram(point)})

    def grid(self):
        return itertools.product(*(range(len(dimension.choices)) for dimension in self.space))

    def best_speed(self):
        if self.kind != "limited":
            return max(self.speed(point) for point in self.grid() if self.meets_need(point))
        rests = itertools.product(*(range(len(dimension.choices)) for dimension in self.space[:-1]))
        bound = self.need.limits[0].bound
        return max(self.speed((*rest, math.ceil((self.vram((*rest, 0)) - bound) / 360))) for rest in rests)

    def _measure(self, point, round):
        self.now += 1
        if (speed := self.speed(point)) is None:
            return {}
        drift = self.drift.setdefault(round, self.rng.normal(0, self.noise))
        disturbed = self.kind == "harsh" and self.rng.random() < 0.05
        speed *= math.exp(drift + self.rng.normal(0, self.noise)) * (
            self.rng.uniform(0.7, 0.95) if disturbed else 1
        )
        return {"generation": speed, "peak_vram": self.vram(point)}

    def clock(self):
        return self.now

    def save(self, tuning):
        self.saved = tuning

    def usage(self, point):
        return f"forkctl exec cpu -- llama-server -m a.gguf {self.saved.label(point) if any(point) else ''}"

    def trial(self, point, round, timeout):
        values = self._measure(point, round)
        return Trial(
            point=point, round=round, seconds=1, values=values, failure=None if values else "out of memory"
        )

    def loss(self, start, point, seconds):
        return Loss(verdict=self.verdicts[self.saved.label(point)], detail="KL divergence 0.04")

    def with_less_context(self, point, round, seconds):
        return None

    def enter(self, finalists, rounds):
        self.finalists, self.rounds = finalists, rounds

    def confirm(self, seconds):
        self.now += 2 * len(self.finalists) * self.saved.checks_output
        self.measurements = [
            measurement(f"c{i}", round, values.get("generation"), sample={"metrics": values})
            for round in range(self.rounds)
            for i, point in enumerate(self.finalists)
            for values in [self._measure(point, ("fresh", round))]
        ]

    def tuning(self, budget):
        return Tuning(need=self.need, base=cell("base").settings, space=self.space, budget_seconds=budget)

    def run(self):
        """The confirmation, as a run."""
        points = getattr(self, "finalists", [()])
        cells = [cell(f"c{i}", "c0" if i else None) for i in range(len(points))]
        return run_of(cells, getattr(self, "measurements", ()), rounds=getattr(self, "rounds", 1))

    def tune(self, budget, tuning=None):
        tuning = session.tune(tuning or self.tuning(budget), self)
        return outcome_of(summarize(self.run()), tuning)
