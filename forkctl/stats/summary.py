"""Everything that the reports say about a run, computed once."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from forkctl.errors import InputError
from forkctl.runs import served
from forkctl.runs.folder import Run
from forkctl.runs.metrics import METRICS, Metric
from forkctl.runs.record import FORCED, NO_DRAFTS, Cell, FastPath, Manifest, Measurement, Profile, Workload
from forkctl.stats import labels, loops, outputs, stalls, tails
from forkctl.stats.loops import Loops
from forkctl.stats.outputs import OutputCheck
from forkctl.stats.pairing import Comparison, MetricVerdict, Pairs, by_cell, is_sound, rate_of
from forkctl.stats.quality import Quality
from forkctl.stats.stalls import Latency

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
class Measure:
    """One metric of a cell that has it."""

    metric: Metric
    samples: tuple[float, ...]
    """One value for each process, or for a percentile, for each block of them that has enough requests."""
    versus: Comparison | None
    overall: float | None = None
    """A percentile over the requests of all rounds."""

    @property
    def value(self) -> float:
        """What can be 0 gets the plain mean."""
        mean = statistics.fmean if self.metric.accepts(0) else statistics.geometric_mean
        return self.overall or mean(self.samples)

    @property
    def verdict(self) -> MetricVerdict | None:
        return self.versus.judged(self.metric) if self.versus else None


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
    metrics: dict[str, Measure] = field(default_factory=dict)
    """By name, in the order of the table. One that the cell does not have is absent."""
    loops: Loops | None = None

    @property
    def about_prompts(self) -> bool:
        return self.cell.settings.workload.main_speed == "prompt"

    @property
    def main_speed(self) -> Speed:
        return self.prompt_speed if self.about_prompts else self.speed

    @property
    def speed_misleads(self) -> bool:
        return bool(self.loops and self.loops.misleading)

    @property
    def marked_label(self) -> str:
        """With the gravest reason, if any, not to trust its figures."""
        if self.output.flagged:
            return f"{self.label} [WRONG OUTPUT]"
        if self.cell.settings.forces_acceptance:
            return f"{self.label} [FORCED]"
        return f"{self.label} [LOOPS]" if self.speed_misleads else self.label

    @property
    def caveats(self) -> list[str]:
        """The driver's own, from any measurement. A round without drafts is no fault if another had some."""
        texts = dict.fromkeys(text for m in self.measurements if m.sample for text in m.sample.caveats)
        forced = [FORCED] if self.cell.settings.forces_acceptance else []
        return forced + [text for text in texts if not (text == NO_DRAFTS and self.drafts)]

    @property
    def fast_paths(self) -> tuple[FastPath, ...]:
        return next((m.sample.fast_paths for m in reversed(self.measurements) if m.sample), ())

    @property
    def drafts(self) -> bool:
        return any(m.sample.speculative for m in self.measurements if m.sample)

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
        return [m for m in self.measurements if m.failure or not is_sound(m)]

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


def summarize(run: Run, token_times: bool = True) -> Summary:
    """Without `token_times` it leaves out the search for stalls, which takes most of the time."""
    manifest, measurements = run.manifest, by_cell(run)
    names, models = labels.cell_labels(manifest), labels.model_names(manifest)
    blocked = tails.in_blocks(run)
    with_tails = by_cell(blocked)
    versus = {name: Pairs(blocked, name).compare() for name in METRICS}
    samples = {cell: [m.sample for m in found if m.sample] for cell, found in measurements.items()}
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
        values = {name: _values(with_tails[cell.id], name) for name in METRICS}
        overall = served.tails(tails.requests_of(own))
        summary = CellSummary(
            cell=cell,
            label=names[cell.id],
            status=status,
            reason=reason,
            measurements=tuple(own),
            speed=Speed(values["generation"], versus["generation"].get(cell.id)),
            prompt_speed=Speed(values["prompt"], versus["prompt"].get(cell.id)),
            latency=stalls.analyse(samples[cell.id], cell.settings.concurrency) if token_times else None,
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
            metrics={
                name: Measure(METRICS[name], found, versus[name].get(cell.id), overall.get(name))
                for name, found in values.items()
                if found and (name in overall or not METRICS[name].tail_of)
            },
            loops=loops.judge(
                samples[cell.id], samples.get(cell.baseline or "", []), bool(model and model.synthetic)
            )
            if not cell.settings.forces_acceptance  # then a loop gains it nothing
            else None,
        )
        cells.append(summary)
        by_workload[cell.settings.workload].append(summary)
    groups = tuple(
        Group(workload, labels.workload_title(workload, models[workload.model]), tuple(members))
        for workload, members in by_workload.items()
    )
    return Summary(run, tuple(cells), groups, Pairs(run).size)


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
    return run.changed(cells=cells, notes=(*run.manifest.notes, note))


def cells_named(manifest: Manifest, ids: Sequence[str]) -> list[Cell]:
    known = {cell.id: cell for cell in manifest.cells}
    for name in set(ids) - known.keys():
        listing, models = [], labels.model_names(manifest)
        for cell, label in labels.cell_labels(manifest).items():
            workload = known[cell].settings.workload
            listing.append(f"  {cell}  {label} ({labels.workload_title(workload, models[workload.model])})")
        raise InputError(f"The run has no cell `{name}`.", "\n".join(["Choose from:", *listing[:40]]))
    return [known[name] for name in ids]


def _values(measurements: list[Measurement], metric: str) -> tuple[float, ...]:
    return tuple(value for m in measurements if (value := rate_of(m, metric)) is not None)


def _status(cell: Cell, measurements: list[Measurement]) -> tuple[Status, str | None]:
    if any(map(is_sound, measurements[-2:])):
        return "ok", None
    if measurements:
        return "failed", measurements[-1].failure or NO_SPEED
    return "skipped", cell.skipped or "not measured"
