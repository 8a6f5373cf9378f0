"""Speed against memory, for each setting that a search tried."""

from forkctl.report.charts.canvas import BLUE, GREEN, GREY, RED, canvas, fit, svg_of
from forkctl.runs.metrics import METRICS
from forkctl.studies.tune.need import REQUEST
from forkctl.studies.tune.outcome import Outcome

_MEMORIES = ("peak_vram", "peak_ram")


def draw(outcome: Outcome) -> str | None:
    tuning, need = outcome.tuning, outcome.tuning.need
    tried = [means for point in {trial.point for trial in tuning.trials} if (means := tuning.means(point))]
    memory = next((name for name in _MEMORIES if tried and all(name in means for means in tried)), None)
    speed = METRICS[REQUEST.name if need.objective in _MEMORIES else need.objective]
    if memory is None:
        return None
    baselines = [each.values for each in outcome.finalists if each.cell.is_baseline]
    winners = [outcome.winner.values] if outcome.winner else []
    kinds = (
        ("meets the need", [m for m in tried if not need.excess(m)], {"color": BLUE, "s": 14, "alpha": 0.6}),
        ("misses a limit", [m for m in tried if need.excess(m)], {"color": GREY, "s": 14, "marker": "x"}),
        ("baseline, confirmed", baselines, {"color": "black", "s": 45, "marker": "s"}),
        ("winner, confirmed", winners, {"color": GREEN, "s": 150, "marker": "*"}),
    )
    with canvas(3.6, left=0.75, top=0.45) as figure:
        axes = figure.subplots()
        for label, found, style in kinds:
            if points := sorted((m[memory], m[speed.name]) for m in found if memory in m and speed.name in m):
                axes.scatter(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
        for limit in need.limits:
            if limit.metric == memory:
                axes.axvline(limit.bound, color=RED, linewidth=0.8, linestyle="--", label="limit")
        axes.set(xlabel=f"{METRICS[memory].title}, MiB", ylabel=fit(f"{speed.title}, {speed.unit}", 48))
        if speed.better == "lower":
            axes.invert_yaxis()
        figure.legend(loc="upper center", ncols=5, columnspacing=1, handletextpad=0.3)
        return svg_of(figure)
