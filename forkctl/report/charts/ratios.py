"""Changes with their intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from forkctl.report.charts.canvas import BY_VERDICT, as_change, canvas, fit, svg_of
from forkctl.stats import words
from forkctl.stats.pairing import Comparison

MOST_ROWS = 30


class Row(NamedTuple):
    section: str
    label: str
    found: Comparison
    verdict: str | None = None
    """For a metric that is no speed."""


def draw(rows: Sequence[Row], margin: float, of: str = "tokens a second") -> str | None:
    """Of more than `MOST_ROWS`, the largest changes."""
    largest = sorted(range(len(rows)), key=lambda i: -abs(math.log(rows[i].found.ratio)))[:MOST_ROWS]
    lines: list[Row | str] = []
    section = None
    for row in (rows[i] for i in sorted(largest)):
        lines += [row] if row.section == section else [row.section, row]
        section = row.section
    if not lines:
        return None
    left, right = _limits([line.found for line in lines if isinstance(line, Row)], margin)
    with canvas(0.34 * len(lines) + 0.65, left=2.75, top=0.1) as figure:
        axes = figure.subplots(gridspec_kw={"right": 0.8})
        beside = axes.get_yaxis_transform()
        axes.axvspan(1 - margin, 1 + margin, color="#e8e8e8", linewidth=0)
        axes.axvline(1, color="black", linewidth=0.6)
        for y, line in enumerate(lines):
            if isinstance(line, str):
                box = {"facecolor": "white", "linewidth": 0, "pad": 2}
                axes.text(-0.92, y, fit(line, 80), transform=beside, va="center", weight="bold", bbox=box)
                continue
            found, verdict = line.found, line.verdict or line.found.verdict
            colour = BY_VERDICT[verdict]
            axes.plot(found.pairs, [y] * len(found.pairs), "|", color=colour, alpha=0.5, markersize=8)
            if found.low is not None and found.high is not None:
                axes.plot([max(found.low, left), min(found.high, right)], [y, y], color=colour, linewidth=2)
            axes.plot(found.ratio, y, "o", color=colour, markersize=5)
            axes.text(-0.03, y, fit(line.label, 34, 2), transform=beside, va="center", ha="right", size=8)
            remark = f"{words.change(found.ratio)} {verdict}"
            axes.text(1.03, y, remark, transform=beside, va="center", color=colour)
        axes.set(xlim=(left, right), ylim=(len(lines) - 0.5, -0.5), yticks=[], xlabel=f"change in {of}")
        axes.spines["left"].set_visible(False)
        changes = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(left - 1, right - 1)
        axes.set_xticks([1 + change for change in changes if left <= 1 + change <= right])
        axes.xaxis.set_major_formatter(as_change)
        return svg_of(figure)


def _limits(found: list[Comparison], margin: float) -> tuple[float, float]:
    """An interval from two or three rounds can be vast; it then runs off the edge."""
    values = [1 - margin, 1 + margin, *(ratio for c in found for ratio in (c.ratio, *c.pairs))]
    values += [max(c.low, c.ratio / 1.3) for c in found if c.low is not None]
    values += [min(c.high, c.ratio * 1.3) for c in found if c.high is not None]
    room = (max(values) - min(values)) * 0.05 + 0.001
    return min(values) - room, max(values) + room
