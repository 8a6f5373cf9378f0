"""Checks a real search against a full grid of a smaller space.

python scripts/benchmark_tuning.py -o results/check [--grid attention,slots,sampling] [--rounds 6] -- MODEL [OPTIONS]

It runs `forkctl tune MODEL OPTIONS`, and then measures every setting of the grid's dimensions together with the
search's result, in new paired rounds. It exits 1 if the search overran its budget by more than 5%, or if a setting
of the grid is shown to be more than 2% better. A second call with the same folder goes on with the grid.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from forkctl.measure.execute import lanes, schedule
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Measurement
from forkctl.stats import words
from forkctl.stats.pairing import Pairs
from forkctl.stats.summary import summarize
from forkctl.studies.tune.lab import MachineLab
from forkctl.studies.tune.need import values_of
from forkctl.studies.tune.outcome import outcome_of
from forkctl.studies.tune.record import Point, Tuning, load
from forkctl.studies.tune.region import Region


def grid(tuning: Tuning, names: list[str]) -> list[Point]:
    if unknown := set(names) - {dimension.name for dimension in tuning.space}:
        sys.exit(f"The search has no dimension {', '.join(unknown)}.")
    region = Region(tuning)
    axes = zip(tuning.space, region.open, region.start, strict=True)
    points = itertools.product(*(choices if each.name in names else [start] for each, choices, start in axes))
    return list(filter(region.holds, points))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--grid", default="attention,slots,sampling")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("tune", nargs="+", help="the arguments of `forkctl tune`")
    options = parser.parse_args()
    searched, checked = options.output / "tune", options.output / "grid"
    if not searched.exists():
        subprocess.run([sys.executable, "-m", "forkctl", "tune", *options.tune, "-o", searched], check=True)
    search = RunFolder.open(searched)
    summary = summarize(search.read())
    tuning = load(searched)
    outcome = outcome_of(summary, tuning)

    # The search's result is the baseline, so each ratio is what the search missed.
    points = list(dict.fromkeys([outcome.winner.pick.point, *grid(tuning, options.grid.split(","))]))
    (lane,) = lanes.choose(search.manifest)
    if not checked.exists():
        empty = RunFolder.create(checked, search.manifest)
        MachineLab(empty, tuning, lane).enter(points, options.rounds)
    folder = RunFolder.open(checked)
    schedule.measure(folder, [lane])

    def merit(measurement: Measurement) -> float | None:
        return measurement.sample and tuning.need.merit(values_of(measurement.sample, tuning.base))

    found = Pairs(folder.read(), value_of=merit).compare()
    print(f"\nThe search chose {tuning.label(points[0])}, in {tuning.spent_seconds:.0f} s.\n")
    print("| Setting of the grid | Against the search's result | 95% interval |\n|---|---|---|")
    for cell, point in zip(folder.manifest.cells, points, strict=True):
        if gain := found.get(cell.id):
            print(f"| {tuning.label(point)} | {words.change(gain.ratio)} | {words.interval(gain)} |")
    beaten = any(gain.beyond(0.02, "higher") for gain in found.values())
    return int(beaten or tuning.spent_seconds > 1.05 * tuning.budget_seconds)


if __name__ == "__main__":
    sys.exit(main())
