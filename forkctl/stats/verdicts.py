"""The decisions taken on verdicts: when `rounds: auto` stops, and when a gate fails."""

import math
from collections.abc import Iterator, Sequence

from forkctl.runs.folder import Run
from forkctl.runs.metrics import METRICS
from forkctl.runs.record import Measurement
from forkctl.stats import intervals, words
from forkctl.stats.pairing import Pairs, by_cell, is_sound, planned, rate_of
from forkctl.stats.summary import Summary


def unsettled_cells(run: Run, gates: Sequence[tuple[str, float]] = ()) -> set[str]:
    """The cells still worth measuring, with the baselines that they need. Empty means stop.

    It may be called at any time: a cell settles only at the looks that its interval pays for. A cell that
    has failed twice is given up. A gate is a metric and a percentage, and each cell must be clear of its line.
    """
    measurements = by_cell(run)
    failures = {cell: sum(not is_sound(m) for m in found) for cell, found in measurements.items()}
    alive = {cell.id for cell in run.manifest.cells if not cell.skipped and failures[cell.id] < 2}
    main = {cell.id: cell.settings.workload.main_speed for cell in run.manifest.cells}

    def speed(measurement: Measurement) -> float | None:
        return rate_of(measurement, main[measurement.cell])

    def hides_speed(cell: str) -> bool:
        return any(map(is_sound, measurements[cell])) and not any(map(speed, measurements[cell]))

    pairs = Pairs(run, value_of=speed)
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
        settled |= hides_speed(cell.id) or hides_speed(baseline)
        if (not settled or cell.id in doubtful) and {cell.id, baseline} <= alive:
            wanted |= {cell.id, baseline}
    return wanted


def _on_the_line(run: Run, metric: str, percent: float) -> Iterator[str]:
    line = 1 + (percent if METRICS[metric].worse == "higher" else -percent) / 100
    pairs = Pairs(run, metric)
    for view in (pairs.compare(at_last_look=True), pairs.compare()):
        yield from (
            cell for cell, found in view.items() if (found.low or 0) <= line <= (found.high or math.inf)
        )


def gate(summary: Summary, percent: float, metric: str = "generation") -> list[str]:
    """A sentence for each cell whose whole interval is more than `percent` worse than its baseline.

    A cell whose interval reaches across that line passes, so noise fails the gate in at most 5% of runs.
    """
    row = METRICS[metric]
    worse = "slower" if metric == "generation" else f"worse in {row.title}"
    problems = []
    compared = False
    for group in summary.groups:
        for cell in group.cells:
            if (measure := cell.metrics.get(metric)) and (found := measure.versus):
                compared = True
                if found.low is None:
                    problems.append(f"The gate cannot judge {cell.label} ({group.title}) from one round.")
                elif found.beyond(percent / 100, row.worse):
                    problems.append(
                        f"{cell.label} ({group.title}) is more than {percent:g}% {worse} than its baseline: "
                        f"{words.change(found.ratio)} ({words.interval(found)})."
                    )
    if not compared:
        return [f"The gate on `{metric}` had nothing to judge: no cell and its baseline both measured it."]
    return problems
