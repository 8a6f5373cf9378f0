"""Speed against the depth of the context."""

from collections import defaultdict
from collections.abc import Iterator

from forkctl.report.charts.canvas import MARKERS, SERIES, canvas, fit, svg_of, sweeps
from forkctl.report.document import Picture
from forkctl.stats import labels
from forkctl.stats.summary import Speed, Summary


def draw(summary: Summary) -> Iterator[Picture]:
    """For each workload that was measured at several depths."""
    models = labels.model_names(summary.manifest)
    families: dict[str, dict[str, dict[int, Speed]]] = defaultdict(lambda: defaultdict(dict))
    for group in summary.groups:
        title = labels.workload_title(group.workload, models[group.workload.model], with_depth=False)
        caption = f"Speed against depth: {title}. Bars span the measurements."
        for cell in group.cells:
            if cell.main_speed.samples:
                families[caption][cell.label][group.workload.depth] = cell.main_speed
    return sweeps(families, _picture)


def _picture(lines: dict[str, dict[int, Speed]]) -> str:
    legend_inches = 0.19 * len(lines) + 0.15
    with canvas(2.9 + legend_inches, left=0.75, top=legend_inches) as figure:
        axes = figure.subplots()
        handles = []
        for by_depth, colour, marker in zip(lines.values(), SERIES, MARKERS, strict=False):
            depths = sorted(by_depth)
            speeds = [by_depth[depth] for depth in depths]
            axes.vlines(depths, [min(s.samples) for s in speeds], [max(s.samples) for s in speeds], colour)
            means = [speed.mean or 0 for speed in speeds]
            handles += axes.plot(depths, means, color=colour, marker=marker, markersize=4, linewidth=1)
        axes.set(xlabel="depth, tokens", ylabel="tokens a second", ylim=(0, None))
        figure.legend(handles, [fit(label) for label in lines], loc="upper left", labelspacing=0.3)
        return svg_of(figure)
