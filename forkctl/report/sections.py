"""The parts of a run's report that the table, Markdown and HTML share."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from forkctl.report import quality
from forkctl.report.document import Block, Bullets, Heading, Paragraph, Table
from forkctl.runs.metrics import METRICS, SPEEDS
from forkctl.stats import stalls, words
from forkctl.stats.summary import NO_SPEED, CellSummary, Group, Measure, Speed, Summary

_KERNELS_SHOWN = 5


def results(summary: Summary) -> list[Block]:
    blocks: list[Block] = []
    for group in summary.groups:
        blocks.append(Heading(group.title))
        if summary.run.measurements or not (summary.run.profiles or summary.run.divergences):
            blocks += _speeds(group) + _metrics(group) + _latency(group)
        blocks += _profiles(group) + _prompt_profiles(group)
        blocks += quality.blocks([(cell.label, cell.quality) for cell in group.cells])
        blocks += _remarks_on(group)
        blocks += _output_check(group)
    return blocks


def _speeds(group: Group) -> list[Block]:
    columns = ["n", "tokens/s", "change", "95% interval", "verdict"]
    blocks: list[Block] = [Table(["Generation", *columns], [_speed_row(c, c.speed) for c in group.cells])]
    if rows := [_speed_row(cell, cell.prompt_speed) for cell in group.cells if cell.prompt_speed.samples]:
        blocks.insert(0 if group.baseline.about_prompts else 1, Table(["Prompt", *columns], rows))
    return blocks


def _speed_row(cell: CellSummary, speed: Speed) -> list[str]:
    if not speed.samples:
        return [cell.label, "0", "", "", "", "hidden" if cell.status == "ok" else cell.status]
    row = [_marked(cell), str(len(speed.samples)), words.figure(speed.mean, 4)]
    if speed.versus is None:
        return [*row, "", "", "baseline" if cell.is_baseline else "unpaired"]
    return [*row, words.change(speed.versus.ratio), words.interval(speed.versus), speed.versus.verdict]


def _marked(cell: CellSummary) -> str:
    if cell.disturbed and cell.marked_label == cell.label:
        return f"{cell.label} [disturbed]"
    return cell.marked_label


def _metrics(group: Group) -> list[Block]:
    blocks: list[Block] = []
    for name, metric in METRICS.items():
        rows = [_metric_row(cell, cell.metrics[name]) for cell in group.cells if name in cell.metrics]
        if rows and name not in SPEEDS:
            header = [words.capital(metric.title), "n", metric.unit or "share"]
            blocks.append(Table([*header, "change", "95% interval", "verdict"], rows))
    return blocks


def _metric_row(cell: CellSummary, measure: Measure) -> list[str]:
    row = [_marked(cell), str(len(measure.samples)), f"{measure.value:,{measure.metric.format}}"]
    if found := measure.versus:
        return [*row, words.change(found.ratio), words.interval(found), found.judged(measure.metric)]
    return [*row, "", "", "baseline" if cell.is_baseline else "unpaired"]


def _latency(group: Group) -> list[Block]:
    timed = [(cell.label, cell.latency) for cell in group.cells if cell.latency]
    if not timed:
        return []
    rows = [
        [
            label + (" (ms a burst)" if latency.speculative else ""),
            *map(words.figure, (latency.p50_ms, latency.p99_ms, latency.p999_ms, latency.max_ms)),
            words.whole(latency.stalls.ms.size),
            words.share(latency.lost_share),
            str(latency.period.tokens) if latency.period else "none",
        ]
        for label, latency in timed
    ]
    table = Table(["Latency, ms a token", "p50", "p99", "p99.9", "max", "stalls", "lost", "period"], rows)
    periodic = [f"{label}: {stalls.describe(latency)}" for label, latency in timed if latency.period]
    return [table, Bullets(periodic)] if periodic else [table]


def _profiles(group: Group) -> list[Block]:
    found = [(cell, cell.profile) for cell in group.cells if cell.profile and not cell.profile.failure]
    if not found:
        return []
    graphs = [
        [
            c.label,
            *map(words.whole, (p.tokens or None, p.recaptures, p.captures, p.instantiations, p.launches)),
        ]
        for c, p in found
    ]
    times = [
        [
            c.label,
            *map(words.figure, (p.kernels_per_token, p.busy_ms_per_token, p.waiting_ms_per_token)),
            *map(words.share, (c.waiting_share, p.bandwidth_share)),
        ]
        for c, p in found
    ]
    blocks: list[Block] = [
        Table(["CUDA graphs", "tokens", "recaptures", "captures", "instantiations", "launches"], graphs),
        Table(["GPU, for each token", "kernels", "busy ms", "waiting ms", "untraced", "bandwidth"], times),
    ]
    for cell, profile in found:
        rows = [
            [kernel.name, words.figure(kernel.calls_per_token), words.figure(kernel.ms_per_token)]
            for kernel in profile.kernels[:_KERNELS_SHOWN]
        ]
        if rows:
            blocks.append(Table([f"Costliest kernels: {cell.label}", "calls a token", "ms a token"], rows))
    return blocks


def _prompt_profiles(group: Group) -> list[Block]:
    """For the whole prompt, since a token's share is too small to read."""
    times, blocks = [], list[Block]()
    for cell in group.cells:
        if not (found := cell.profile and cell.profile.prompt) or found.failure:
            continue
        shares = (found.kernels_per_token, found.busy_ms_per_token, found.waiting_ms_per_token)
        totals = [words.figure(share and share * found.tokens) for share in shares]
        times.append([cell.label, words.whole(found.tokens), *totals])
        rows = [
            [k.name, *(words.figure(share * found.tokens) for share in (k.calls_per_token, k.ms_per_token))]
            for k in found.kernels[:_KERNELS_SHOWN]
        ]
        blocks.append(Table([f"Costliest kernels of the prompt: {cell.label}", "calls", "ms"], rows))
    header = ["GPU, for the prompt", "tokens", "kernels", "busy ms", "waiting ms"]
    return [Table(header, times), *blocks] if times else []


