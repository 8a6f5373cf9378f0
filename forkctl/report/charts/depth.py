"""Speed against the depth of the context."""

from collections import defaultdict
from collections.abc import Iterator

from forkctl.report.charts.canvas import MARKERS, SERIES, canvas, fit, svg_of
from forkctl.stats import labels
from forkctl.stats.summary import Speed, Summary

_MOST_PICTURES = 4


def draw(summary: Summary) -> Iterator[tuple[str, str]]:
    """A picture and its caption for each workload that was measured at several depths."""
    models = labels.model_names(summary.manifest)
    families: dict[str, dict[str, dict[int, Speed]]] = defaultdict(lambda: defaultdict(dict))
    for group in summary.groups:
        title = labels.workload_title(group.workload, models[group.workload.model], with_depth=False)
        for cell in group.cells:
            if cell.speed.samples:
                families[title][cell.label][group.workload.depth] = cell.speed
    swept = [(title, lines) for title, lines in families.items() if any(len(s) > 1 for s in lines.values())]
    for title, lines in swept[:_MOST_PICTURES]:
        shown = dict(list(lines.items())[: len(SERIES)])
        caption = f"Speed against depth: {title}. Bars span the measurements."
        if len(shown) < len(lines):
            caption += f" The first {len(shown)} of {len(lines)} settings."
        if len(swept) > _MOST_PICTURES:
            caption += f" One of the first {_MOST_PICTURES} of {len(swept)} workloads."
        yield _picture(shown), caption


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
