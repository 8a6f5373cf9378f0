"""Gains that build on one another."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from forkctl.report.charts.canvas import BY_VERDICT, GREY, as_change, canvas, fit, svg_of
from forkctl.stats import words
from forkctl.stats.pairing import Comparison

Steps = Sequence[tuple[str, Comparison | None]]


def draw(workloads: Mapping[str, Steps]) -> str:
    height = sum(0.3 * len(steps) + 0.9 for steps in workloads.values())
    with canvas(height, left=2.0) as figure:
        spacing = {"right": 0.78, "hspace": 3 / len(next(iter(workloads.values())))}
        grid = figure.subplots(len(workloads), squeeze=False, gridspec_kw=spacing)
        for (axes,), (title, steps) in zip(grid, workloads.items(), strict=True):
            axes.set_title(fit(title, 75))
            _draw_steps(axes, steps)
        grid[-1][0].set_xlabel("change in tokens a second so far")
        return svg_of(figure)


def _draw_steps(axes: Axes, steps: Steps) -> None:
    levels, beside = [1.0], axes.get_yaxis_transform()
    for y, (_, own) in enumerate(steps):
        if own is None:
            axes.text(1.03, y, "not measured", transform=beside, va="center", color=GREY)
            continue
        start, colour = levels[-1], BY_VERDICT[own.verdict]
        levels.append(start * own.ratio)
        axes.barh(y, levels[-1] - start, 0.6, start, color=colour)
        axes.plot([levels[-1]] * 2, [y - 0.3, y + 0.7], color=GREY, linewidth=0.6)
        if own.low is not None and own.high is not None:
            axes.plot([start * own.low, start * own.high], [y, y], color="black", linewidth=0.8)
        remark = f"{words.change(own.ratio)} {own.verdict}"
        axes.text(1.03, y, remark, transform=beside, va="center", color=colour)
    # An interval from few rounds can be vast; it then runs off the edge.
    room = 0.1 * (max(levels) - min(levels)) + 0.02
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xlim=(min(levels) - room, max(levels) + room), ylim=(len(steps) - 0.5, -0.5))
    axes.set_yticks(range(len(steps)), [fit(name, 30) for name, _ in steps])
    axes.xaxis.set_major_formatter(as_change)
