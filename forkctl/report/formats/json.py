"""For programs: everything but the token times."""

from dataclasses import asdict
from typing import Any

from forkctl.report import private
from forkctl.report.advice import Advice
from forkctl.report.page import Page
from forkctl.report.writers.data import write_json
from forkctl.stats import stalls
from forkctl.stats.rule import Standing
from forkctl.stats.stalls import Latency
from forkctl.stats.summary import CellSummary, Group, Measure, Speed

FORMAT = 1


def render(page: Page) -> str:
    summary = page.summary
    manifest = summary.manifest
    return write_json(
        {
            "format": FORMAT,
            **manifest.model_dump(mode="json", exclude={"format", "cells", "notes"}),
            "machine": manifest.machine.model_dump(mode="json") | {"host": None},
            "notes": page.notes(),
            "comparisons": summary.comparisons,
            "cells": [_cell(cell, page.standings[cell.cell.id]) for cell in summary.cells],
            "recommendations": list(map(_recommendation, summary.groups, page.advice)),
            **page.data(),
        },
        page.configuration(),
    )


def _cell(cell: CellSummary, standing: Standing) -> dict[str, Any]:
    return {
        "id": cell.cell.id,
        "label": cell.label,
        "baseline": cell.cell.baseline,
        "settings": cell.cell.settings.model_dump(mode="json"),
        "status": cell.status,
        **({"reason": cell.reason} if cell.reason else {}),
        **_speed(cell.speed),
        "prompt": _speed(cell.prompt_speed) if cell.prompt_speed.samples else None,
        "metrics": {name: _measure(measure) for name, measure in cell.metrics.items()},
        "loops": asdict(cell.loops) if cell.loops else None,
        "caveats": cell.caveats,
        "fast_paths": [path.model_dump() for path in cell.fast_paths],
        "latency": _latency(cell.latency) if cell.latency else None,
        "output": asdict(cell.output) | {"flagged": cell.output.flagged},
        "profile": cell.profile.model_dump(mode="json", exclude={"cell"}) if cell.profile else None,
        "quality": cell.quality.as_json() if cell.quality else None,
        "waiting_share": cell.waiting_share,
        "measurements": [
            m.model_dump(
                mode="json",
                exclude={"cell": True, "command": True, "sample": {"streams", "requests", "rows"}},
            )
            | {"device": m.device.partition(": ")[2]}  # without the host's name
            for m in cell.measurements
        ],
        "objections": [asdict(objection) for objection in standing.objections],
    }


def _speed(speed: Speed) -> dict[str, Any]:
    return {
        "samples": speed.samples,
        "tokens_per_second": speed.mean,
        "versus_baseline": asdict(speed.versus) if speed.versus else None,
    }


def _measure(measure: Measure) -> dict[str, Any]:
    return {
        "value": measure.value,
        "unit": measure.metric.unit,
        "better": measure.metric.better,
        "samples": measure.samples,
        "versus_baseline": asdict(measure.versus) | {"verdict": measure.verdict} if measure.versus else None,
    }


def _latency(latency: Latency) -> dict[str, Any]:
    names = [
        "speculative",
        "pad",
        "streams",
        "p50_ms",
        "p99_ms",
        "p999_ms",
        "max_ms",
        "lost_ms",
        "lost_share",
    ]
    return {name: getattr(latency, name) for name in names} | {
        "stalls": latency.stalls.ms.size,
        "period": asdict(latency.period) if latency.period else None,
        "description": stalls.describe(latency),
    }


def _recommendation(group: Group, advice: Advice) -> dict[str, Any]:
    return {
        "workload": group.workload._asdict(),
        "text": advice.text,
        "cell": advice.cell.cell.id if advice.cell else None,
        "usage": advice.usage and private.in_command(advice.usage),
    }
