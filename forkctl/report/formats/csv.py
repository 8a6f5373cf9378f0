"""For a spreadsheet: one row a cell. An empty field is unknown, or does not apply."""

import shlex

from forkctl.report import quality
from forkctl.report.page import Page
from forkctl.report.writers.data import write_csv
from forkctl.runs.metrics import METRICS, SPEEDS
from forkctl.stats import labels
from forkctl.stats.summary import CellSummary, Measure, Speed, Summary

_LATENCY = ("p50_ms", "p99_ms", "p999_ms", "max_ms", "lost_share")
_PROFILE = (
    "recaptures",
    "captures",
    "instantiations",
    "launches",
    "kernels_per_token",
    "busy_ms_per_token",
    "waiting_ms_per_token",
    "bandwidth_share",
)


def render(page: Page) -> str:
    summary = page.summary
    variables = list(dict.fromkeys(name for cell in summary.cells for name in cell.cell.settings.env))
    return write_csv([_row(summary, cell, variables) for cell in summary.cells])


def _row(summary: Summary, cell: CellSummary, variables: list[str]) -> dict[str, object]:
    settings, latency = cell.cell.settings, cell.latency
    return {
        "id": cell.cell.id,
        "baseline": cell.cell.baseline,
        **{name: getattr(settings, name) for name in settings.workload._fields[:7]},
        "build": labels.build_label(summary.manifest, settings.build),
        **{f"env.{name}": settings.env.get(name) for name in variables},
        "args": shlex.join(settings.args),
        "status": cell.status,
        "reason": cell.reason,
        "samples": len(cell.speed.samples),
        "failures": len(cell.failures),
        "disturbed": len(cell.disturbed),
        **_speed(cell.speed, ""),
        **_speed(cell.prompt_speed, "prompt_"),
        **{name: getattr(latency, name, None) for name in _LATENCY},
        "stalls": latency.stalls.ms.size if latency else None,
        "stall_period": latency.period.tokens if latency and latency.period else None,
        "output": cell.output.status,
        **{name: getattr(cell.profile, name, None) for name in _PROFILE},
        "waiting_share": cell.waiting_share,
        # Scripts count on the places of the columns above.
        "prompts": settings.prompts,
        "rate": settings.rate,
        "request": " ".join(labels.request_fields(settings.request)),
        **quality.columns(cell.quality),
        "loops": cell.loops.measurements if cell.loops else 0,
        **{
            column: value
            for name in METRICS
            if name not in SPEEDS
            for column, value in _measure(name, cell.metrics.get(name)).items()
        },
    }


def _measure(name: str, measure: Measure | None) -> dict[str, object]:
    versus = {
        f"{name}_{key}": measure and getattr(measure.versus, key, None) for key in ("ratio", "low", "high")
    }
    return {name: measure and measure.value, **versus, f"{name}_verdict": measure and measure.verdict}


def _speed(speed: Speed, prefix: str) -> dict[str, object]:
    versus = {
        prefix + name: getattr(speed.versus, name, None) for name in ("ratio", "low", "high", "verdict")
    }
    return {f"{prefix}tokens_per_second": speed.mean, **versus}
