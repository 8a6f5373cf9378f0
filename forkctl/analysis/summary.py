"""Everything that the reports say about a run, computed once."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from forkctl.analysis import labels, outputs, stalls
from forkctl.analysis.outputs import OutputCheck
from forkctl.analysis.pairing import Comparison, Metric, Pairs, by_cell, rate_of
from forkctl.analysis.quality import Quality
from forkctl.analysis.stalls import Latency
from forkctl.errors import InputError
from forkctl.runs.folder import Run
from forkctl.runs.record import Cell, Manifest, Measurement, Profile, Workload

Status = Literal["ok", "failed", "skipped"]
NO_SPEED = "it measured no speed"


@dataclass(frozen=True)
class Speed:
    samples: tuple[float, ...]
    """Tokens a second, one value for each process."""
    versus: Comparison | None
    """None for a baseline, and for a cell that shares no round with its baseline."""

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.samples) if self.samples else None


@dataclass(frozen=True)
class CellSummary:
    cell: Cell
    label: str
    status: Status
    """A cell whose last two measurements failed is `failed`. One that a partial run has not reached is `skipped`."""
    reason: str | None
    measurements: tuple[Measurement, ...]
    speed: Speed
    prompt_speed: Speed
    latency: Latency | None
    output: OutputCheck
    profile: Profile | None
    quality: Quality | None = None

    @property
    def is_baseline(self) -> bool:
        return self.cell.baseline is None

    @property
    def waiting_share(self) -> float | None:
        """Of a step in the timed processes, whose host no tracer slows. Only one plain stream has such a step."""
        settings, busy = self.cell.settings, self.profile and self.profile.busy_ms_per_token
        if not busy or not self.speed.mean or settings.concurrency > 1 or settings.turns > 1:
            return None
        return max(0.0, 1 - busy * self.speed.mean / 1000)

    @property
    def failures(self) -> list[Measurement]:
        return [m for m in self.measurements if rate_of(m) is None]

    @property
    def disturbed(self) -> list[Measurement]:
        return [m for m in self.measurements if m.sample and m.conditions.disturbances]


@dataclass(frozen=True)
class Group:
    """The cells of one workload."""

    workload: Workload
    title: str
    cells: tuple[CellSummary, ...]

    @property
    def baseline(self) -> CellSummary:
        return next((cell for cell in self.cells if cell.is_baseline), self.cells[0])


@dataclass(frozen=True)
class Summary:
    run: Run
    cells: tuple[CellSummary, ...]
    """In the manifest's order."""
    groups: tuple[Group, ...]
    comparisons: int
    """How many the intervals hold for together."""

    @property
    def manifest(self) -> Manifest:
        return self.run.manifest


def summarize(run: Run) -> Summary:
    manifest, measurements = run.manifest, by_cell(run)
    names, models = labels.cell_labels(manifest), labels.model_names(manifest)
    pairs = Pairs(run)
    versus, prompt_versus = pairs.compare(), Pairs(run, "prompt_tokens_per_second").compare()
    model_of = {cell.id: cell.settings.model for cell in manifest.cells}
    cells = []
    by_workload: dict[Workload, list[CellSummary]] = defaultdict(list)
    for cell in manifest.cells:
        own = measurements[cell.id]
        model = manifest.models.get(cell.settings.model)
        status, reason = _status(cell, own)
        # Another model has every right to another output.
        same_model = cell.baseline is not None and model_of.get(cell.baseline) == cell.settings.model
        quality = Quality(run.divergences[cell.id]) if cell.id in run.divergences else None
        summary = CellSummary(
            cell=cell,
            label=names[cell.id],
            status=status,
            reason=reason,
            measurements=tuple(own),
            speed=Speed(_rates(own, "tokens_per_second"), versus.get(cell.id)),
            prompt_speed=Speed(_rates(own, "prompt_tokens_per_second"), prompt_versus.get(cell.id)),
            latency=stalls.analyse([m.sample for m in own if m.sample], cell.settings.concurrency),
            output=outputs.judge(
                run.outputs.get(cell.id),
                run.outputs.get(cell.baseline or cell.id),
                is_baseline=not same_model,
                synthetic=bool(model and model.synthetic),
                lossy=outputs.is_lossy(cell, manifest),
                quality=quality if quality and quality.found.baseline == cell.baseline else None,
            ),
            profile=run.profiles.get(cell.id),
            quality=quality,
        )
        cells.append(summary)
        by_workload[cell.settings.workload].append(summary)
    groups = tuple(
        Group(workload, labels.workload_title(workload, models[workload.model]), tuple(members))
        for workload, members in by_workload.items()
    )
    return Summary(run, tuple(cells), groups, pairs.size)


def narrowed(summary: Summary, ids: Sequence[str]) -> Summary:
    """Only these cells and their baselines. The intervals stay those of the whole run."""
    kept = {*ids, *(cell.baseline for cell in cells_named(summary.manifest, ids))}
    groups = [replace(g, cells=tuple(c for c in g.cells if c.cell.id in kept)) for g in summary.groups]
    return replace(
        summary,
        cells=tuple(cell for cell in summary.cells if cell.cell.id in kept),
        groups=tuple(group for group in groups if group.cells),
    )


def against(run: Run, ids: Sequence[str]) -> Run:
    """The same run, with each of these cells as the baseline of its workload."""
    chosen: dict[Workload, str] = {}
    for cell in cells_named(run.manifest, ids):
        if cell.skipped:
            raise InputError(f"Cell {cell.id} was not measured: {cell.skipped}", "Choose another baseline.")
        if (other := chosen.setdefault(cell.settings.workload, cell.id)) != cell.id:
            raise InputError(f"Cells {other} and {cell.id} share a workload.", "Give one baseline for each.")
    cells = tuple(
        cell.model_copy(update={"baseline": None if baseline == cell.id else baseline})
        if (baseline := chosen.get(cell.settings.workload)) and not cell.skipped
        else cell
        for cell in run.manifest.cells
    )
    note = (
        "The baseline is not the matrix's own. Each further baseline is a further chance of a false verdict."
    )
    changes = {"cells": cells, "notes": (*run.manifest.notes, note)}
    return replace(run, manifest=run.manifest.model_copy(update=changes))


def cells_named(manifest: Manifest, ids: Sequence[str]) -> list[Cell]:
    known = {cell.id: cell for cell in manifest.cells}
    for name in set(ids) - known.keys():
        listing = [f"  {cell}  {label}" for cell, label in labels.cell_labels(manifest).items()]
        raise InputError(f"The run has no cell `{name}`.", "\n".join(["Choose from:", *listing[:40]]))
    return [known[name] for name in ids]


def _rates(measurements: list[Measurement], metric: Metric) -> tuple[float, ...]:
    return tuple(rate for m in measurements if (rate := rate_of(m, metric)))


def _status(cell: Cell, measurements: list[Measurement]) -> tuple[Status, str | None]:
    if any(map(rate_of, measurements[-2:])):
        return "ok", None
    if measurements:
        return "failed", measurements[-1].failure or NO_SPEED
    return "skipped", cell.skipped or "not measured"
