"""What a reader needs to trust and repeat a run: the machine, builds, models, conditions and method."""

import shlex
from pathlib import PurePath

from forkctl.models.facts import ModelFacts
from forkctl.report.document import Block, Command, Paragraph
from forkctl.runs.record import BuildFacts, Machine
from forkctl.stats import labels, words
from forkctl.stats.summary import Summary
from forkctl.stats.verdicts import unsettled_cells


def title(summary: Summary) -> str:
    return f"forkctl run {summary.run.path.resolve().name}"


def facts(summary: Summary) -> list[str]:
    manifest = summary.manifest
    models = labels.model_names(manifest)
    items = [f"Machine: {_machine(manifest.machine)}"]
    given = labels.given_names(manifest)
    items += [
        f"Build {f'{given[name]}, which is ' if name in given else ''}{_build(build, _used(summary, name))}"
        for name, build in manifest.builds.items()
    ]
    items += [
        f"Model {models.get(name, name)}{f', which is {PurePath(name).name}' if name in given else ''}: {_model(model)}"
        for name, model in manifest.models.items()
    ]
    if shared := labels.shared_settings([cell.settings for cell in manifest.cells]):
        items.append(f"Every cell has: {shared}")
    items += _fast_paths(summary)
    if conditions := _conditions(summary):
        items.append(f"Conditions: {conditions}")
    if summary.run.measurements:
        items.append(f"Method: {_method(summary)}")
    return items


def on_filler(summary: Summary) -> list[str]:
    models = labels.model_names(summary.manifest)
    timed = [cell.cell.settings for cell in summary.cells if cell.speed.samples]
    real = dict.fromkeys(
        models[settings.model]
        for settings in timed
        if not getattr(summary.manifest.models.get(settings.model), "synthetic", False)
    )
    if not real or any(settings.prompts for settings in timed):
        return []
    return [
        f"{words.some(list(real), 2)} got filler tokens. For a real model `prompts` is the better test, above "
        "all of sampling and speculation: add `--prompts chat`, `code`, `agent` or a file of your own."
    ]


def on_progress(summary: Summary) -> list[str]:
    manifest, measurements = summary.manifest, summary.run.measurements
    wanted = unsettled_cells(summary.run) if manifest.auto else None
    short = [
        cell
        for cell in summary.cells
        if not cell.cell.skipped
        and len(cell.failures) < 2
        and len(cell.measurements) < manifest.rounds
        and (wanted is None or cell.cell.id in wanted)
    ]
    if not measurements or not short:
        return []
    lacking = f"{words.count(len(short), 'cell')} still short of rounds"
    if manifest.budget_seconds and sum(m.seconds for m in measurements) >= manifest.budget_seconds:
        return [f"The time budget ended the run with {lacking}."]
    return [f"The run is unfinished, with {lacking}. `forkctl run --resume` goes on with it."]


def command(summary: Summary) -> list[Block]:
    manifest = summary.manifest
    return [
        Paragraph(f"Started at {manifest.created} by forkctl {manifest.forkctl}, with seed {manifest.seed}:"),
        Command(shlex.join(manifest.command)),
    ]


def _fast_paths(summary: Summary) -> list[str]:
    """A line for the cells that took the same ones."""
    cells: dict[str, list[str]] = {}
    for cell in (cell for cell in summary.cells if cell.fast_paths):
        on = ", ".join(path.name for path in cell.fast_paths if path.on) or "none"
        off = [f"not {path.name} ({path.reason})" for path in cell.fast_paths if not path.on]
        cells.setdefault("; ".join([on, *off]), []).append(cell.cell.id)
    return [f"Fast paths of {words.some(ids, 8)}: {paths}" for paths, ids in cells.items()]


def _machine(facts: Machine) -> str:
    parts = [f"{gpu.name} ({words.size(gpu.memory_bytes)})" for gpu in facts.gpus]
    parts += [f"driver {facts.driver}"] if facts.driver else []
    parts += [
        f"{facts.cpu} ({words.count(facts.cpus, 'CPU')}, {words.size(facts.memory_bytes)})",
        facts.system,
    ]
    return ", ".join(parts)


def _used(summary: Summary, build: str) -> list[str]:
    """The back ends on which the build's programs said that they ran."""
    own = (m for cell in summary.cells if cell.cell.settings.build == build for m in cell.measurements)
    return sorted({m.sample.backend for m in own if m.sample and m.sample.backend})


def _build(facts: BuildFacts, used: list[str]) -> str:
    parts = ["a running server" if facts.backend == "remote" else f"{facts.backend} back end"]
    if used and used != [facts.backend]:
        parts.append(f"ran on {' and '.join(used)}")
    if facts.version:
        parts.append(facts.version)
    if facts.upstream_commit:
        patches = f"{len(facts.patches) or 'no'} patch{'' if len(facts.patches) == 1 else 'es'}"
        parts.append(f"llama.cpp {facts.upstream_commit[:9]} with {patches}")
    return f"{facts.label}: {', '.join(parts)}"


def _model(facts: ModelFacts) -> str:
    parameters = (
        f"{facts.parameters / 1e9:.3g} B" if facts.parameters >= 1e9 else f"{facts.parameters / 1e6:.3g} M"
    )
    text = f"{facts.description}, {parameters} parameters, {words.size(facts.size_bytes)}"
    return text + ("; synthetic, with random weights" if facts.synthetic else "")


def _conditions(summary: Summary) -> str:
    everything = [m.conditions for m in summary.run.measurements if m.sample]
    parts = []
    if clocks := [clock for c in everything for clock in c.sm_clock_mhz or ()]:
        parts.append(f"GPU clock {_span(clocks)} MHz")
    if clocks := [c.memory_clock_mhz for c in everything if c.memory_clock_mhz is not None]:
        parts.append(f"memory clock {_span(clocks)} MHz")
    if temperatures := [c.temperature_c for c in everything if c.temperature_c is not None]:
        parts.append(f"{_span(temperatures)} C")
    if vram := [c.vram_bytes for c in everything if c.vram_bytes is not None]:
        parts.append(f"up to {words.size(max(vram))} of VRAM")
    if throttling := sorted({reason for c in everything for reason in c.throttling}):
        parts.append(f"throttled ({', '.join(throttling)})")
    if others := max((c.other_gpu_processes or 0 for c in everything), default=0):
        parts.append(f"up to {words.count(others, 'other GPU process')}")
    if loads := [c.other_cpu_load for c in everything if c.other_cpu_load is not None]:
        parts.append(f"other work on up to {max(loads):.1f} CPUs")
    if disturbed := sum(bool(c.disturbances) for c in everything):
        parts.append(f"{disturbed:,} of {words.count(len(everything), 'measurement')} disturbed")
    return ", ".join(parts)


def _span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"


def _method(summary: Summary) -> str:
    manifest = summary.manifest
    rounds = words.count(len({m.round for m in summary.run.measurements}), "round")
    text = f"{rounds}{' (auto)' if manifest.auto else ''}, a new process for each measurement (n)"
    running = any(build.backend == "remote" for build in manifest.builds.values())
    text += " but those of a running server." if running else "."
    if any(cell.settings.clock == "client" for cell in manifest.cells):
        text += " What is compared with a running server is timed on the client's clock, as that server is."
    if summary.comparisons:
        text += " Intervals come from ratios paired within rounds"
        several = summary.comparisons > 1
        text += f" and hold for a metric's {summary.comparisons:,} comparisons together." if several else "."
    if summary.comparisons and manifest.earlier_looks:
        text += " Rounds were added after a look at the result, and the intervals are wider for that."
    return text