def _remarks_on(group: Group) -> list[Block]:
    about: dict[str, list[str]] = defaultdict(list)
    for cell in group.cells:
        for remark in _remarks(cell):
            about[remark].append(cell.label)
    items = []
    for remark, labels in about.items():
        everyone = len(labels) == len(group.cells) > 1
        items += [f"{label}: {remark}" for label in (["Every cell"] if everyone else labels)]
    return [Bullets(items)] if items else []


def _remarks(cell: CellSummary) -> list[str]:
    remarks = [f"skipped: {cell.cell.skipped}"] if cell.cell.skipped else []
    total = words.count(len(cell.measurements), "measurement")
    causes = Counter(m.failure or NO_SPEED for m in cell.failures)
    logs = {m.failure or NO_SPEED: m.log for m in cell.failures}
    for cause, times in causes.items():
        log = f" (log: {logs[cause]})" if logs[cause] else ""
        remarks.append(f"{times} of {total} failed: {' '.join(cause.split())}{log}")
    if cell.disturbed:
        reasons = list(dict.fromkeys(reason for m in cell.disturbed for reason in m.conditions.disturbances))
        remarks.append(f"{len(cell.disturbed)} of {total} disturbed: {words.some(reasons, 2)}")
    if cell.output.flagged:
        remarks.append(f"wrong output ({cell.output.status}): {cell.output.detail}")
    if cell.loops:
        remarks.append(cell.loops.describe(len(cell.speed.samples)))
    remarks += cell.caveats
    for of, profile in (("", cell.profile), (" of the prompt", cell.profile and cell.profile.prompt)):
        if profile and profile.failure:
            remarks.append(f"no profile{of}: {' '.join(profile.failure.split())}")
        if profile and profile.timeline:
            remarks.append(f"timeline{of} for Perfetto: {profile.timeline}")
    return remarks


def _output_check(group: Group) -> list[Block]:
    checks = [cell.output for cell in group.cells if cell.status == "ok" and not cell.is_baseline]
    if not checks:
        return []
    names = {"rounding": "within rounding", "differs": "different", "unchecked": "not checked"}
    names["reference"] = "of another model, which only `forkctl quality` compares"
    tally = Counter(names.get(check.status, check.status) for check in checks)
    why = _distinct([check.detail.rstrip(".") for check in checks if check.status in ("unchecked", "lossy")])
    text = ", ".join(f"{number} {name}" for name, number in tally.items())
    return [Paragraph(f"Greedy output against the baseline's: {text}{why}.")]


def _distinct(reasons: Sequence[str]) -> str:
    return f" ({words.some(list(dict.fromkeys(reasons)), 2)})" if reasons else ""
