"""The evidence for a change, as one page with a conclusion."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from forkctl.report import answer, provenance, quality
from forkctl.report.document import Block, Bullets, Heading, Lead, Paragraph, Table
from forkctl.report.page import Page
from forkctl.report.writers import markdown
from forkctl.runs.folder import Run
from forkctl.runs.metrics import SPEEDS
from forkctl.stats import intervals, words
from forkctl.stats.pairing import Comparison
from forkctl.stats.rule import Standing
from forkctl.stats.summary import Summary, summarize
from forkctl.studies.review.record import OperationTests, OperationTimes, Review

State = Literal["passed", "failed", "missing", "skipped"]
EXIT_FAILED, EXIT_INCOMPLETE = 1, 3

_NAMED = 20
_SKIPPABLE = {"quality": "Quality", "op-tests": "Operation tests", "op-speed": "Operation speed"}
_OUTCOMES = {
    0: "No harm was found in what ran.",
    EXIT_FAILED: "The change does harm.",
    EXIT_INCOMPLETE: "The review is incomplete.",
}


@dataclass(frozen=True)
class Part:
    state: State
    finding: str
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True)
class Evidence:
    markdown: str
    exit_status: int


def evidence(run: Run, review: Review) -> Evidence:
    summary = summarize(_relabelled(run))
    page = Page(summary)
    parts = {
        "Speed": _speed(summary, page.standings),
        "Quality": _quality(summary, review),
        "Operation tests": _tests(review.tests),
        "Operation speed": _times(review.times, run.manifest.margin),
    }
    for key, title in _SKIPPABLE.items():
        if key in review.skipped and parts[title].state == "missing":
            parts[title] = Part("skipped", "Missing: it was left out with --skip.")
    conclusion, status = _conclusion(parts)
    blocks: list[Block] = [
        Heading(f"Review of {review.subject}"),
        Lead(f"{_OUTCOMES[status]} {parts['Speed'].finding}"),
    ]
    blocks += [*answer.setting(summary), *page.remarks()]
    for title, part in parts.items():
        blocks += [Heading(title), Paragraph(part.finding), *part.blocks]
    blocks += page.method()
    ending = markdown.write([Heading("Conclusion"), Paragraph(conclusion)])
    details = markdown.folded("How to repeat", provenance.command(summary))
    return Evidence(f"{markdown.write(blocks)}\n{details}\n{ending}", status)


def _relabelled(run: Run) -> Run:
    builds = {
        name: facts.model_copy(
            update={"label": label + (" (lean)" if re.search(r"[( ]lean[,)]", facts.label) else "")}
        )
        for label, (name, facts) in zip(("before", "after"), run.manifest.builds.items(), strict=True)
    }
    given = run.manifest.matrix.get("names", {})
    matrix = run.manifest.matrix | {
        "names": {name: value for name, value in given.items() if value not in builds}
    }
    return run.changed(builds=builds, matrix=matrix)


def _conclusion(parts: dict[str, Part]) -> tuple[str, int]:
    failed = [part.finding for part in parts.values() if part.state == "failed"]
    absent = [title.lower() for title, part in parts.items() if part.state in ("missing", "skipped")]
    lacking = [f"Missing, and so not passed: {', '.join(absent)}."] if absent else []
    if failed:
        return " ".join(["The change does harm.", *failed, *lacking]), EXIT_FAILED
    opening = "The review is incomplete. No harm was found in what ran." if absent else "No harm was found."
    status = EXIT_INCOMPLETE if any(part.state == "missing" for part in parts.values()) else 0
    return " ".join([opening, parts["Speed"].finding, *lacking]), status


def _speed(summary: Summary, standings: Mapping[str, Standing]) -> Part:
    blocks: list[Block] = []
    verdicts: dict[str, list[str]] = {verdict: [] for verdict in ("slower", "faster", "undecided", "same")}
    broken, unmeasured = [], []
    for group in summary.groups:
        before, after = group.cells[0], group.cells[-1]
        where = f" ({group.title})" if len(summary.groups) > 1 else ""
        rows = []
        for name, measure in after.metrics.items():
            if (found := measure.versus) and name in before.metrics:
                values = [measure.metric.show(cell.metrics[name].value) for cell in (before, after)]
                verdict = found.verdict if name in SPEEDS else found.judged(measure.metric)
                rows.append([words.capital(measure.metric.title), *values, *_change(found), verdict])
                if name in SPEEDS:
                    change, interval = _change(found)
                    verdicts[verdict].append(f"{measure.metric.title} {change} ({interval}){where}")
        if rows:
            blocks.append(Table([group.title, "before", "after", "change", "95% interval", "verdict"], rows))
        old, new = ({each.kind: each.text for each in standings[c.cell.id].found} for c in (before, after))
        if "failed" in new and after.measurements and "failed" not in old:
            broken.append(f"It fails only with the change{where}: {new['failed']}.")
        elif "failed" in new and after.measurements:
            unmeasured.append(f"Missing{where}: both builds fail. With the change, {new['failed']}.")
        elif "slower" in new:
            broken.append(f"With the change, {new['slower']}{where}.")
        elif not after.speed.versus or after.speed.versus.low is None:
            reason = before.reason or after.reason or "the builds share fewer than two rounds"
            unmeasured.append(f"Missing{where}: {reason.rstrip('.')}.")
        elif after.speed_misleads:
            unmeasured.append(f"Missing{where}: the output loops, so its speed says nothing.")
    openings = {"slower": "Slower", "faster": "Faster", "undecided": "Not settled", "same": "Unchanged"}
    said = [f"{openings[verdict]}: {'; '.join(items)}." for verdict, items in verdicts.items() if items]
    state: State = "failed" if broken or verdicts["slower"] else "missing" if unmeasured else "passed"
    return Part(state, " ".join([*broken, *unmeasured, *said]), blocks)


def _change(found: Comparison) -> list[str]:
    return [words.change(found.ratio), words.interval(found)]


def _quality(summary: Summary, review: Review) -> Part:
    blocks: list[Block] = []
    for group in {group.workload.model: group for group in summary.groups}.values():
        if own := quality.blocks([(cell.label, cell.quality) for cell in group.cells]):
            blocks += [Paragraph(f"{group.title}:"), *own] if summary.groups[1:] else own
    faults, verdicts = [], set()
    for before, after in ((group.cells[0], group.cells[-1]) for group in summary.groups):
        verdicts.add(after.quality and after.quality.verdict)
        if after.quality and after.quality.fault:
            faults.append(after.quality.fault)
        elif (
            after.quality
            and after.quality.found.failure
            and before.quality
            and before.quality.verdict == "identical"
        ):
            faults.append(f"only the build without it can be scored: {after.quality.found.failure}")
        elif after.output.flagged:
            faults.append(f"its greedy output is wrong: {after.output.detail}")
    if faults:
        return Part("failed", f"The output is worse: {'; '.join(dict.fromkeys(faults))}.", blocks)
    outputs = (summary.run.outputs.get(group.cells[-1].cell.id) for group in summary.groups)
    if unchecked := [output.unchecked for output in outputs if output and output.failed]:
        return Part("missing", f"Missing: the output check failed ({unchecked[0]}).", blocks)
    if None in verdicts:
        return Part("missing", f"Missing: {review.quality_missing or 'a model was not scored.'}", blocks)
    how = (
        "identical" if verdicts == {"identical"} else "equivalent: they differ no more than rounding explains"
    )
    return Part("passed", f"The probabilities are {how}.", blocks)


def _tests(tests: OperationTests | None) -> Part:
    if tests is None or tests.missing:
        return Part("missing", f"Missing: {tests.missing if tests else 'they were not run'}.")
    finding = f"test-backend-ops passed {words.count(tests.passed, 'case')} ({tests.scope})."
    if tests.sporadic:
        finding += (
            f" {len(tests.sporadic):,} of them failed once, as random inputs allow, and in no further try."
        )
    if tests.failed_before:
        finding += f" {len(tests.failed_before):,} more failed with and without the change."
    if tests.failed:
        finding += f" {len(tests.failed):,} failed only with the change."
    cases = [*tests.failed, *(f"Without the change too: {case}" for case in tests.failed_before)]
    items = [_short(case) for case in cases[:_NAMED]]
    if cases[_NAMED:]:
        items.append(f"and {len(cases) - _NAMED:,} more")
    state: State = "failed" if tests.failed else "passed" if tests.passed else "missing"
    return Part(state, finding, [Bullets(items)] if items else [])


def _times(times: OperationTimes | None, margin: float) -> Part:
    """An operation may get slower for the good of the whole, so this part informs and never fails."""
    if times is None or times.missing:
        return Part("missing", f"Missing: {times.missing if times else 'they were not timed'}.")
    alpha, rows = intervals.error_rate(len(times.microseconds)), []
    for case, pairs in times.microseconds.items():
        if len(pairs) > 1:
            old, new = np.log(pairs).T
            centre, width = intervals.estimate((old - new)[np.newaxis], alpha)
            found = Comparison.from_logs(centre[0], width[0], margin)
            means = [words.figure(float(np.exp(side.mean()))) for side in (old, new)]
            rows.append([_short(case), *means, *_change(found), found.verdict])
    changed = sum(row[-1] in ("faster", "slower") for row in rows)
    finding = f"A first pass timed {words.count(times.timed, 'case')}, "
    finding += f"and {times.suspects:,} differed by over {margin * 100:g}%."
    if not rows:
        return Part("passed", finding)
    finding += f" The {len(rows)} that differed most were timed again, and a change of speed was shown for {changed}."
    return Part(
        "passed",
        finding,
        [Table(["Operation", "before, µs", "after, µs", "speed", "95% interval", "verdict"], rows)],
    )


def _short(case: str) -> str:
    """A case from a model's graph lists every parameter and stride; its name and operands say enough."""
    return re.sub(r",op_params=\[[^]]*\]|nb\[[^]]*\]", "", case)
