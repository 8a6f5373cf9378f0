"""The one rule for what may be recommended, which every study follows.

A cell is recommended only if it never failed, its whole request is not shown to be slower, and no check found it
worse. One that may generate something else than its baseline also needs the verdict `equivalent`, or consent.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from forkctl.measure import arguments
from forkctl.runs import outcome
from forkctl.runs.folder import Run
from forkctl.runs.record import Manifest, Output, Settings
from forkctl.stats import labels, levels, requests, risks, words
from forkctl.stats.pairing import Comparison
from forkctl.stats.summary import NO_SPEED, CellSummary, Summary

Kind = Literal["failed", "output", "loops", "forced", "filler", "limit", "slower", "loss", "unproven"]
CONSENT_LIFTS: tuple[Kind, ...] = ("loss", "unproven")
_LEAST_SECONDS = 0.02
"""A request can gain or lose this much by waiting for its turn on a CPU."""


@dataclass(frozen=True)
class Objection:
    kind: Kind
    text: str
    """A clause about the cell."""


@dataclass(frozen=True)
class Risk:
    """That a cell generates something else than its baseline, and what `quality` found of that."""

    what: str
    verdict: str | None = None
    detail: str = ""


@dataclass(frozen=True)
class Standing:
    cell: CellSummary
    whole: Comparison | None
    """The speed of its whole requests, against the baseline's."""
    risk: Risk | None
    found: tuple[Objection, ...]
    """The gravest first, with those that the user's consent lifts."""
    allow_loss: bool

    @property
    def objections(self) -> list[Objection]:
        return [each for each in self.found if not (self.allow_loss and each.kind in CONSENT_LIFTS)]

    @property
    def speed(self) -> Comparison | None:
        """The main speed, or that of whole requests where arrivals set the pace or a running server hides it."""
        main = self.cell.main_speed.versus
        return self.whole or main if self.cell.cell.settings.rate else main or self.whole

    def answers_sooner(self, margin: float) -> bool:
        """It must clear the margin, so that this second way to win adds few wins that are chance."""
        whole = self.whole
        return bool(
            whole and whole.beyond(margin, "higher") and _noticeable(_seconds(self.cell), 1 / whole.ratio)
        )

    @property
    def loss(self) -> Objection | None:
        return next((each for each in self.found if each.kind in CONSENT_LIFTS), None)


def allowing_loss(run: Run) -> Run:
    return run.changed(matrix=run.manifest.matrix | {"allow_loss": True})


def standings(
    summary: Summary, known: Mapping[str, Risk | None] | None = None, allow_loss: bool = False
) -> dict[str, Standing]:
    """By cell id. `known` gives each cell's risk, for a study that has checked the quality in its own way."""
    whole, found = requests.speeds(summary.run), {}
    failed = {name: summary.run.outputs[name] for name in outcome.failed_checks(summary.run)}
    for cell in summary.cells:
        name = cell.cell.id
        risk = known[name] if known else _risk(summary.manifest, cell)
        objections = (
            _failure(cell, failed.get(name)),
            _unsound(cell, risk),
            _drafts_from_filler(summary, cell),
            Objection("limit", breach) if (breach := levels.breach(cell)) else None,
            _slower(cell, whole.get(name)),
            _loss(cell, risk),
        )
        found[name] = Standing(
            cell,
            whole.get(name),
            risk,
            tuple(filter(None, objections)),
            allow_loss or bool(summary.manifest.matrix.get("allow_loss")),
        )
    return found


def _risk(manifest: Manifest, cell: CellSummary) -> Risk | None:
    base = next((other for other in manifest.cells if other.id == cell.cell.baseline), None)
    if not base or not (what := risks.between(cell.cell.settings, base.settings, manifest.variables)):
        return None
    quality = cell.quality if cell.quality and cell.quality.found.baseline == base.id else None
    if quality and (quality.fault or risks.SAMPLER not in what):
        return Risk(words.listed(what), quality.verdict, quality.fault or "")
    return Risk(words.listed(what))


