"""The fork's ratio to stock over time, on one machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from matplotlib import dates

from forkctl.report.charts.canvas import GREY, MARKERS, SERIES, as_change, canvas, fit, svg_of
from forkctl.stats.pairing import Comparison
from forkctl.studies.history.entries import Entry

_LINES = 4
_MOST_NAMED_PINS = 12

Line = list[tuple[float, Comparison]]


def draw(entries: Sequence[Entry]) -> Iterator[str]:
    """A line for each workload, a few to a picture."""
    lines: dict[str, Line] = defaultdict(list)
    for entry in entries:
        for ratio in entry.ratios:
            lines[ratio.workload].append((_day(entry), ratio.found))
    shown = [entry for entry in entries if entry.ratios]
    for start in range(0, len(lines), _LINES):
        yield _picture(dict(list(lines.items())[start : start + _LINES]), shown)


def _day(entry: Entry) -> float:
    return float(dates.date2num(entry.created))  # type: ignore[no-untyped-call]


def _picture(lines: dict[str, Line], entries: Sequence[Entry]) -> str:
    everything = [found for line in lines.values() for _, found in line]
    bottom = min(1, *(max(found.low or found.ratio, found.ratio / 1.15) for found in everything)) - 0.02
    top = max(1, *(min(found.high or found.ratio, found.ratio * 1.15) for found in everything)) + 0.02
    first, last = _day(entries[0]), _day(entries[-1])
    room = (last - first) * 0.04 or 1
    legend_inches = 0.19 * len(lines) + 0.2
    with canvas(2.9 + legend_inches, left=0.75, top=legend_inches) as figure:
        axes = figure.subplots()
        axes.axhline(1, color="black", linewidth=0.6)
        handles = []
        for line, colour, marker in zip(lines.values(), SERIES, MARKERS, strict=False):
            days, found = zip(*line, strict=True)
            axes.vlines(days, [c.low or c.ratio for c in found], [c.high or c.ratio for c in found], colour)
            ratios = [c.ratio for c in found]
            handles += axes.plot(days, ratios, color=colour, marker=marker, markersize=4, linewidth=1)
        moves = [after for before, after in itertools.pairwise(entries) if after.pins != before.pins]
        for entry in moves:
            axes.axvline(_day(entry), color=GREY, linewidth=0.8, linestyle=":")
            if len(moves) <= _MOST_NAMED_PINS:
                place = axes.get_xaxis_transform()
                name = fit(entry.pins[0][:9])
                axes.text(
                    _day(entry), 0.02, name, transform=place, rotation=90, ha="right", size=7, color=GREY
                )
        ticks = dates.AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(ticks)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks))  # type: ignore[no-untyped-call]
        axes.yaxis.set_major_formatter(as_change)
        axes.set(xlim=(first - room, last + room), ylim=(bottom, top), ylabel="against stock")
        figure.legend(handles, [fit(name, 100) for name in lines], loc="upper left", labelspacing=0.3)
        return svg_of(figure)
