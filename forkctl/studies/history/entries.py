"""What the history keeps of each run: its date, pin and result, and the fork's ratios to stock."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from forkctl.errors import InputError
from forkctl.report import provenance
from forkctl.runs.folder import load_run
from forkctl.runs.record import Machine, Settings
from forkctl.stats import labels, words
from forkctl.stats.pairing import Comparison, Pairs
from forkctl.stats.summary import CellSummary, Summary, summarize
from forkctl.studies.tune import record
from forkctl.studies.tune.outcome import outcome_of
from forkctl.studies.tune.page import headline


@dataclass(frozen=True)
class Ratio:
    """The fork's main speed over stock's, with the same pin, profile and settings."""

    workload: str
    found: Comparison


@dataclass(frozen=True)
class Entry:
    path: Path
    created: datetime
    pins: tuple[str, ...]
    """The upstream commits of its builds."""
    machine: str
    host: str
    result: str
    ratios: tuple[Ratio, ...]


@dataclass(frozen=True)
class History:
    entries: tuple[Entry, ...]
    """The oldest first."""
    unreadable: tuple[str, ...]


def read(paths: Sequence[Path], by_hardware: bool = False) -> History:
    """With `by_hardware`, hosts that are alike count as one machine."""
    entries, unreadable = [], []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            entries.append(_entry(summarize(load_run(path), token_times=False)))
        except InputError as error:
            unreadable.append(error.message)
    entries.sort(key=lambda entry: entry.created)
    return History(tuple(entries if by_hardware else _numbered(entries)), tuple(unreadable))


def _numbered(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Hosts that are alike get numbers, since a report names none."""
    hosts: dict[str, dict[str, int]] = defaultdict(dict)
    for entry in entries:
        hosts[entry.machine].setdefault(entry.host, len(hosts[entry.machine]) + 1)
    for entry in entries:
        alike = hosts[entry.machine]
        number = f" (machine {alike[entry.host]})" if len(alike) > 1 else ""
        yield replace(entry, machine=entry.machine + number)


def _entry(summary: Summary) -> Entry:
    manifest, ratios = summary.manifest, tuple(_ratios(summary))
    try:
        created = datetime.fromisoformat(manifest.created).astimezone(UTC)
    except ValueError:
        raise InputError(f"{summary.run.path} has no valid date.") from None
    pins = dict.fromkeys(build.upstream_commit for build in manifest.builds.values() if build.upstream_commit)
    machine = manifest.machine
    return Entry(
        summary.run.path,
        created,
        tuple(pins),
        _hardware(machine),
        machine.host,
        _result(summary, ratios),
        ratios,
    )


def _hardware(facts: Machine) -> str:
    gpus = Counter(gpu.name for gpu in facts.gpus)
    parts = [f"{number} x {name}" if number > 1 else name for name, number in gpus.items()]
    return ", ".join([*parts, facts.cpu, words.count(facts.cpus, "CPU")])


def _ratios(summary: Summary) -> Iterator[Ratio]:
    """The two cells are paired anew, since the run's baseline need not be stock."""
    manifest = summary.manifest
    stock: dict[Hashable, CellSummary] = {}
    forks: dict[Hashable, CellSummary] = {}
    for cell in summary.cells:
        settings = cell.cell.settings
        build = manifest.builds.get(settings.build)
        if build and build.upstream_commit and cell.status == "ok" and cell.marked_label == cell.label:
            profile, _, variant = settings.build.partition("@")[0].partition(":")
            # A build that was named by its path has no profile, and is known by its options.
            recipe = tuple(sorted(build.options.items())) if "/" in profile else profile
            key = (build.upstream_commit, build.backend, recipe, _alike(settings))
            if not build.patches and "unexported" not in build.label:
                stock.setdefault(key, cell)
            elif not variant:  # else it has only a part of the series
                forks.setdefault(key, cell)
    pairs = [(fork, stock[key]) for key, fork in forks.items() if key in stock]
    cells = {base.cell.id: base.cell.model_copy(update={"baseline": None}) for _, base in pairs}
    cells |= {fork.cell.id: fork.cell.model_copy(update={"baseline": base.cell.id}) for fork, base in pairs}
    paired = summary.run.changed(cells=tuple(cells.values()))
    found, models = Pairs(paired).compare(), labels.model_names(manifest)
    for fork, _ in pairs:
        if fork.cell.id in found:
            own = fork.cell.settings
            parts = [labels.workload_title(own.workload, models[own.model]), own.build.partition("@")[0]]
            yield Ratio(", ".join(filter(None, [*parts, labels.shared_settings([own])])), found[fork.cell.id])


def _alike(settings: Settings) -> Hashable:
    return settings.workload, settings.model, labels.shared_settings([settings])


def _result(summary: Summary, ratios: Sequence[Ratio]) -> str:
    if tuning := record.load(summary.run.path):
        return headline(outcome_of(summary, tuning))
    verdicts = Counter(cell.main_speed.versus.verdict for cell in summary.cells if cell.main_speed.versus)
    if len(ratios) == 1:
        parts = [f"{words.change(ratios[0].found.ratio)} against stock, {ratios[0].found.verdict}"]
    elif ratios:
        low, high = (words.change(pick(each.found.ratio for each in ratios)) for pick in (min, max))
        parts = [f"{low} to {high} against stock"]
    else:
        parts = [f"{number:,} {verdict}" for verdict, number in verdicts.items()]
    others = Counter(
        f"quality {cell.quality.verdict or 'not scored'}"
        for cell in summary.cells
        if cell.quality and not cell.is_baseline
    )
    others["failed"] = sum(bool(cell.failures) for cell in summary.cells)
    others["wrong output"] = sum(cell.output.flagged for cell in summary.cells)
    others["looping"] = sum(cell.speed_misleads for cell in summary.cells)
    others["profiled"] = len(summary.run.profiles)
    parts += [f"{number:,} {name}" for name, number in others.items() if number]
    speeds = [cell.main_speed.mean for cell in summary.cells if cell.main_speed.mean]
    if not parts:
        parts = [f"up to {words.figure(max(speeds))} tokens/s" if speeds else "nothing measured"]
    return ", ".join([*parts, "short of rounds"] if provenance.on_progress(summary) else parts)
