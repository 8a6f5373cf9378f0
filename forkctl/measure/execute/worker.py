"""Does a run's pieces of work, from its folder alone, so that a resumed run or a cluster job does the same."""

import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from forkctl.builds.binaries import Build
from forkctl.measure import arguments, drivers
from forkctl.measure.child import CellError
from forkctl.measure.drivers import server
from forkctl.measure.execute import greedy, machine, pauses, vetting
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.meter import Meter
from forkctl.measure.job import Job
from forkctl.measure.target import Target
from forkctl.measure.traffic import files
from forkctl.runs import served
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Measurement, Output, Sample

log = logging.getLogger(__name__)

_ATTEMPTS_TO_OVERLAP = 3


class Worker:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.cancel = threading.Event()
        self._prompts = files.of_run(folder)
        self._targets = {
            name: drivers.reach(name, folder.manifest.builds) or Target(Build.open(Path(facts.bin_dir), name))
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
            traffic=self._prompts.get(settings.prompts or ""),
        )

    def measure(self, cell: Cell, round: int, lane: Lane, sitting: str) -> Measurement:
        for _ in range(_ATTEMPTS_TO_OVERLAP):
            measurement, whole = pauses.unbroken(
                lambda: self._attempt(cell, round, lane, sitting), f"the measurement of cell {cell.id}"
            )
            if drivers.NEVER_TOGETHER not in (measurement.failure or ""):
                break
        if not whole:
            failure = "forkctl was paused in every attempt, so the times would be wrong"
            measurement = measurement.model_copy(update={"sample": None, "failure": failure})
        if measurement.failure:
            log_file = self.folder.path / measurement.log
            log.warning("Cell %s failed: %s (log: %s)", cell.id, measurement.failure, log_file)
        self.folder.save(measurement)
        return measurement

    def _attempt(self, cell: Cell, round: int, lane: Lane, sitting: str) -> Measurement:
        job = self.job(cell, lane, round)
        driver = drivers.of(job)
        command, log_name = driver.command(job), f"logs/{round:04}-{cell.id}.log"
        sample = failure = None
        monitor, meter = machine.Monitor(lane.devices), Meter(lane.devices if job.expects_gpu else ())
        with monitor.watching(), meter.watching():
            started, clock = time.time(), time.monotonic()
            try:
                with driver.session(job, self.folder.path / log_name) as session, vetting.reading():
                    found = driver.measure(replace(job, mark=meter.mark), session)
                    sample = vetting.vetted(found, job.settings, time.monotonic() - clock)
                    failure = sample.failure
            except CellError as error:
                sample, failure = None, error.message
            seconds = time.monotonic() - clock
        return Measurement(
            cell=cell.id,
            round=round,
            sitting=sitting,
            device=lane.name,
            visible_devices=lane.visible_devices if job.expects_gpu else "",
            started=started,
            seconds=seconds,
            command=tuple(word.encode(errors="backslashreplace").decode() for word in command),
            log=log_name,
            sample=sample and sample.with_metrics(meter.metrics(sample.window) | _goodput(sample, job)),
            failure=failure,
            conditions=monitor.conditions(),
        )

    def check_output(self, cell: Cell, lane: Lane) -> Output:
        job, log_file = self.job(cell, lane), self.folder.path / "logs" / f"output-{cell.id}.log"
        output, _ = pauses.unbroken(lambda: _decode(cell, job, log_file), f"the output of cell {cell.id}")
        if output.failed:
            log.warning("Cell %s has no output to check: %s (log: %s)", cell.id, output.unchecked, log_file)
        self.folder.save(output)
        return output


def _goodput(sample: Sample, job: Job) -> dict[str, float | None]:
    if not sample.window:
        return {}
    return {
        "goodput": served.goodput(
            sample.requests, job.settings.limits, sample.window.ended - sample.window.began
        )
    }


def _decode(cell: Cell, job: Job, log_file: Path) -> Output:
    try:
        with vetting.reading():
            output = greedy.decode(cell.id, job, log_file)
            Output.model_validate_json(output.model_dump_json())
    except CellError as error:
        output = Output(cell=cell.id, unchecked=error.message)
    return output.model_copy(update={"failed": bool(output.unchecked) and _must_pass_check(job)})


def _must_pass_check(job: Job) -> bool:
    """False where the check stands in for another program, or asks what the cell's settings rule out."""
    context, slots = (arguments.number(job.settings.args, flags) for flags in (server.CONTEXT, server.SLOTS))
    has_room = (context or 0) >= (slots or 1) * greedy.context_needed(job)
    return (
        drivers.of(job).PROGRAM == server.PROGRAM
        and not (job.target.driver or job.target.is_ik)
        and job.ignores_eos
        and (has_room or not job.sets(server.CONTEXT, "LLAMA_ARG_CTX_SIZE"))
    )
