"""How often the verdicts are wrong, and how many rounds they need. Seeded, so the figures repeat.

    python scripts/simulate_verdicts.py [--runs 20000]

It drives forkctl's own estimator over whole arrays of runs. A test checks that it stops and decides exactly
as `unsettled_cells` and `summarize` do.
"""

import argparse
from dataclasses import dataclass
from unittest import mock

import numpy as np

from forkctl.stats import intervals

CAP = 60
MARGIN = 0.01


@dataclass(frozen=True)
class World:
    """Every world drifts: 3% from round to round, and 0.5% within a round, which is run in a new order."""

    noise: float = 0.02
    outliers: float = 0.0
    """The share of processes that are 5 to 30% slower."""
    noisy_cells: slice | None = None
    """Which cells of each workload have four times the noise. The baseline is the first."""
    heavy_tails: bool = False


WORLDS = {
    "drift": World(),
    "outliers": World(outliers=0.05),
    "heavy tails": World(heavy_tails=True),
    "one noisy cell": World(noisy_cells=slice(-1, None)),
    "half noisy": World(noisy_cells=slice(1, None, 2)),
    "noisy baseline": World(noisy_cells=slice(0, 1)),
}


def log_speeds(rng, world, runs, workloads, cells, rounds):
    """Of identical cells, with the axes run, workload, cell and round."""
    shape = (runs, workloads, cells, rounds)
    logs = world.noise * (rng.standard_t(3, shape) / 3**0.5 if world.heavy_tails else rng.normal(size=shape))
    if world.noisy_cells:
        logs[:, :, world.noisy_cells] *= 4
    if world.outliers:
        logs += np.log1p(-rng.uniform(0.05, 0.3, shape)) * (rng.random(shape) < world.outliers)
    place = rng.random(shape).argsort(axis=2) / cells
    return logs + rng.normal(0, 0.03, (runs, 1, 1, rounds)).cumsum(axis=-1) - 0.005 * place


def decide(logs, auto):
    """Each comparison's verdict, and the rounds that it took."""
    ratios = logs[:, :, 1:] - logs[:, :, :1]
    _, workloads, cells, rounds = ratios.shape
    looks = intervals.looks(rounds) if auto else [rounds]
    alpha = intervals.error_rate(workloads * cells, len(looks))
    verdicts, used = np.full(ratios.shape[:-1], "undecided"), np.zeros(ratios.shape[:-1], int)
    for pairs in looks:
        going = verdicts == "undecided"
        centre, width = intervals.estimate(np.where(going[..., None], ratios[..., :pairs], np.nan), alpha)
        verdicts = np.where(going, intervals.verdicts(centre, width, MARGIN), verdicts)
        used[going] = pairs
    return verdicts, used


def false_alarms(rng, world, runs, workloads, cells, rounds):
    """The share of runs of identical cells that hold any `faster` or `slower`."""
    alarms = 0
    for start in range(0, runs, 2000):
        logs = log_speeds(rng, world, min(2000, runs - start), workloads, cells, rounds or CAP)
        verdicts, _ = decide(logs, auto=rounds is None)
        alarms += np.isin(verdicts, ["faster", "slower"]).any(axis=(1, 2)).sum()
    return alarms / runs


def detection(rng, world, runs, workloads, cells, rounds, gain):
    """For one cell that is faster by `gain`: whether each run found it, and the rounds that it took."""
    logs = log_speeds(rng, world, runs, workloads, cells, rounds or CAP)
    logs[:, 0, 1] += np.log1p(gain)
    verdicts, used = decide(logs, auto=rounds is None)
    return verdicts[:, 0, 0] == "faster", used[:, 0, 0]


def rounds_needed(rng, world, runs, workloads, cells, gain):
    """To find the gain in 80% of runs: with fixed rounds, and the median with `auto`."""
    fixed = next(
        (
            rounds
            for rounds in (*range(3, 13), 14, 16, 20, 24, 30, 40, 50, 60, 80, 100, 150, 200)
            if detection(rng, world, runs, workloads, cells, rounds, gain)[0].mean() >= 0.8
        ),
        "over 200",
    )
    found, used = detection(rng, world, runs, workloads, cells, None, gain)
    return f"{fixed} / {int(np.median(used)) if found.mean() >= 0.8 else '-'}"


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20000, help="for each false alarm rate")
    runs = parser.parse_args().runs
    rng = np.random.default_rng(1)

    print(f"Runs of identical cells with any faster or slower, of {runs:,}\n")
    rates = {
        (workloads, cells, rounds): [
            false_alarms(rng, world, runs, workloads, cells, rounds) for world in WORLDS.values()
        ]
        for workloads, cells in ((1, 2), (2, 6), (12, 4))
        for rounds in (4, 6, 9, 14, None)
    }
    table(
        ["Workloads x cells", "Rounds", *WORLDS],
        [[f"{w} x {c}", n or "auto", *(f"{rate:.1%}" for rate in row)] for (w, c, n), row in rates.items()],
    )

    print("Rounds to find a gain in 80% of runs: fixed / median with auto (-: not within its cap)\n")
    gains = (0.01, 0.02, 0.05)
    worlds = {"1%": World(0.01), "2%": World(0.02), "4%": World(0.04), "2%, outliers": WORLDS["outliers"]}
    table(
        ["Noise", "Comparisons", *(f"{gain:.0%} gain" for gain in gains)],
        [
            [name, w * (c - 1), *(rounds_needed(rng, world, runs // 20, w, c, gain) for gain in gains)]
            for name, world in worlds.items()
            for w, c in ((1, 2), (2, 6))
        ],
    )

    print("Runs that find a 5% gain among 10 comparisons at 2% noise\n")
    rounds, rows = (4, 6, 8), []
    for name, below in (("borrowing", intervals.BORROW_BELOW), ("own variance only", 0)):
        with mock.patch.object(intervals, "BORROW_BELOW", below):
            rows.append(
                [name, *(f"{detection(rng, World(), runs, 2, 6, n, 0.05)[0].mean():.0%}" for n in rounds)]
            )
    table(["Rounds", *rounds], rows)

    worst = max(map(max, rates.values()))
    print(f"Highest false alarm rate: {worst:.2%}")
    return int(worst > 0.05 + 2 * (0.05 * 0.95 / runs) ** 0.5)


if __name__ == "__main__":
    raise SystemExit(main())
