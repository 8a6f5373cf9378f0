"""Measures a search's settings on this machine.

The trials are a run of their own in search/. The run's manifest and measurements are those of the confirmation
alone, so that no report or statistic of it ever sees a trial.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkctl.measure import arguments
from forkctl.measure.drivers import server
from forkctl.measure.execute import schedule
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.models.header import read_header
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Measurement
from forkctl.stats import words
from forkctl.stats.quality import Quality
from forkctl.studies.quality import check, perplexity
from forkctl.studies.quality.sample import TextSample
from forkctl.studies.tune.need import values_of
from forkctl.studies.tune.record import Loss, Point, Trial, Tuning
from forkctl.studies.tune.session import SURE_ROUNDS

_DEFAULT_SLOTS = 4


class MachineLab:
    def __init__(self, folder: RunFolder, tuning: Tuning, lane: Lane) -> None:
        self._folder, self._tuning, self._lane = folder, tuning, lane
        self._worker = Worker(folder)
        self._sitting = uuid.uuid4().hex[:8]
        self.seed = folder.manifest.seed
        self._cells: dict[tuple[Point, int], Cell] = {}
        for trial in tuning.trials:
            self._trial_cell(trial.point, tuning.need.context)

    def clock(self) -> float:
        return time.monotonic()

    def save(self, tuning: Tuning) -> None:
        self._tuning = tuning
        tuning.save(self._folder.path)

    def usage(self, point: Point) -> str:
        return self._cell("", None, point, self._tuning.need.context).usage

    def trial(self, point: Point, round: int, timeout: float) -> Trial:
        began = self.clock()
        found = self._measure(self._trial_cell(point, self._tuning.need.context), round, timeout)
        sample, failure = None if found.failure else found.sample, found.failure
        if sample and sample.loops and sample.speculative:
            sample, failure = None, "its output loops, and its drafts profit from that"
        too_slow = not found.sample and found.seconds >= timeout
        return Trial(
            point=point,
            round=round,
            seconds=self.clock() - began,
            values=values_of(sample, self._tuning.base) if sample else {},
            failure="it was too slow for the search, or for the --budget" if too_slow else failure,
            too_slow=too_slow,
        )

    def loss(self, start: Point, point: Point, seconds: float) -> Loss:
        tuning, text = self._tuning, TextSample.read()
        (model,) = self._folder.manifest.models.values()
        (build,) = self._folder.manifest.builds.values()
        if model.synthetic or not (Path(build.bin_dir) / perplexity.PROGRAM).exists():
            return Loss(verdict="unchecked", detail=f"`quality` needs real weights and {perplexity.PROGRAM}")
        base, own = (self._trial_cell(each, tuning.need.context) for each in (start, point))
        cells = (base.model_copy(update={"baseline": None}), own.model_copy(update={"baseline": base.id}))
        header = read_header(Path(model.path))
        (group,) = check.grouped(
            cells, lambda cell: replace(self._worker.job(cell, self._lane), header=header)
        )
        if unused := [name for name in group[1].left_out if name not in group[0].left_out]:
            return Loss(
                verdict="unchecked", detail=f"`quality` cannot show the effect of {words.listed(unused)}"
            )
        # Two passes go token by token, and three in batches.
        usual, chunks = tuning.means(start), check.chunks_for(group, text)
        a_stream = usual.get("generation", 0) / tuning.base.concurrency
        expected = a_stream and 2.3 * chunks.context * chunks.count / a_stream + 5 * usual.get("load_time", 0)
        if expected > seconds:
            return Loss(verdict="unchecked", detail=f"`quality` would take {expected:.0f} s: raise --budget")
        folder = self._search_folder(max(seconds, 5))
        found = check.check(folder.changed(cells=cells), self._lane, text)
        quality, before = Quality(found[own.id]), Quality(found[base.id]).worst.perplexity
        if quality.verdict is None:
            return Loss(verdict="unchecked", detail=f"`quality` gave no verdict: {quality.gap}")
        score = quality.worst
        detail = (
            f"KL divergence {words.figure(score.kl, 2)}, where up to {words.figure(quality.limit, 2)} is rounding; "
            f"perplexity {words.figure(score.perplexity, 4)} against {words.figure(before, 4)}; "
            f"the same top token in {words.share(score.same_top)}; scored in a context of {chunks.context:,} tokens"
        )
        return Loss(verdict=quality.verdict, detail=detail)

    def with_less_context(self, point: Point, round: int, seconds: float) -> str | None:
        context, until = self._tuning.need.context, self.clock() + seconds
        least = self._worker.job(Cell(id="", settings=self._tuning.base), self._lane).context
        while context > least and self.clock() < until:
            cell = self._trial_cell(point, context := max(context // 2, least))
            if self._measure(cell, round, until - self.clock()).sample:
                return cell.usage
        return None

    def enter(self, finalists: Sequence[Point], rounds: int) -> None:
        context = self._tuning.need.context
        cells = [self._cell(f"c{n}", "c1" if n > 1 else None, p, context) for n, p in enumerate(finalists, 1)]
        matrix = self._folder.manifest.matrix | {"rounds": rounds}
        self._folder = self._folder.rewritten(cells=tuple(cells), rounds=rounds, matrix=matrix)

    def confirm(self, seconds: float) -> None:
        """The outputs are checked after the first rounds, so that a budget that runs out costs only rounds."""
        until, lanes = self.clock() + seconds, [self._lane]
        folder = self._folder.changed(matrix=self._within(max(seconds, 30)))
        schedule.measure(folder, lanes, rounds=range(min(folder.manifest.rounds, SURE_ROUNDS)))
        schedule.check_outputs(folder, self._lane)
        done = folder.read().measurements
        used = sum(measurement.seconds for measurement in done)
        a_round = used / len({measurement.round for measurement in done})
        budget = max(used + 0.95 * (until - self.clock()) - a_round, 1e-3)
        schedule.measure(folder.changed(budget_seconds=budget), lanes)

    def _within(self, timeout: float) -> dict[str, Any]:
        """The run's matrix, with no longer a limit for one measurement."""
        matrix = self._folder.manifest.matrix
        return matrix | {"timeout": min(timeout, matrix.get("timeout") or timeout)}

    def _measure(self, cell: Cell, round: int, timeout: float) -> Measurement:
        self._worker.folder = self._search_folder(timeout, round + 1)
        with self._lane.held(self._worker.cancel):
            return self._worker.measure(cell, round, self._lane, self._sitting)

    def _search_folder(self, timeout: float, rounds: int = 1) -> RunFolder:
        matrix = self._within(timeout)
        rounds = max([rounds, *(trial.round + 1 for trial in self._tuning.trials)])
        note = "These are the trials of a search. They are biased: its result is in the folder above."
        cells, path = tuple(self._cells.values()), self._folder.path / "search"
        path.mkdir(exist_ok=True)
        folder = RunFolder(path, self._folder.manifest)
        return folder.rewritten(cells=cells, matrix=matrix, rounds=rounds, notes=(note,))

    def _trial_cell(self, point: Point, context: int) -> Cell:
        if (point, context) not in self._cells:
            name = f"t{len(self._cells) + 1:03}"
            self._cells[point, context] = self._cell(name, "t001" if self._cells else None, point, context)
        return self._cells[point, context]

    def _cell(self, name: str, baseline: str | None, point: Point, context: int) -> Cell:
        base, choices = self._tuning.base, self._tuning.choices(point)
        args = (*base.args, *(word for choice in choices for word in choice.args))
        if context:
            slots = arguments.number(args, server.SLOTS) or (
                _DEFAULT_SLOTS if base.rate and base.concurrency == 1 else 1
            )
            args = ("-c", str(context * max(slots, base.concurrency)), *args)
        env = base.env | {key: value for choice in choices for key, value in choice.env.items()}
        cell = Cell(id=name, baseline=baseline, settings=base.model_copy(update={"args": args, "env": env}))
        job = self._worker.job(cell, self._lane)
        cell = cell.model_copy(update={"usage": server.usage(job)})
        return cell.model_copy(
            update={"usage": cell.usage_on(self._lane.visible_devices if job.expects_gpu else "")}
        )
