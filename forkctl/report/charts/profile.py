"""How a decode step's time divides between GPU work and waiting."""

from forkctl.report.charts.canvas import BLUE, ORANGE, canvas, fit, svg_of
from forkctl.stats import words
from forkctl.stats.summary import Summary

MOST_ROWS = 24


def draw(summary: Summary) -> str | None:
    rows = [
        (f"{cell.label} ({group.title})", profile.busy_ms_per_token, profile.waiting_ms_per_token)
        for group in summary.groups
        for cell in group.cells
        if (profile := cell.profile)
        and profile.busy_ms_per_token is not None
        and profile.waiting_ms_per_token is not None
    ][:MOST_ROWS]
    if not rows:
        return None
    names, busy, waiting = zip(*rows, strict=True)
    with canvas(0.45 * len(rows) + 0.9, left=0.25, top=0.35) as figure:
        axes = figure.subplots()
        places = range(len(rows))
        axes.barh(places, busy, 0.42, color=BLUE, label="GPU busy")
        bars = axes.barh(places, waiting, 0.42, left=busy, color=ORANGE, label="GPU waiting for the host")
        shares = [f"{words.share(w / (b + w))} waiting" if b + w else "" for _, b, w in rows]
        axes.bar_label(bars, shares, padding=4, size=8)
        for place, name in zip(places, names, strict=True):
            axes.text(0, place - 0.28, fit(name, 105), size=8)
        longest = max(b + w for _, b, w in rows) or 1
        axes.set(xlabel="ms a token", yticks=[], xlim=(0, longest * 1.18), ylim=(len(rows) - 0.6, -0.6))
        axes.spines["left"].set_visible(False)
        figure.legend(loc="upper center", ncols=2)
        return svg_of(figure)
