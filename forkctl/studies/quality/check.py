"""Scores every cell of a run against its baseline, and measures what harmless changes do to that baseline."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl import progress
from forkctl.errors import InputError
from forkctl.measure.child import CellError
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.measure.job import Job
from forkctl.measure.target import Target
from forkctl.runs.folder import RunFolder
from forkctl.runs.quality import Divergence
from forkctl.runs.record import Cell
from forkctl.studies.quality import perplexity
from forkctl.studies.quality.dump import Dump
from forkctl.studies.quality.sample import TextSample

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


def check(folder: RunFolder, lane: Lane, sample: TextSample) -> None:
    """Saves a `Divergence` for each cell. Cells that compute alike, as those of two depths do, are scored once."""
    worker = Worker(folder)
    cells = {cell.id: cell for cell in folder.manifest.cells if not cell.skipped}
    cases = {
        name: _Case(cell, *perplexity.without_serving(worker.job(cell, lane))) for name, cell in cells.items()
    }
    require_program({case.cell.settings.build: case.job.target for case in cases.values()})
    groups: dict[Hashable, list[_Case]] = defaultdict(list)
    for case in cases.values():
        groups[cases[case.cell.baseline or case.cell.id].key].append(case)
    total = sum(len(PASSES) * len({case.key for case in group}) + 1 for group in groups.values())
    with (
        progress.task("Scoring the text") as update,
        lane.held(worker.cancel),
        tempfile.TemporaryDirectory(prefix="forkctl-") as scratch,
    ):
        scorer = _Scorer(folder, sample, Path(scratch), lambda done, cell: update(done, total, cell))
        for group in groups.values():
            scorer.score(cases[group[0].cell.baseline or group[0].cell.id], group)


@dataclass(frozen=True)
class _Case:
    cell: Cell
    job: Job
    left_out: tuple[str, ...]

    @property
    def key(self) -> Hashable:
        settings = self.job.settings
        return settings.model, settings.build, tuple(sorted(settings.env.items())), settings.args


class _Scorer:
    def __init__(
        self, folder: RunFolder, sample: TextSample, scratch: Path, report: Callable[[int, str], None]
    ) -> None:
        self._folder = folder
        self._sample = sample
        self._scratch = scratch
        self._report = report
        self._runs = 0
        (scratch / "text").write_text(sample.text, encoding="utf-8")

    def score(self, baseline: _Case, group: Sequence[_Case]) -> None:
        """`group` holds the baseline too."""
        blank = Divergence(cell="", baseline="", text=self._sample.name, context=self._sample.context)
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
        for case in group:
            if case.key not in results:
                results[case.key] = blank.model_copy(update=self._against(case, reference))
            own = {
                "cell": case.cell.id,
                "baseline": case.cell.baseline or case.cell.id,
                "left_out": case.left_out,
            }
            self._folder.save(results[case.key].model_copy(update=own))

    def _against(self, case: _Case, reference: Mapping[str, Dump]) -> dict[str, object]:
        if not reference or not all(dump.finite for dump in reference.values()):
            return {"failure": "the baseline has no sound probabilities"}
        try:
            scores = {
                name: self._run(case, name, flags).against(reference[name]) for name, flags in PASSES.items()
            }
        except CellError as error:
            return {"failure": error.message}
        return {"scores": scores}

    def _yardsticks(self, baseline: _Case, reference: Mapping[str, Dump]) -> dict[str, float]:
        found = {"batch size": reference["decode"].against(reference["batch"]).kl}
        try:
            other = self._run(baseline, "attention", perplexity.other_attention(baseline.job))
            found["flash attention"] = other.against(reference["batch"]).kl
        except CellError as error:  # a quantised V cache needs flash attention
            log.info("Flash attention is no yardstick for cell %s: %s", baseline.cell.id, error.message)
        return {name: kl for name, kl in found.items() if kl is not None}

    def _run(self, case: _Case, name: str, flags: Sequence[str], keep_as: str = "latest") -> Dump:
        log_name = f"logs/quality-{case.cell.id}-{name}.log"
        text, dump = self._scratch / "text", self._scratch / keep_as
        self._report(self._runs, case.cell.id)
        self._runs += 1
        try:
            return perplexity.run(case.job, self._sample, text, dump, self._folder.path / log_name, flags)
        except CellError as error:
            raise CellError(f"{error.message} (log: {log_name})") from None
