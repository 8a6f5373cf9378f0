"""One table of a workload under each of its loads, with its service levels."""

import math
from collections import defaultdict

from forkctl.report.document import Block, Heading, Table
from forkctl.runs.metrics import METRICS
from forkctl.runs.record import Workload
from forkctl.stats import labels, levels, words
from forkctl.stats.summary import CellSummary, Group, Summary

_COLUMNS = {"generation": "total", "stream_speed": "a user", "ttft": "ttft", "request": "request"}


def tables(summary: Summary) -> list[Block]:
    """For each workload that has several loads, or limits."""
    families: dict[Workload, list[Group]] = defaultdict(list)
    for group in summary.groups:
        if any(cell.measurements for cell in group.cells):
            families[group.workload._replace(concurrency=1, rate=None)].append(group)
    models, blocks = labels.model_names(summary.manifest), list[Block]()
    for workload, groups in families.items():
        if groups[1:] or groups[0].baseline.cell.settings.limits:
            title = labels.workload_title(workload, models[workload.model])
            blocks += [Heading(f"By load: {title}"), _table(sorted(groups, key=_weight))]
    return blocks


def name(workload: Workload) -> str:
    parts = (
        [words.count(workload.concurrency, "user")] if workload.concurrency > 1 or not workload.rate else []
    )
    return ", ".join(parts + ([labels.arrivals(workload.rate)] if workload.rate else []))


def _weight(group: Group) -> tuple[int, float]:
    rate = group.workload.rate
    return group.workload.concurrency, math.inf if isinstance(rate, str) else rate or 0


def _table(groups: list[Group]) -> Table:
    cells = [cell for group in groups for cell in group.cells]
    measured = {metric for cell in cells for metric in cell.metrics}
    limited = [limit.metric for limit in cells[0].cell.settings.limits]
    everywhere = {name for name in measured if all(name in cell.metrics for cell in cells if cell.metrics)}
    tails = {m.tail_of: m.name for m in METRICS.values() if m.name in everywhere or m.name in limited}
    # A tail says more than its middle, and a terminal has no room for both.
    usual = [metric if metric in limited else tails.get(metric, metric) for metric in _COLUMNS]
    names = [metric for metric in dict.fromkeys([*usual, *limited, "goodput"]) if metric in measured]
    rows: list[list[str]] = []
    sections = {}
    for group in groups:
        sections[len(rows)] = name(group.workload)
        for cell in sorted(group.cells, key=lambda each: each.cell.id):
            figures = [words.figure(cell.metrics[m].value) if m in cell.metrics else "" for m in names]
            rows.append([cell.label, *figures, *([_standing(cell)] if limited else [])])
    last = ["limits"] if limited else []
    return Table(
        ["Cell", *(_COLUMNS.get(metric, metric) for metric in names), *last],
        rows,
        units=["", *(METRICS[metric].unit for metric in names), *("" for _ in last)],
        sections=sections,
    )


def _standing(cell: CellSummary) -> str:
    if cell.failures or cell.status != "ok":
        return "failed" if cell.failures else cell.status
    return "broken" if levels.breach(cell) else "kept"
