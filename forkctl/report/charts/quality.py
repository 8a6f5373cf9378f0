"""Speed against quality, where models or cache types are compared."""

from collections.abc import Iterator

from matplotlib.ticker import FuncFormatter, NullFormatter

from forkctl.report.charts.canvas import MARKERS, MOST_PICTURES, SERIES, canvas, fit, svg_of
from forkctl.report.document import Picture
from forkctl.stats import risks, words
from forkctl.stats.summary import CellSummary, Group, Summary

_MOST_CELLS = 16


def draw(summary: Summary) -> Iterator[Picture]:
    """For each workload in which `quality` has scored such a cell."""
    scored = [(group, cells) for group in summary.groups if (cells := _scored(summary, group))]
    for group, cells in scored[:MOST_PICTURES]:
        caption = (
            f"{group.title}. Higher and further left is better. Bars span the measurements. "
            "Within the grey band, a cell is as close to the baseline as rounding explains."
        )
        if cells[_MOST_CELLS:]:
            caption += f" The first {_MOST_CELLS} of {len(cells)} cells."
        yield Picture(_picture(cells[:_MOST_CELLS]), caption)


def _scored(summary: Summary, group: Group) -> list[tuple[CellSummary, float]]:
    base = group.baseline.cell
    cells = [
        (cell, quality.worst.kl)
        for cell in group.cells
        if (quality := cell.quality) and quality.verdict and quality.found.baseline == base.id
        if quality.worst.kl is not None and cell.main_speed.samples
    ]
    traded = any(risks.between(c.cell.settings, base.settings, summary.manifest.variables) for c, _ in cells)
    return cells if traded else []


def _picture(cells: list[tuple[CellSummary, float]]) -> str:
    limit = max(cell.quality.limit for cell, _ in cells if cell.quality)
    least = min([limit, *(kl for _, kl in cells if kl)]) / 2
    legend_inches = 0.19 * len(cells) + 0.15
    with canvas(2.9 + legend_inches, left=0.75, top=legend_inches) as figure:
        axes = figure.subplots()
        axes.set_xscale("symlog", linthresh=least, linscale=0.4)  # the baseline is at 0
        axes.axvspan(-least, limit, color="#e8e8e8", linewidth=0)
        handles, labels = [], []
        for index, (cell, kl) in enumerate(cells):
            colour = SERIES[index % len(SERIES)]
            marker = MARKERS[(index + index // len(SERIES)) % len(MARKERS)]
            axes.vlines(kl, min(cell.main_speed.samples), max(cell.main_speed.samples), colour)
            handles += axes.plot(kl, cell.main_speed.mean or 0, color=colour, marker=marker, linestyle="")
            figures = f"{words.figure(cell.main_speed.mean)} tokens/s, KL {words.figure(kl, 2)}"
            labels.append(f"{fit(cell.marked_label, 64)}: {figures}")
        right = 2 * max(limit, *(kl for _, kl in cells))
        top = 1.1 * max(speed for cell, _ in cells for speed in cell.main_speed.samples)
        axes.set(xlim=(-least / 2, right), ylim=(0, top))
        axes.set(xlabel="KL divergence from the baseline", ylabel="tokens a second")
        axes.set_xticks([0, *(10.0**power for power in range(-9, 3) if least <= 10.0**power <= right)])
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        figure.legend(handles, labels, loc="upper left", labelspacing=0.3)
        return svg_of(figure)
