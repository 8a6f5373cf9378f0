"""llama-bench's JSON, one row for each process, for upstream's scripts/compare-llama-bench.py."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from forkctl.errors import InputError
from forkctl.report import private
from forkctl.report.page import Page
from forkctl.runs.record import Manifest, Measurement, Sample
from forkctl.stats import labels
from forkctl.stats.pairing import rate_of
from forkctl.stats.summary import CellSummary

log = logging.getLogger(__name__)

Row = dict[str, Any]

# The script joins rows on these, and SQL joins nothing on a null. So -1 and "" stand for unknown.
_NUMBERS = """n_gpu_layers n_cpu_moe n_batch n_ubatch embeddings cpu_strict poll n_threads no_kv_offload
    main_gpu flash_attn n_prompt n_gen n_depth fit_target fit_min_ctx"""
_TEXTS = """cpu_info gpu_info backends tensor_buft_overrides model_filename model_type cpu_mask type_k type_v
    load_mode split_mode tensor_split"""
_JOINED_ON: Row = dict.fromkeys(_NUMBERS.split(), -1) | dict.fromkeys(_TEXTS.split(), "")


def render(page: Page) -> str:
    summary = page.summary
    rows = [
        (cell, _JOINED_ON | row | {"forkctl_cell": cell.label})
        for cell in summary.cells
        for m in cell.measurements
        if m.sample and rate_of(m)
        for row in map(_with_true_rate, m.sample.rows or _rows(summary.manifest, cell, m, m.sample))
    ]
    if not rows:
        raise InputError(f"{summary.run.path} has no finished measurement.", "`forkctl report` shows why.")
    _tell_cells_apart(rows)
    return "[\n" + ",\n".join(json.dumps(private.in_text(row)) for _, row in rows) + "\n]\n"


def _with_true_rate(row: Row) -> Row:
    """llama-bench's `avg_ts` is a mean of rates, which hides a slow repetition."""
    times, tokens = row.get("samples_ns"), row.get("n_gen", 0)
    if "@pp" not in row.get("test", ""):  # there ik_llama.cpp does not time the prompt
        tokens += row.get("n_prompt", 0)
    return row | {"avg_ts": tokens * len(times) * 1e9 / sum(times)} if times and sum(times) else row


def _rows(manifest: Manifest, cell: CellSummary, measurement: Measurement, sample: Sample) -> list[Row]:
    """For a driver that writes none. Its name goes into the model's, so that drivers are never compared."""
    settings, machine = cell.cell.settings, manifest.machine
    build, model = manifest.builds.get(settings.build), manifest.models.get(settings.model)
    kind = [settings.driver]
    kind += [f"{PurePath(settings.prompts).name} prompts"] if settings.prompts else []
    kind += [labels.arrivals(settings.rate)] if settings.rate else []
    kind += [f"{settings.concurrency} streams"] if settings.concurrency > 1 else []
    kind += [f"{settings.turns} turns"] if settings.turns > 1 else []
    kind += [f"prompt {settings.prompt}"] if settings.prompt else []
    common = {
        "build_commit": (build.upstream_commit or "unknown")[:9] if build else "unknown",
        "build_number": 0,
        "cpu_info": machine.cpu,
        "gpu_info": ", ".join(gpu.name for gpu in machine.gpus),
        "backends": build.backend.upper() if build else "",
        "model_filename": model.path if model else settings.model,
        "model_type": f"{labels.model_names(manifest)[settings.model]} ({', '.join(kind)})",
        "model_size": model.size_bytes if model else 0,
        "model_n_params": model.parameters if model else 0,
        "n_depth": settings.depth,
        "test_time": datetime.fromtimestamp(measurement.started, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    rows = (
        [common | _timing(0, settings.generate, sample.tokens_per_second)] if sample.tokens_per_second else []
    )
    if settings.prompt and sample.prompt_tokens_per_second:
        rows.append(common | _timing(settings.prompt, 0, sample.prompt_tokens_per_second))
    return rows


def _timing(prompt: int, generate: int, rate: float) -> Row:
    ns = round((prompt + generate) * 1e9 / rate)
    row = {
        "n_prompt": prompt,
        "n_gen": generate,
        "avg_ns": ns,
        "stddev_ns": 0,
        "avg_ts": rate,
        "stddev_ts": 0,
    }
    return row | {"samples_ns": [ns], "samples_ts": [rate]}


def _tell_cells_apart(rows: list[tuple[CellSummary, Row]]) -> None:
    """The script compares commits, and would average cells that differ only in a variable or a patch."""

    def merges_cells(variant: Callable[[CellSummary], Hashable]) -> bool:
        cells = defaultdict(set)
        for cell, row in rows:
            cells[variant(cell), row.get("build_commit"), *(row[key] for key in _JOINED_ON)].add(cell.label)
        return any(len(found) > 1 for found in cells.values())

    def without_args(cell: CellSummary) -> str:
        return " ".join([cell.cell.settings.build, *labels.assignments(cell.cell.settings.env)])

    if not merges_cells(lambda cell: None):
        return
    variant = (lambda cell: cell.label) if merges_cells(without_args) else without_args
    variants = dict.fromkeys(variant(cell) for cell, _ in rows)
    # All of one length, as the script cuts them to the shortest.
    names = {text: f"cell-{number:0{len(str(len(variants)))}}" for number, text in enumerate(variants, 1)}
    for cell, row in rows:
        row["build_commit"] = names[variant(cell)]
    for text, name in names.items():
        log.info("build_commit %s is %s", name, text)
