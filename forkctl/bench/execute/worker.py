"""Does a run's pieces of work, from its folder alone, so that a resumed run or a cluster job does the same."""

import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from forkctl.bench import drivers
from forkctl.bench.child import CellError
from forkctl.bench.execute import greedy, machine
from forkctl.bench.execute.lanes import Lane
from forkctl.bench.execute.meter import Meter
from forkctl.bench.job import Job
from forkctl.bench.target import Target
from forkctl.build.binaries import Build
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Measurement

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.cancel = threading.Event()
        self._prompts = folder.prompts()
        self._targets = {
            name: drivers.reach(name) or Target(Build.open(Path(facts.bin_dir), name))
            for name, facts in folder.manifest.builds.items()
        }

    def job(self, cell: Cell, lane: Lane, round: int = 0) -> Job:
        manifest, settings = self.folder.manifest, cell.settings
        model = manifest.models.get(settings.model)  # a running server's may be no file here
        return Job(
            settings,
            self._targets[settings.build],
            Path(model.path if model else settings.model),
            seed=manifest.seed,
            timeout=manifest.matrix.get("timeout"),
            env=lane.env,
            cancel=self.cancel,
            declared=manifest.variables,
            round=round,
            prompts=self._prompts.get(settings.prompts or "", ()),
        )

    def measure(self, cell: Cell, round: int, lane: Lane, sitting: str) -> Measurement:
        job = self.job(cell, lane, round)
        driver = drivers.of(job)
        command, log_name = driver.command(job), f"logs/{round:04}-{cell.id}.log"
        sample = failure = None
        with (
            machine.Monitor(lane.devices) as monitor,
            Meter(lane.devices if job.expects_gpu else ()) as meter,
        ):
            started, clock = time.time(), time.monotonic()
            try:
                with driver.session(job, self.folder.path / log_name) as session:
                    sample = driver.measure(replace(job, mark=meter.mark), session)
            except CellError as error:
                failure = error.message
                log.warning("Cell %s failed: %s (log: %s)", cell.id, failure, self.folder.path / log_name)
            seconds = time.monotonic() - clock
        measurement = Measurement(
            cell=cell.id,
            round=round,
            sitting=sitting,
            device=lane.name,
            started=started,
            seconds=seconds,
            command=tuple(command),
            log=log_name,
            sample=sample and sample.with_metrics(meter.metrics(sample.window)),
            failure=failure,
            conditions=monitor.conditions(),
        )
        self.folder.save(measurement)
        return measurement

    def check_output(self, cell: Cell, lane: Lane) -> None:
        log_file = self.folder.path / "logs" / f"output-{cell.id}.log"
        self.folder.save(greedy.decode(cell.id, self.job(cell, lane), log_file))
