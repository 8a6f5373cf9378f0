"""Latency against context position, with the padding boundaries and every stall."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, MultipleLocator, NullLocator

from forkctl.measure.variables import UPSTREAM_PAD
from forkctl.report.charts.canvas import BLUE, GREY, RED, canvas, fit, svg_of
from forkctl.stats import stalls, words
from forkctl.stats.stalls import Latency, Points
from forkctl.stats.steps import Steps, steps_of
from forkctl.stats.summary import Group

MOST_PANELS = 16
_PANEL_INCHES, _GAP_INCHES = 1.05, 0.7
_COLUMNS, _ROWS = 600, 100
"""Stalls closer together than this grid are one dot."""
_TRACE_COLUMNS = 200
_MOST_VECTOR_DOTS = 200
_MOST_BOUNDARIES = 150


class _Cell(NamedTuple):
    group: Group
    label: str
    latency: Latency


def draw(groups: Sequence[Group]) -> str | None:
    """A panel for each cell. Where they are too many, cells share panels, so that no stall is left out."""
    by_group = [[_Cell(group, c.label, c.latency) for c in group.cells if c.latency] for group in groups]
    panels = _panels([cells for cells in by_group if cells])
    if not panels:
        return None
    workloads = {cell.group.title for cells in panels for cell in cells}
    height = len(panels) * (_PANEL_INCHES + _GAP_INCHES) + 0.6
    with canvas(height, top=0.8) as figure:
        column = figure.subplots(
            len(panels), squeeze=False, gridspec_kw={"hspace": _GAP_INCHES / _PANEL_INCHES}
        )
        for axes, cells in zip(column[:, 0], panels, strict=True):
            titles = {cell.group.title for cell in cells}
            peers = [cell.latency for group in by_group for cell in group if cell.group.title in titles]
            _panel(axes, cells, peers, name_workload=len(workloads) > 1)
        only = f" ({min(workloads)})" if len(workloads) == 1 else ""
        column[-1, 0].set_xlabel(fit(f"position in the context, tokens{only}", 90))
        keys = {
            "one measurement": Line2D([], [], color=BLUE, linewidth=1),
            "stalls of all measurements": Line2D([], [], color=RED, marker="o", markersize=3, linestyle=""),
            "padding boundary": Line2D([], [], color=GREY, linewidth=0.8, linestyle=":"),
        }
        figure.legend(list(keys.values()), list(keys), loc="upper center", ncols=3)
        return svg_of(figure)


def _panels(by_group: list[list[_Cell]]) -> list[list[_Cell]]:
    cells = [cell for group in by_group for cell in group]
    if len(cells) <= MOST_PANELS:
        return [[cell] for cell in cells]
    for size in range(2, len(cells)) if len(by_group) <= MOST_PANELS else ():
        panels = [group[i : i + size] for group in by_group for i in range(0, len(group), size)]
        if len(panels) <= MOST_PANELS:
            return panels
    size = math.ceil(len(by_group) / MOST_PANELS) if len(by_group) > 1 else 1
    return [
        [cell for group in by_group[i : i + size] for cell in group] for i in range(0, len(by_group), size)
    ]


def _panel(axes: Axes, cells: list[_Cell], peers: list[Latency], name_workload: bool) -> None:
    """The cells of a workload get the same scale, so that they can be compared by eye."""
    traces = [trace for cell in (cells[0], *cells[1:][-1:]) for trace in _traces(cell.latency)]
    left = min(cell.latency.span[0] for cell in cells) - 1
    right = max(cell.latency.span[1] for cell in cells) + 1
    usual, longest = min(peer.p50_ms for peer in peers), max(peer.max_ms for peer in peers)
    # A few very long stalls would flatten the rest.
    logarithmic = usual > 0 and longest > 12 * usual
    bottom, top = (usual * 0.6, longest * 1.3) if logarithmic else (0, longest * 1.08 or 1)
    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if top < 300 * bottom else (1,), numticks=20))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.set(xlim=(left, right), ylim=(bottom, top), ylabel="ms")
    axes.xaxis.set_major_locator(MultipleLocator(2 ** math.ceil(math.log2(max((right - left) / 9, 1)))))

    _mark_boundaries(axes, [cell.latency for cell in cells], left, right)
    for trace in traces:
        axes.plot(trace.positions, trace.ms, color=BLUE, linewidth=0.7)
    dots = _distinct_dots(axes, [cell.latency.stalls for cell in cells])
    many = dots.ms.size > _MOST_VECTOR_DOTS
    axes.plot(dots.positions, dots.ms, "o", color=RED, markersize=2.5, markeredgewidth=0, rasterized=many)

    first, last = cells[0], cells[-1]
    if len(cells) == 1:
        name = f"{first.label} ({first.group.title})" if name_workload else first.label
        remark = stalls.describe(first.latency)
    else:
        name = f"{len(cells)} cells, from {first.label} to {last.label}"
        remark = words.some(list(dict.fromkeys(f"({cell.group.title})" for cell in cells)), 1)
    axes.set_title(fit(name, 84), pad=16)
    axes.annotate(
        fit(remark, 112), (0, 1), (0, 5), "axes fraction", "offset points", fontsize=8, color="#555"
    )


def _mark_boundaries(axes: Axes, latencies: list[Latency], left: int, right: int) -> None:
    """Where stalls show the boundaries, those count; else the pad that the cell was given."""
    steps = {
        latency.period.tokens if latency.period and latency.period.boundary else latency.pad or UPSTREAM_PAD
        for latency in latencies
    }
    marks = sorted({mark for step in steps for mark in range((left // step + 1) * step, right, step)})
    if 0 < len(marks) <= _MOST_BOUNDARIES:
        x, y = np.repeat(marks, 3), np.tile([0, 1, np.nan], len(marks))
        axes.plot(x, y, ":", transform=axes.get_xaxis_transform(), color=GREY, linewidth=0.8)


def _traces(latency: Latency) -> list[Points]:
    """A line for each turn, since nothing was timed in the prompts between them.

    Of streams that cover the same positions, the longest is drawn.
    """
    sample = latency.example
    found = [steps for stream in sample.streams if (steps := steps_of(stream, sample.speculative))]
    apart: list[Steps] = []
    for steps in sorted(found, key=lambda steps: -steps.ms.size):
        if all(steps.last[-1] < other.last[0] or steps.last[0] > other.last[-1] for other in apart):
            apart.append(steps)
    total = sum(steps.ms.size for steps in apart)
    return [_thinned(steps, math.ceil(_TRACE_COLUMNS * steps.ms.size / total)) for steps in apart]


def _thinned(steps: Steps, columns: int) -> Points:
    """Keeps the lowest and the highest step of each column, so that no peak is averaged away."""
    ms = steps.ms
    parts = np.array_split(np.arange(ms.size), min(columns, ms.size))
    kept = [i for part in parts for i in sorted({part[ms[part].argmin()], part[ms[part].argmax()]})]
    return Points(steps.last[kept], ms[kept])


def _distinct_dots(axes: Axes, stalled: list[Points]) -> Points:
    positions, ms = np.concatenate([p.positions for p in stalled]), np.concatenate([p.ms for p in stalled])
    within = (axes.transScale + axes.transLimits).transform(np.column_stack([positions, ms]))
    column, row = (within * (_COLUMNS, _ROWS)).astype(np.int64).T
    _, kept = np.unique(column * (_ROWS + 1) + row, return_index=True)
    return Points(positions[kept], ms[kept])
