"""Scores every cell of a run against its baseline, and measures what harmless changes do to that baseline."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl import progress
from forkctl.errors import InputError
from forkctl.measure.child import CellError
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.measure.job import Job
from forkctl.measure.target import Target
from forkctl.models.header import read_header
from forkctl.runs.folder import RunFolder
from forkctl.runs.quality import Divergence
from forkctl.runs.record import Cell
from forkctl.stats import risks
from forkctl.stats.quality import Quality
from forkctl.studies.quality import perplexity, reach
from forkctl.studies.quality.dump import Dump
from forkctl.studies.quality.sample import Chunks, TextSample

log = logging.getLogger(__name__)

PASSES = {"decode": perplexity.TOKEN_BY_TOKEN, "batch": ()}


def require_program(targets: Mapping[str, Target]) -> None:
    """Refuses builds that cannot be scored, before any is compiled."""
    for name, target in targets.items():
        if target.driver:
            raise InputError(
                f"{name} is a running server, and `quality` needs llama-perplexity.",
                "Name a build of the same program instead.",
            )
        planned = target.recipe and {perplexity.PROGRAM, "all"}.intersection(target.recipe.targets)
        if not planned and not (target.build.bin_dir / perplexity.PROGRAM).exists():
            raise InputError(
                f"The build {name} has no {perplexity.PROGRAM}.",
                f"Build it again with {perplexity.PROGRAM} among its targets, as it is by default.",
            )


def check(folder: RunFolder, lane: Lane, sample: TextSample) -> dict[str, Divergence]:
    """Gives a `Divergence` for each cell, and saves it unless it would replace a verdict with none.

    Cells that compute alike, as those of two depths do, are scored once.
    """
    worker, stored, found = Worker(folder), folder.read().divergences, {}
    jobs = {cell.id: worker.job(cell, lane) for cell in folder.manifest.cells if not cell.skipped}
    require_program({job.settings.build: job.target for job in jobs.values()})
    headers = {model: read_header(model) for model in {job.model for job in jobs.values()}}
    groups = grouped(
        folder.manifest.cells, lambda cell: replace(jobs[cell.id], header=headers[jobs[cell.id].model])
    )
    total = sum(len(PASSES) * len({case.key for case in group}) + 1 for group in groups)
    with (
        progress.task("Scoring the text") as update,
        lane.held(worker.cancel),
        tempfile.TemporaryDirectory(prefix="forkctl-") as scratch,
    ):
        scorer = _Scorer(folder, Path(scratch), lambda done, cell: update(done, total, cell))
        for group in groups:
            for new in scorer.score(group, chunks_for(group, sample)):
                old, found[new.cell] = stored.get(new.cell), new
                if Quality(new).verdict or not (old and Quality(old).verdict):
                    folder.save(new)
    return found


def grouped(cells: Sequence[Cell], job_of: Callable[[Cell], Job]) -> list[list["Case"]]:
    """Those that are held against the same probabilities. Each group begins with a baseline."""
    cases = {
        cell.id: Case(cell, *perplexity.without_serving(job_of(cell))) for cell in cells if not cell.skipped
    }
    groups: dict[Hashable, list[Case]] = defaultdict(list)
    for case in sorted(cases.values(), key=lambda case: bool(case.cell.baseline)):
        groups[cases[case.cell.baseline or case.cell.id].key].append(case)
    return list(groups.values())


def chunks_for(group: Sequence["Case"], sample: TextSample) -> Chunks:
    return sample.cut(reach.context([case.job for case in group]))


@dataclass(frozen=True)
class Case:
    cell: Cell
    job: Job
    left_out: tuple[str, ...]

    @property
    def key(self) -> Hashable:
        settings = self.job.settings
        return settings.model, settings.build, tuple(sorted(settings.env.items())), settings.args


def _uncovered(case: Case, base: Case, found: Divergence) -> tuple[str, ...]:
    own, theirs = case.cell.settings, base.cell.settings
    names = [*risks.other_samplers(own, theirs), *reach.out_of_reach(case.job, base.job, found.context)]
    # With identical scores, such variables act somewhere else than in the model.
    if all(score.identical for score in found.scores.values()):
        names += risks.lossy_variables(own, theirs, case.job.declared)
    return tuple(names)


class _Scorer:
    def __init__(self, folder: RunFolder, scratch: Path, report: Callable[[int, str], None]) -> None:
        self._folder = folder
        self._scratch = scratch
        self._report = report
        self._runs = 0

    def score(self, group: Sequence[Case], sample: Chunks) -> Iterator[Divergence]:
        baseline, self._sample = group[0], sample
        (self._scratch / "text").write_text(sample.text, encoding="utf-8")
        blank = Divergence(cell="", baseline="", text=sample.name, context=sample.context)
        reference: dict[str, Dump] = {}
        try:
            reference = {name: self._run(baseline, name, flags, name) for name, flags in PASSES.items()}
        except CellError as error:
            results = {baseline.key: blank.model_copy(update={"failure": error.message})}
        else:
            sizes = {
                "tokens": len(reference["batch"].codes),
                "yardsticks": self._yardsticks(baseline, reference),
            }
            blank = blank.model_copy(update=sizes)
            scores = {name: dump.against(dump) for name, dump in reference.items()}
            results = {baseline.key: blank.model_copy(update={"scores": scores})}
        cases = {case.cell.id: case for case in group}
        for case in group:
            if case.key not in results:
                results[case.key] = blank.model_copy(update=self._against(case, reference))
            result, base = results[case.key], cases[case.cell.baseline or case.cell.id]
            own = {"cell": case.cell.id, "baseline": base.cell.id, "left_out": case.left_out}
            yield result.model_copy(update=own | {"uncovered": _uncovered(case, base, result)})

    def _against(self, case: Case, reference: Mapping[str, Dump]) -> dict[str, object]:
        if not reference or not all(dump.finite for dump in reference.values()):
            return {"failure": "the baseline has no sound probabilities"}
        try:
            scores = {
                name: self._run(case, name, flags).against(reference[name]) for name, flags in PASSES.items()
            }
        except CellError as error:
            return {"failure": error.message}
        return {"scores": scores}

    def _yardsticks(self, baseline: Case, reference: Mapping[str, Dump]) -> dict[str, float]:
        found = {"batch size": reference["decode"].against(reference["batch"]).kl}
        try:
            other = self._run(baseline, "attention", perplexity.other_attention(baseline.job))
            found["flash attention"] = other.against(reference["batch"]).kl
        except CellError as error:  # a quantised V cache needs flash attention
            log.info("Flash attention is no yardstick for cell %s: %s", baseline.cell.id, error.message)
        return {name: kl for name, kl in found.items() if kl is not None}

    def _run(self, case: Case, name: str, flags: Sequence[str], keep_as: str = "latest") -> Dump:
        log_name = f"logs/quality-{case.cell.id}-{name}.log"
        text, dump = self._scratch / "text", self._scratch / keep_as
        self._report(self._runs, case.cell.id)
        self._runs += 1
        try:
            return perplexity.run(case.job, self._sample, text, dump, self._folder.path / log_name, flags)
        except CellError as error:
            raise CellError(f"{error.message} (log: {log_name})") from None
