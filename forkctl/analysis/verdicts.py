"""The decisions taken on verdicts: when `rounds: auto` stops, and when `--fail-if-slower` fails."""

from forkctl.analysis import intervals, words
from forkctl.analysis.pairing import Pairs, by_cell, planned, rate_of
from forkctl.analysis.summary import Summary
from forkctl.runs.folder import Run


def unsettled_cells(run: Run) -> set[str]:
    """The cells still worth measuring, with the baselines that they need. Empty means stop.

    It may be called at any time: a cell settles only at the looks that its interval pays for. A cell that
    has failed twice is given up.
    """
    measurements = by_cell(run)
    failures = {cell: sum(rate_of(m) is None for m in found) for cell, found in measurements.items()}
    alive = {cell.id for cell in run.manifest.cells if not cell.skipped and failures[cell.id] < 2}
    pairs = Pairs(run)
    views = (pairs.compare(at_last_look=True), pairs.compare())
    # A cell with nothing to be compared with still gets a speed.
    wanted = {
        cell
        for cell in alive
        if len(measurements[cell]) - failures[cell] < min(intervals.FIRST_LOOK, run.manifest.rounds)
    }
    for cell, baseline in planned(run.manifest):
        settled = all(cell.id in view and view[cell.id].verdict != "undecided" for view in views)
        if not settled and {cell.id, baseline} <= alive:
            wanted |= {cell.id, baseline}
    return wanted


def gate(summary: Summary, percent: float) -> list[str]:
    """A sentence for each cell whose whole interval lies more than `percent` below its baseline's speed.

    A cell whose interval reaches above that line passes, and so does one with no interval. Noise therefore
    fails the gate in at most 5% of runs, but a run with too few rounds can miss a real slowdown.
    """
    return [
        f"{cell.label} ({group.title}) is more than {percent:g}% slower than its baseline: "
        f"{words.change(found.ratio)} ({words.interval(found)})."
        for group in summary.groups
        for cell in group.cells
        if (found := cell.speed.versus) and found.high is not None and found.high < 1 - percent / 100
    ]
