"""A report's first screen: who won, on what hardware, one table of the cells, and what to beware of."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from forkctl.report.advice import Advice
from forkctl.report.document import Block, Bullets, Lead, Paragraph, Table
from forkctl.runs.metrics import METRICS
from forkctl.stats import words
from forkctl.stats.rule import Standing
from forkctl.stats.summary import CellSummary, Group, Summary

MOST_REMARKS = 6
_MOST_ROWS, _MOST_HEADLINES, _MOST_WINNERS = 24, 8, 3
_COLUMNS = {"prompt": "prompt", "ttft": "ttft", "request": "request", "peak_vram": "VRAM", "peak_ram": "RAM"}
_RULED_OUT = {"failed": "failed", "output": "wrong", "loops": "loops", "forced": "forced"}


def headlines(summary: Summary, advice: Sequence[Advice]) -> list[Block]:
    if len(advice) == 1:
        return [Lead(advice[0].headline)]
    items = [f"{title}: {each.headline}" for title, each in zip(titles(summary), advice, strict=True)]
    return [Lead(_tally(summary, advice)), Bullets(_first(items, _MOST_HEADLINES))]


def _tally(summary: Summary, advice: Sequence[Advice]) -> str:
    def some(number: int, every: str) -> str:
        return every if number == len(advice) else f"{number:,}"

    total = words.count(len(advice), "workload")
    if not summary.comparisons:
        return f"Each of the {total} has one cell, so nothing was compared."
    gains: dict[str, list[float]] = defaultdict(list)
    for each in advice:
        if each.cell and each.gain:
            gains[each.cell.label].append(each.gain.ratio)
    parts = []
    for label, own in sorted(gains.items(), key=lambda item: -len(item[1])):
        factors = " to ".join(dict.fromkeys(words.factor(end(own), min(own)) for end in (min, max)))
        parts.append(f"{label} wins {some(len(own), 'each')}, by {factors} times")
    parts = _first(parts, _MOST_WINNERS)
    if kept := sum(bool(each.cell and not each.gain) for each in advice):
        parts.append(f"no gain is shown in {some(kept, 'any')}")
    if unknown := sum(not each.cell for each in advice):
        parts.append(f"there is no answer yet for {some(unknown, 'any')}")
    return f"Of {total}, {words.listed(parts)}."


def setting(summary: Summary) -> list[Block]:
    """The hardware, and what all workloads have in common."""
    manifest, rounds = summary.manifest, len({m.round for m in summary.run.measurements})
    backends = {build.backend for build in manifest.builds.values()}
    machine = manifest.machine
    gpus = [] if backends <= {"cpu"} else list(dict.fromkeys(gpu.name for gpu in machine.gpus))
    hardware = words.listed([*gpus, f"{machine.cpu} ({words.count(machine.cpus, 'CPU')})"])
    where = "from a machine with" if "remote" in backends else "on"
    shared = ", ".join(_shared(summary))
    return [
        Paragraph(f"Measured {where} {hardware}, in {words.count(rounds, 'round')}{shared and ': '}{shared}.")
    ]


def _shared(summary: Summary) -> list[str]:
    first, *others = (group.title.split(", ") for group in summary.groups)
    return [part for part in first if all(part in title for title in others)]


def titles(summary: Summary) -> list[str]:
    """Only what tells the workloads apart."""
    shared = _shared(summary)
    parts = ([part for part in group.title.split(", ") if part not in shared] for group in summary.groups)
    return [", ".join(own) or "the plain workload" for own in parts]


def table(summary: Summary, standings: Mapping[str, Standing], advice: Sequence[Advice]) -> list[Block]:
    names = [name for name in _COLUMNS if any(name in cell.metrics for cell in summary.cells)]
    names = [name for name in names if name != "peak_ram" or "peak_vram" not in names]
    if only_prompts := all(cell.about_prompts for cell in summary.cells):
        # With one turn, filler is read in a request of its own, and the timed request says nothing about it.
        filler = not any(group.workload.prompts or group.workload.turns > 1 for group in summary.groups)
        names = [name for name in names if name != "prompt" and not (filler and name in ("ttft", "request"))]
    rows: list[list[str]] = []
    sections = {}
    room = max(2, _MOST_ROWS // len(summary.groups))
    for group, title, own in zip(summary.groups[: _MOST_ROWS // 2], titles(summary), advice, strict=False):
        if len(summary.groups) > 1:
            apart = group.baseline.about_prompts and not only_prompts
            sections[len(rows)] = f"{title} (prompt speed)" if apart else title
        rows += [_row(standings[cell.cell.id], names) for cell in _shown(group, own, room)]
    speed = "prompt" if only_prompts else "speed"
    header = ["Cell", speed, "times", "verdict", "quality", *(_COLUMNS[name] for name in names)]
    units = ["", "tokens/s", "", "", "", *(METRICS[name].unit for name in names)]
    blocks: list[Block] = [Table(header, rows, units=units, sections=sections)]
    if left_out := len(summary.cells) - len(rows):
        blocks.append(Paragraph(f"The tables below have {words.count(left_out, 'more cell')}."))
    return blocks


def _shown(group: Group, advice: Advice, room: int) -> list[CellSummary]:
    """The baseline, the choice and the fastest, in the order of the matrix."""
    ranked = sorted(
        group.cells, key=lambda c: (c is not group.baseline, c is not advice.cell, -(c.main_speed.mean or 0))
    )
    kept = {cell.cell.id for cell in ranked[:room]}
    return [cell for cell in group.cells if cell.cell.id in kept]


def _row(standing: Standing, names: Sequence[str]) -> list[str]:
    cell, found = standing.cell, standing.speed
    if not cell.metrics:
        return [cell.label, "", "", cell.status, "", *("" for _ in names)]
    verdict: str = "baseline" if cell.is_baseline else found.verdict if found else "unpaired"
    if verdict == "faster" and any(each.kind == "slower" for each in standing.found):
        verdict = "mixed"
    verdict = next((_RULED_OUT[each.kind] for each in standing.found if each.kind in _RULED_OUT), verdict)
    figures = [words.figure(cell.metrics[name].value) if name in cell.metrics else "" for name in names]
    times = words.factor(found.ratio) if found else ""
    return [cell.label, words.figure(cell.main_speed.mean, 4), times, verdict, _quality(standing), *figures]


def _quality(standing: Standing) -> str:
    """The verdict of `quality`, or else of the output check."""
    cell = standing.cell
    if cell.is_baseline:
        return ""
    if any(each.kind in ("output", "loss") for each in standing.found):
        return "worse"
    if standing.loss:
        return "unchecked"
    if cell.quality and cell.quality.verdict and cell.quality.found.baseline == cell.cell.baseline:
        return cell.quality.verdict
    return {"identical": "same text", "rounding": "rounding"}.get(cell.output.status, "unchecked")


def warnings(summary: Summary) -> list[str]:
    timed = [m for cell in summary.cells for m in cell.measurements if m.sample]
    if not (disturbed := [m for m in timed if m.conditions.disturbances]):
        return []
    reasons = words.some(
        list(dict.fromkeys(text for m in disturbed for text in m.conditions.disturbances)), 2
    )
    return [f"Warning: {len(disturbed):,} of {words.count(len(timed), 'measurement')} disturbed: {reasons}."]


def passed_over(summary: Summary, advice: Sequence[Advice]) -> list[str]:
    items = [
        f"{title}: {text}" if len(advice) > 1 else text
        for title, each in zip(titles(summary), advice, strict=True)
        for text in each.passed_over
    ]
    return _first(items, MOST_REMARKS)


def _first(items: list[str], most: int) -> list[str]:
    return [*items[:most], f"{len(items) - most:,} more below"] if items[most:] else items
