"""Each user's speed and wait against the total throughput, as the load on a server grows."""

import math
from collections import defaultdict
from collections.abc import Iterator

from forkctl.report.charts.canvas import MARKERS, SERIES, canvas, fit, svg_of, sweeps
from forkctl.report.document import Picture
from forkctl.runs.metrics import METRICS
from forkctl.runs.record import RECORDED
from forkctl.stats import labels
from forkctl.stats.summary import CellSummary, Summary

_LATENCIES = ("stream_speed", "ttft", "token_p99")
_AXES = {"rate": (None, "requests a second"), "concurrency": (1, "streams at once")}
"""The value that a workload's title leaves out, and what the figures count."""

Lines = dict[str, dict[float, CellSummary]]
"""By label, then by load."""


def draw(summary: Summary) -> Iterator[Picture]:
    """For each workload that was measured under several loads."""
    return sweeps(_families(summary, "rate") | _families(summary, "concurrency"), _picture)


def _families(summary: Summary, axis: str) -> dict[str, Lines]:
    models = labels.model_names(summary.manifest)
    families: dict[str, Lines] = defaultdict(lambda: defaultdict(dict))
    for group in summary.groups:
        rest = group.workload._replace(**{axis: _AXES[axis][0]})  # type: ignore[arg-type]
        title = labels.workload_title(rest, models[rest.model])
        caption = f"{title}. The figures at the dots are {_AXES[axis][1]}. Further right is more in total."
        for cell in group.cells if group.workload.rate != RECORDED else ():
            if cell.speed.samples and not cell.metrics.keys().isdisjoint(_LATENCIES):
                families[caption][cell.marked_label][getattr(group.workload, axis) or math.inf] = cell
    return families


def _picture(lines: Lines) -> str:
    cells = [cell for line in lines.values() for cell in line.values()]
    names = [name for name in _LATENCIES if any(name in cell.metrics for cell in cells)][:2]
    legend_inches = 0.19 * len(lines) + 0.45
    with canvas(2.9 + legend_inches, top=legend_inches) as figure:
        row = figure.subplots(1, len(names), squeeze=False, gridspec_kw={"wspace": 0.22})[0]
        handles = {}
        for axes, name in zip(row, names, strict=True):
            for (label, line), colour, marker in zip(lines.items(), SERIES, MARKERS, strict=False):
                loads = sorted(load for load, cell in line.items() if name in cell.metrics)
                x = [line[load].metrics["generation"].value for load in loads]
                y = [line[load].metrics[name].value for load in loads]
                (handles[label],) = axes.plot(x, y, color=colour, marker=marker, markersize=4, linewidth=1)
                for load, point in zip(loads, zip(x, y, strict=True), strict=True):
                    text = f"{load:g}" if load < math.inf else "back to back"
                    axes.annotate(
                        text, point, (-3, 4), "data", "offset points", ha="right", color=colour, size=7
                    )
            title = f"{METRICS[name].title}, {METRICS[name].unit}"
            axes.margins(0.1)
            axes.set(title=title, xlabel="throughput, tokens a second", xlim=(0, None), ylim=(0, None))
        figure.legend(handles.values(), map(fit, handles), loc="upper left", labelspacing=0.3)
        return svg_of(figure)
