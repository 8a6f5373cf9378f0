"""Searches for each cell's highest load, and confirms it. Every step is stored, so a search can be resumed."""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace

from forkctl import progress
from forkctl.measure import drivers
from forkctl.measure.execute import schedule
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.runs import outcome
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Measurement
from forkctl.stats import levels, verdicts
from forkctl.stats.summary import CellSummary, Summary, summarize
from forkctl.studies.capacity import record, search

_FIRST_TRIAL_ROUND = 5000  # so that the confirmation has other seeds, arrivals and prompts
_TRIALS = "These are the trials of a search. They are biased: its result is in the folder above."


def complete(folder: RunFolder, lanes: Sequence[Lane]) -> None:
    compared = record.compared(folder.manifest)
    alone = RunFolder(folder.path, folder.manifest.model_copy(update={"cells": compared}))
    schedule.complete(alone, lanes, verdicts.unsettled_cells)
    lab = _Lab(folder, lanes)
    able = [c for c in summarize(alone.read(), token_times=False).cells if not record.fault(c, False)]
    with progress.task("Searching for the highest load") as update:
        loads = {}
        for done, cell in enumerate(able):
            update(done, len(able), cell.label)
            loads[cell.cell.id] = lab.estimate(cell)
    for tries in range(1, search.MOST_CONFIRMATIONS + 1):
        open_ = {name: load for name, load in loads.items() if load and (lab.is_rate or load > 1)}
        loads = {name: search.lower(open_[name], lab.is_rate, tries) for name in lab.confirm(open_)}


def problems(summary: Summary) -> list[str]:
    """A cell may well fail under a load that it does not hold."""
    alone = tuple(m for m in summary.run.measurements if record.AT not in m.cell)
    found = outcome.failures(replace(summary.run, measurements=alone))
    if not any(capacity.load for capacity in record.capacities(summary)):
        found.append("No cell stays within the limits at any load.")
    return found


def with_usage(folder: RunFolder, cell: Cell) -> Cell:
    job = Worker(folder).job(cell, Lane())
    return cell.model_copy(update={"usage": drivers.of(job).usage(job)})


class _Lab:
    def __init__(self, folder: RunFolder, lanes: Sequence[Lane]) -> None:
        self._folder, self._lanes, self._sitting = folder, lanes, uuid.uuid4().hex[:8]
        self._cells = {cell.id: cell for cell in record.compared(folder.manifest)}
        self._back_to_back: dict[str, float] = {}
        self.is_rate = record.axis_of(folder.manifest) == "rate"
        (folder.path / "trials").mkdir(exist_ok=True)
        trials = folder.manifest.model_copy(
            update={"cells": (), "notes": (_TRIALS,), "matrix": self._fixed()}
        )
        self._worker = Worker(folder)
        self._worker.folder = RunFolder(folder.path / "trials", trials)
        self._tried = {m.cell: m for m in self._worker.folder.read().measurements}

    def _fixed(self) -> dict[str, object]:
        return {key: value for key, value in self._folder.manifest.matrix.items() if value != ["auto"]}

    def estimate(self, alone: CellSummary) -> float | None:
        numbers = itertools.count()

        def holds(load: float, requests: int) -> bool:
            found = self._trial(alone.cell, load, requests, next(numbers))
            if found.failure or not found.sample:
                return False
            behind = self.is_rate and search.falls_behind([found.sample.requests])
            return not behind and not levels.broken(alone.cell.settings.limits, found.metrics)

        if not self.is_rate:
            return search.users(holds)
        windows = [m.sample.window for m in alone.measurements if m.sample and m.sample.window]
        served = len(windows) * self._worker.job(alone.cell, self._lanes[0]).conversations
        self._back_to_back[alone.cell.id] = served / sum(window.ended - window.began for window in windows)
        return search.rate(holds, self._back_to_back[alone.cell.id])

    def confirm(self, loads: dict[str, float]) -> list[str]:
        """Measures the cells at their loads, in shared rounds, and names those that do not hold them."""
        if not loads:
            return []
        known, added = {cell.id for cell in self._folder.manifest.cells}, []
        names = {name: f"{name}{record.AT}{load:g}" for name, load in loads.items()}
        for name, load in loads.items():
            cell = self._cells[name]
            requests = (
                search.arrivals_for(load, self._back_to_back[name])
                if self.is_rate
                else search.requests_for(load)
            )
            baseline = names[cell.baseline] if cell.baseline and loads.get(cell.baseline) == load else None
            if names[name] not in known:
                added.append(
                    self._at(cell, load, requests).model_copy(
                        update={"id": names[name], "baseline": baseline}
                    )
                )
        stored = RunFolder.open(self._folder.path)  # without the paths that resuming found
        stored.rewritten(cells=(*stored.manifest.cells, *added))
        manifest = self._folder.manifest.model_copy(update={"cells": (*self._folder.manifest.cells, *added)})
        self._folder = RunFolder(stored.path, manifest)
        schedule.measure(self._folder, self._lanes, verdicts.unsettled_cells)
        found = {cell.cell.id: cell for cell in summarize(self._folder.read(), token_times=False).cells}
        return [name for name in loads if record.fault(found[names[name]], self.is_rate)]

    def _trial(self, alone: Cell, load: float, requests: int, number: int) -> Measurement:
        cell = self._at(alone, load, requests)
        cell = cell.model_copy(
            update={"id": f"{alone.id}-{number + 1:02}{record.AT}{load:g}", "baseline": None}
        )
        folder, lane = self._worker.folder, self._lanes[0]
        self._worker.folder = folder.rewritten(cells=(*folder.manifest.cells, cell))
        if cell.id in self._tried:
            return self._tried[cell.id]
        with lane.held(self._worker.cancel):
            return self._worker.measure(cell, _FIRST_TRIAL_ROUND + number, lane, self._sitting)

    def _at(self, alone: Cell, load: float, requests: int) -> Cell:
        """The user's `requests` wins."""
        job = self._worker.job(alone, self._lanes[0])
        changes = {"rate": load} if self.is_rate else {"concurrency": int(load)}
        conversations = alone.settings.requests or math.ceil(requests / job.requests_a_conversation)
        job = replace(job, settings=alone.settings.model_copy(update=changes | {"requests": conversations}))
        return alone.model_copy(update={"settings": job.settings, "usage": drivers.of(job).usage(job)})
