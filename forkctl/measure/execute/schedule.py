"""Decides what is measured next: shuffled rounds, until they are done, settled or out of time."""

import collections
import logging
import random
import re
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace

from forkctl import progress
from forkctl.measure.execute import greedy
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.runs.folder import Run, RunFolder
from forkctl.runs.record import Cell, Measurement, Output

log = logging.getLogger(__name__)

Unsettled = Callable[[Run], set[str]]
"""The cells that `rounds: auto` should go on measuring. It comes from the statistics, a layer above."""

_LEAST_AUTO_ROUNDS = 3


class Schedule:
    def __init__(self, run: Run, unsettled: Unsettled | None = None) -> None:
        self._run = run
        self._unsettled = unsettled
        self.measurements: list[Measurement] = []
        self._done: set[tuple[int, str]] = set()
        self._failures = collections.Counter[tuple[str, str]]()
        self._given_up: set[str] = set()
        for measurement in run.measurements:
            self.add(measurement)

    def add(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        self._done.add((measurement.round, measurement.cell))
        if measurement.failure and not measurement.sample:
            way = (measurement.cell, re.sub(r"0x\w+|[\d.]+", "", measurement.failure))
            self._failures[way] += 1
            if self._failures[way] == 2:
                self._given_up.add(measurement.cell)

    def wants(self, round: int, cell: Cell) -> bool:
        return not cell.skipped and cell.id not in self._given_up and (round, cell.id) not in self._done

    def cells(self, round: int) -> list[Cell]:
        """What is left of a round, in its order."""
        manifest = self._run.manifest
        order = list(manifest.cells)
        random.Random(f"{manifest.seed}:{round}").shuffle(order)
        # A workload's cells stay together: the closer in time two measurements are, the more drift they share.
        workloads = {
            workload: i for i, workload in enumerate(dict.fromkeys(c.settings.workload for c in order))
        }
        order.sort(key=lambda cell: workloads[cell.settings.workload])
        order = [cell for cell in order if self.wants(round, cell)]
        if not (order and manifest.auto and self._unsettled and round >= _LEAST_AUTO_ROUNDS):
            return order
        earlier = tuple(m for m in self.measurements if m.round < round)
        unsettled = self._unsettled(replace(self._run, measurements=earlier))
        return [cell for cell in order if cell.id in unsettled]

    def out_of_time(self, round: int, lanes: int) -> bool:
        """A round that has begun is finished, so that its measurements have their pairs."""
        budget = self._run.manifest.budget_seconds
        begun = any(m.round == round for m in self.measurements)
        return bool(budget and not begun and sum(m.seconds for m in self.measurements) / lanes >= budget)

    def expected(self, round: int, cells: int, lanes: int) -> float:
        """How many measurements the run will have in the end, if `cells` remain in each round from here."""
        manifest, done = self._run.manifest, len(self.measurements)
        total: float = sum(m.round < round for m in self.measurements) + cells * (manifest.rounds - round)
        if manifest.budget_seconds and done:
            total = min(
                total, manifest.budget_seconds * lanes * done / sum(m.seconds for m in self.measurements)
            )
        return max(total, done)


def measure(
    folder: RunFolder,
    lanes: Sequence[Lane],
    unsettled: Unsettled | None = None,
    rounds: Sequence[int] | None = None,
) -> None:
    """Does what is missing of `rounds`, by default all. Each lane takes whole rounds."""
    schedule, worker = Schedule(folder.read(), unsettled), Worker(folder)
    numbers = iter(range(folder.manifest.rounds) if rounds is None else rounds)
    guard, resumed_at = threading.Lock(), len(schedule.measurements)

    def next_round() -> tuple[int, list[Cell]] | None:
        with guard:
            for round in numbers:
                if cells := schedule.cells(round):
                    if not schedule.out_of_time(round, len(lanes)):
                        return round, cells
                    log.info("The time budget is spent after %d rounds.", round)
                    break
        return None

    def work(lane: Lane, update: progress.Update) -> None:
        sitting = uuid.uuid4().hex[:8]
        while taken := next_round():
            round, cells = taken
            with lane.held(worker.cancel):
                for cell in cells:
                    if schedule.wants(round, cell):
                        measurement = worker.measure(cell, round, lane, sitting)
                        with guard:
                            schedule.add(measurement)
                            size = len(cells) + sum(
                                m.round == round for m in schedule.measurements[:resumed_at]
                            )
                            total = schedule.expected(round, size, len(lanes))
                        update(
                            len(schedule.measurements) - resumed_at, total - resumed_at, f"round {round + 1}"
                        )

    with progress.task("Measuring") as update, ThreadPoolExecutor(len(lanes)) as pool:
        try:
            finished, _ = wait(
                [pool.submit(work, lane, update) for lane in lanes], return_when=FIRST_EXCEPTION
            )
            for future in finished:
                future.result()
        finally:
            worker.cancel.set()


def unchecked_cells(run: Run) -> list[Cell]:
    if run.manifest.matrix.get("check_output") is False:
        return []
    working = {m.cell for m in run.measurements if m.sample}
    return [cell for cell in run.manifest.cells if cell.id in working and cell.id not in run.outputs]


def check_outputs(folder: RunFolder, lane: Lane) -> None:
    """Cells of other workloads that come to the same check, as those of two loads do, share its output."""
    cells, worker = unchecked_cells(folder.read()), Worker(folder)
    if not cells:
        return
    done: dict[tuple[str, int], Output] = {}
    with progress.task("Checking the outputs") as update, lane.held(worker.cancel):
        for number, cell in enumerate(cells, 1):
            # Identical cells are there to be compared with each other.
            twins = [other.id for other in folder.manifest.cells if other.settings == cell.settings]
            key = greedy.settings_for(cell.settings).model_dump_json(), twins.index(cell.id)
            if key in done:
                folder.save(done[key].model_copy(update={"cell": cell.id}))
            else:
                done[key] = worker.check_output(cell, lane)
            update(number, len(cells), "")


def complete(folder: RunFolder, lanes: Sequence[Lane], unsettled: Unsettled) -> None:
    """The timed rounds, and then the check of the outputs."""
    measure(folder, lanes, unsettled)
    check_outputs(folder, lanes[0])
