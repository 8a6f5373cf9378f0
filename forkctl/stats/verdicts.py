"""The decisions taken on verdicts: when `rounds: auto` stops, and when a gate fails."""

import math
from collections.abc import Iterator, Sequence

from forkctl.runs.folder import Run
from forkctl.runs.metrics import METRICS
from forkctl.stats import intervals, words
from forkctl.stats.pairing import Pairs, by_cell, is_sound, planned, rate_of
from forkctl.stats.summary import Summary

Gate = tuple[str | None, float]
"""A metric, or None for the main speed, and the percentage by which a cell may be worse than its baseline."""


def unsettled_cells(run: Run, gates: Sequence[Gate] = ()) -> set[str]:
    """The cells still worth measuring, with the baselines that they need. Empty means stop.

    It may be called at any time: a cell settles only at the looks that its interval pays for. A cell that
    has failed twice is given up. Each cell must also be clear of each gate's line.
    """
    measurements = by_cell(run)
    failures = {cell: sum(not is_sound(m) for m in found) for cell, found in measurements.items()}
    alive = {cell.id for cell in run.manifest.cells if not cell.skipped and failures[cell.id] < 2}

    def hides(speed: str, cell: str) -> bool:
        own = measurements[cell]
        return any(map(is_sound, own)) and not any(rate_of(m, speed) for m in own)

    pairs = Pairs(run)
    views = (pairs.compare(at_last_look=True), pairs.compare())
    # A cell with nothing to be compared with still gets a speed.
    wanted = {
        cell
        for cell in alive
        if len(measurements[cell]) - failures[cell] < min(intervals.FIRST_LOOK, run.manifest.rounds)
    }
    doubtful = {cell for metric, percent in gates for cell in _on_the_line(run, metric, percent)}
    for cell, baseline in planned(run.manifest):
        settled = all(cell.id in view and view[cell.id].verdict != "undecided" for view in views)
        settled |= any(hides(cell.settings.workload.main_speed, name) for name in (cell.id, baseline))
        if (not settled or cell.id in doubtful) and {cell.id, baseline} <= alive:
            wanted |= {cell.id, baseline}
    return wanted


def _on_the_line(run: Run, metric: str | None, percent: float) -> Iterator[str]:
    line = 1 + (percent if metric and METRICS[metric].worse == "higher" else -percent) / 100
    pairs = Pairs(run, metric)
    for view in (pairs.compare(at_last_look=True), pairs.compare()):
        yield from (
            cell for cell, found in view.items() if (found.low or 0) <= line <= (found.high or math.inf)
        )


def gate(summary: Summary, percent: float, metric: str | None = None) -> list[str]:
    """A sentence for each cell whose whole interval is more than `percent` worse than its baseline.

    A cell whose interval reaches across that line passes, so noise fails the gate in at most 5% of runs.
    """
    problems = []
    compared = False
    for group in summary.groups:
        row = METRICS[metric or group.workload.main_speed]
        worse = "slower" if row.name == "generation" else f"worse in {row.title}"
        for cell in group.cells:
            if (measure := cell.metrics.get(row.name)) and (found := measure.versus):
                compared = True
                if found.low is None:
                    problems.append(f"The gate cannot judge {cell.label} ({group.title}) from one round.")
                elif found.beyond(percent / 100, row.worse):
                    problems.append(
                        f"{cell.label} ({group.title}) is more than {percent:g}% {worse} than its baseline: "
                        f"{words.change(found.ratio)} ({words.interval(found)})."
                    )
    if not compared:
        what = f"`{metric}`" if metric else "speed"
        return [f"The gate on {what} had nothing to judge: no cell and its baseline both measured it."]
    return problems