def _failure(cell: CellSummary, check: Output | None) -> Objection | None:
    """`check` is its output check, if it failed that."""
    if cell.failures:
        times = f"{len(cell.failures)} of {words.count(len(cell.measurements), 'time')}"
        return Objection("failed", f"it failed {times} ({_cause(cell.failures[-1].failure or NO_SPEED)})")
    served = [request for m in cell.measurements if m.sample for request in m.sample.requests]
    if lost := sum(request.failed for request in served):
        return Objection("failed", f"{lost:,} of its {words.count(len(served), 'request')} failed")
    if check:
        return Objection("failed", f"it failed in the output check ({_cause(check.unchecked or '')})")
    return None if cell.measurements else Objection("failed", "it was not measured")


def _cause(text: str) -> str:
    return " ".join(text.split()).rstrip(".")


def _unsound(cell: CellSummary, risk: Risk | None) -> Objection | None:
    if cell.cell.settings.forces_acceptance:
        return Objection("forced", "the acceptance of its drafts was forced")
    if cell.output.status == "garbage" or (cell.output.flagged and not risk):
        return Objection("output", f"its output is wrong: {cell.output.detail}")
    quality = cell.quality if cell.quality and cell.quality.found.baseline == cell.cell.baseline else None
    if quality and quality.fault and (not risk or quality.worst.kl is None):
        return Objection("output", f"its output is wrong: {quality.fault}")
    return Objection("loops", "its output loops") if cell.speed_misleads else None


def _drafts_from_filler(summary: Summary, cell: CellSummary) -> Objection | None:
    """Two builds that draft alike can be compared on any text. What drafting itself gains depends on the text."""
    settings = cell.cell.settings
    base = next((other for other in summary.cells if other.cell.id == cell.cell.baseline), None)
    if not (base and cell.drafts) or settings.prompts or _drafting(settings) == _drafting(base.cell.settings):
        return None
    return Objection("filler", "it drafted from filler, and only `prompts` can show what drafts gain")


def _drafting(settings: Settings) -> list[str]:
    given = [*map(" ".join, arguments.grouped(settings.args)), *labels.assignments(settings.env)]
    return sorted(
        text for text in given if re.match(r"--spec|-md |--?[\w-]*draft|LLAMA_ARG_\w*(SPEC|DRAFT)", text)
    )


def _slower(cell: CellSummary, whole: Comparison | None) -> Objection | None:
    """Longer answers keep a user waiting too, so the time as it was measured also counts."""
    measured = cell.metrics.get("request")
    times = []
    if measured and measured.versus and measured.verdict == "worse":
        times.append((measured.value, measured.versus.ratio))
    if whole and whole.verdict == "slower":
        times.append((_seconds(cell), 1 / whole.ratio))
    for seconds, ratio in times:
        if _noticeable(seconds, ratio):
            return Objection("slower", f"a whole request takes {words.times(ratio)} as long")
    return None


def _seconds(cell: CellSummary) -> float:
    """Of a whole request, with the prompt that is timed apart from it."""
    measured, settings, reading = cell.metrics.get("request"), cell.cell.settings, cell.prompt_speed.mean
    if not measured:
        return math.inf
    return measured.value + (settings.prompt / reading if reading and settings.turns == 1 else 0)


def _noticeable(seconds: float, ratio: float) -> bool:
    """`ratio` is that time over the baseline's."""
    return seconds * abs(1 - 1 / ratio) >= _LEAST_SECONDS


def _loss(cell: CellSummary, risk: Risk | None) -> Objection | None:
    if not risk:
        return None
    proven = risk.verdict in ("identical", "equivalent")
    if risk.verdict == "worse":
        return Objection("loss", f"with {risk.what} {risk.detail}")
    if cell.output.status == "differs":
        return Objection("loss", f"with {risk.what} {cell.output.detail}")
    if cell.output.status == "lossy" and not proven:
        return Objection("loss", cell.output.detail)
    return (
        None if proven else Objection("unproven", f"nothing shows that it keeps the quality with {risk.what}")
    )
