"""Runs the fork against itself with every switch off, which leaves upstream's kernels and upstream's server."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.errors import ForkctlError
from forkctl.measure.execute import schedule
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell
from forkctl.stats.pairing import Comparison
from forkctl.stats.quality import Quality
from forkctl.stats.summary import CellSummary, Summary, summarize
from forkctl.studies.doctor import switches
from forkctl.studies.quality import check
from forkctl.studies.quality.sample import TextSample

_FIRST_ROUNDS, _SURE_ROUNDS = 3, 8
_FIRST_SECONDS = 20
"""After these no round begins. Most of a round is loading the model, so a large one gets fewer."""
_SLOWER = 0.97
"""A smaller loss is not worth a switch."""
_FAR_FASTER = 1.3
_USUAL_SLOTS, _MOST_STREAMS = 4, 32
_SCORING_SECONDS = 3
_CONTEXTS = (128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Work:
    name: str
    metric: str
    streams: int


def works_for(slots: int | None) -> list[Work]:
    """Several streams fill the slots that the user has asked for, since other kernels serve larger batches."""
    streams = min(slots or _USUAL_SLOTS, _MOST_STREAMS)
    several = [Work(f"{streams} streams", "generation", streams)] if streams > 1 else []
    return [Work("prompts", "prompt", 1), Work("one stream", "generation", 1), *several]


@dataclass(frozen=True)
class Timing:
    work: Work
    upstream: float
    fork: float
    versus: Comparison

    @property
    def slower(self) -> bool:
        return self.versus.verdict == "slower" and self.versus.ratio < _SLOWER

    @property
    def looks_faster(self) -> bool:
        """Without a verdict, if every round gained more than a run of so few could owe to noise."""
        return self.versus.verdict == "faster" or min(self.versus.pairs, default=0) > _FAR_FASTER


@dataclass(frozen=True)
class Result:
    summary: Summary
    """Of the first run."""
    timings: tuple[Timing, ...]
    fault: str | None
    """Why the fork is wrong, if it is."""
    quality: Quality | None

    @property
    def slow(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.slower]


@dataclass(frozen=True)
class Exam:
    order: Order
    """Its `output` is the first run's folder, and later runs lie in that."""
    off: Mapping[str, str]
    own: Mapping[str, str]
    """The variables that `serve` would set."""
    works: Collection[Work]

    def first(self) -> Result:
        """What looks slower is timed again in fresh rounds, so that noise cannot turn a fast path off."""
        brief = replace(self, order=self.order.with_defaults(budget=_FIRST_SECONDS))
        summary = brief._run("", {}, self.works, _FIRST_ROUNDS, with_outputs=True)
        timings = _timings(summary, self.works)
        suspects = [timing.work for timing in timings.values() if timing.versus.ratio < _SLOWER]
        if suspects and not _fault(summary):
            timings |= _timings(self._run("again", {}, suspects, _SURE_ROUNDS, with_outputs=False), suspects)
        return Result(summary, tuple(timings.values()), _fault(summary), _quality(summary))

    def cure(self, found: Result) -> dict[str, str]:
        works = self.works if found.fault else [timing.work for timing in found.slow]

        def cures(trial: dict[str, str]) -> bool:
            name = f"cure-{len(list(found.summary.run.path.glob('cure-*'))) + 1}"
            summary = self._run(name, trial, works, 1 if found.fault else _FIRST_ROUNDS, bool(found.fault))
            timings = _timings(summary, works)
            # Nearer to upstream's speed than to the fork's.
            return not _fault(summary) and all(
                timings[slow.work].versus.ratio > math.sqrt(slow.versus.ratio)
                for slow in (() if found.fault else found.slow)
            )

        return switches.fewest(self.off, cures)

    def _run(
        self, name: str, trial: Mapping[str, str], works: Collection[Work], rounds: int, with_outputs: bool
    ) -> Summary:
        assert self.order.output
        keys = {"concurrency": sorted({work.streams for work in works}), "rounds": rounds}
        order = replace(self.order, output=self.order.output / name).with_defaults(**keys)

        def create(path: Path) -> RunFolder:
            folder = order.experiment().create(path, order.command)
            sides = [(cell, side) for cell in folder.manifest.cells for side in (self.off, trial)]
            return folder.rewritten(cells=tuple(self._cell(n, *side) for n, side in enumerate(sides, 1)))

        def work(folder: RunFolder, lanes: list[Lane]) -> None:
            schedule.measure(folder, lanes)
            summary = summarize(folder.read(), token_times=False)
            if failed := next((c for c in summary.cells if c.is_baseline and c.status != "ok"), None):
                raise ForkctlError(
                    f"The model does not run on upstream's kernels either: {failed.reason}",
                    f"Check the flags, and that the model fits. The logs are in {folder.path}/logs.",
                )
            if with_outputs:
                schedule.check_outputs(folder, lanes[0])
                seconds_worth = _SCORING_SECONDS * (summary.cells[0].speed.mean or 0)
                context = max(n for n in _CONTEXTS if n <= max(seconds_worth, _CONTEXTS[0]))
                check.check(folder, lanes[0], TextSample.read(None, context, 1))

        return summarize(fill(order, name="doctor", create=create, work=work, resume=None), token_times=False)

    def _cell(self, number: int, planned: Cell, env: Mapping[str, str]) -> Cell:
        """The odd ones are the baselines."""
        settings = planned.settings.model_copy(update={"env": {**self.own, **env}})
        baseline = None if number % 2 else f"c{number - 1}"
        return Cell(id=f"c{number}", settings=settings, baseline=baseline, skipped=planned.skipped)


def forks_cells(summary: Summary) -> list[CellSummary]:
    return [cell for cell in summary.cells if not cell.is_baseline]


def _timings(summary: Summary, works: Collection[Work]) -> dict[Work, Timing]:
    groups = {group.workload.concurrency: group.cells for group in summary.groups}
    found = {}
    for work in works:
        upstream, fork = (cell.metrics.get(work.metric) for cell in groups[work.streams])
        if upstream and fork and fork.versus:
            found[work] = Timing(work, upstream.value, fork.value, fork.versus)
    return found


def _quality(summary: Summary) -> Quality | None:
    """The report says how far into the context the scores go, so a pad beyond that withholds no verdict."""
    quality = forks_cells(summary)[0].quality
    return Quality(quality.found.model_copy(update={"uncovered": ()})) if quality else None


def _fault(summary: Summary) -> str | None:
    """In words that hold no path, since they are shared."""
    for cell in forks_cells(summary):
        if cell.failures:
            return "its server fails"
        if cell.output.flagged:
            return cell.output.detail
    quality, baseline = _quality(summary), summary.cells[0].quality
    if quality and quality.found.failure and baseline and baseline.verdict in ("identical", "equivalent"):
        return "it fails to score a text"
    return quality.fault if quality else None
