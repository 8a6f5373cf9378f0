"""Runs `forkctl tune`'s own search and confirmation on simulated machines, and holds them to their targets.

python scripts/simulate_tuning.py [--searches 100] [--measurements 400] [--kinds plain,flat]

The targets: within 2% of the true best in nine searches of ten, with at most a fifth of the measurements that
the full grid needs, and a gain claimed where there is none in at most 5%. It exits 1 if one is missed.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.studies.tune.machines import SIZES, Machine

KINDS = ("plain", "harsh", "limited", "flat", "tuned")


def search(kind: str, seed: int, measurements: int) -> dict[str, float]:
    machine = Machine(kind, seed)
    outcome = machine.tune(measurements)
    point, baseline = outcome.winner.pick.point, outcome.finalists[0].pick.point
    speed, gain = machine.speed(point), outcome.gain
    involved = {d for pair, _ in machine.pairs for d, _ in pair}
    return {
        "short": 1 - speed / machine.best_speed() if machine.meets_need(point) else 1,
        "false": gain.verdict == "faster" and speed <= machine.speed(baseline),
        "covered": gain.low <= speed / machine.speed(baseline) <= gain.high,
        "idle": sum(bool(c) and not machine.effects[d][c] and d not in involved for d, c in enumerate(point)),
        "used": machine.now,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=100)
    parser.add_argument("--measurements", type=int, default=400, help="the budget of one search")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    grid, missed = math.prod(SIZES), False
    print(f"{options.searches} searches of {grid:,} settings, with 3% noise and 3% drift between rounds.\n")
    print(
        "| Machine | Within 2% | Mean shortfall | False gain | Interval holds | Idle flags | Measurements |"
    )
    print("|---|---|---|---|---|---|---|")
    for kind in options.kinds.split(","):
        found = [search(kind, options.first_seed + n, options.measurements) for n in range(options.searches)]
        mean = {name: statistics.fmean(each[name] for each in found) for name in found[0]}
        near = statistics.fmean(each["short"] <= 0.02 for each in found)
        shares = f"{near:.0%} | {mean['short']:.1%} | {mean['false']:.0%} | {mean['covered']:.0%}"
        print(f"| {kind} | {shares} | {mean['idle']:.2f} | {mean['used']:.0f} |", flush=True)
        missed |= near < 0.9 or mean["false"] > 0.05 or mean["used"] > grid / 5
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
