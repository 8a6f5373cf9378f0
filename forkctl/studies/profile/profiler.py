"""Profiles each cell of a run, in processes of its own."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkctl import progress
from forkctl.errors import InputError
from forkctl.measure import drivers
from forkctl.measure.child import CellError
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.measure.job import Job
from forkctl.models.header import read_header
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Kernel, Profile, Sample
from forkctl.studies.profile import tracer
from forkctl.studies.profile.trace import Trace
from forkctl.studies.profile.traffic import bytes_moved

log = logging.getLogger(__name__)

_KERNEL_PASS_TOKENS = 128
_KERNELS_KEPT = 12


def find_nsys() -> str:
    path = shutil.which("nsys")
    if path is None:
        raise InputError(
            "--nsys needs Nsight Systems' `nsys` on the PATH.", "Install it, or leave --nsys out."
        )
    return path


def profile(folder: RunFolder, chosen: Sequence[Cell], lane: Lane, nsys: str | None = None) -> None:
    """Does the cells that have no profile yet."""
    worker = Worker(folder)
    done = {name for name, made in folder.read().profiles.items() if not made.failure}
    cells = [cell for cell in chosen if not cell.skipped and (nsys or cell.id not in done)]
    with progress.task("Profiling") as update, lane.held(worker.cancel):
        for number, cell in enumerate(cells, 1):
            job = worker.job(cell, lane)
            try:
                if not job.expects_gpu:
                    raise CellError("it does not run on a CUDA GPU, and CUPTI sees nothing else")
                folder.save(_profile_cell(folder, cell.id, job, lane))
            except CellError as error:
                log.warning("Cell %s has no profile: %s", cell.id, error.message)
                folder.save(Profile(cell=cell.id, failure=error.message))
            if nsys and job.expects_gpu:
                _record_with_nsys(folder, cell.id, job, nsys)
            update(number, len(cells), "")


def _profile_cell(folder: RunFolder, cell: str, job: Job, lane: Lane) -> Profile:
    # Tracing each kernel of a graph slows the graph, so times come from one pass and kernels from a short one.
    whole, sample, tokens = _trace(job, folder.path / "logs" / f"profile-{cell}.log", whole_graphs=True)
    shorter = job.settings.model_copy(update={"generate": min(job.settings.generate, _KERNEL_PASS_TOKENS)})
    detailed, _, few = _trace(
        replace(job, settings=shorter), folder.path / "logs" / f"kernels-{cell}.log", False
    )
    kernels, timeline = detailed.kernels(few), f"timelines/{cell}.json.gz"
    whole.write_timeline(folder.path / timeline)
    peak = sum(device.bandwidth or 0 for device in lane.devices)
    moved = bytes_moved(read_header(job.model), job.settings, sample, tokens)
    return Profile(
        cell=cell,
        **_times(whole, kernels, tokens),
        captures=whole.calls("BeginCapture"),
        recaptures=whole.steps_with_capture(),
        instantiations=whole.calls("cudaGraphInstantiate"),
        launches=whole.calls("cudaGraphLaunch"),
        bandwidth_share=moved / (peak * whole.length_ns / 1e9) if peak and moved else None,
        timeline=timeline,
        prompt=_profile_prompt(folder, cell, job) if job.settings.prompt and sample.requests else None,
    )


def _profile_prompt(folder: RunFolder, cell: str, job: Job) -> Profile:
    """From the sending of a request with that prompt to its first token. A second token makes it a measurement."""
    tokens, timeline = job.settings.prompt, f"timelines/{cell}-prompt.json.gz"
    alone = {"concurrency": 1, "turns": 1, "rate": None, "requests": None, "prompts": None}
    settings = job.settings.model_copy(update=alone | {"depth": tokens, "generate": 2, "clock": "program"})
    log_file = folder.path / "logs" / f"prompt-{cell}.log"
    try:
        with _traced(replace(job, settings=settings, traffic=None), log_file, False) as (file, sample):
            seconds = sample.metrics["ttft"] / 1000
            trace = Trace.read(file, seconds, before_end=sample.metrics["request"] - seconds)
    except CellError as error:
        return Profile(cell=cell, failure=error.message)
    trace.write_timeline(folder.path / timeline)
    return Profile(cell=cell, timeline=timeline, **_times(trace, trace.kernels(tokens), tokens))


def _times(trace: Trace, kernels: Sequence[Kernel], tokens: int) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "kernels_per_token": sum(kernel.calls_per_token for kernel in kernels),
        "busy_ms_per_token": trace.busy_ns() / 1e6 / tokens,
        "waiting_ms_per_token": max(0, trace.length_ns - trace.busy_ns()) / 1e6 / tokens,
        "kernels": tuple(kernels[:_KERNELS_KEPT]),
    }


def _trace(job: Job, log_file: Path, whole_graphs: bool) -> tuple[Trace, Sample, int]:
    """The trace of the last turn's generation, what was measured, and its tokens."""
    settings = job.settings
    with _traced(job, log_file, whole_graphs) as (file, sample):
        # Where there is a stream, its first token came from the prompt's pass.
        tokens = (settings.generate - bool(sample.streams)) * settings.concurrency
        seconds = tokens / sample.metrics["generation"]
        if settings.turns > 1 and settings.concurrency == 1:
            seconds = float(sample.streams[-1].times_us[-1] - sample.streams[-1].times_us[0]) / 1e6
        return Trace.read(file, seconds), sample, tokens


@contextlib.contextmanager
def _traced(job: Job, log_file: Path, whole_graphs: bool) -> Iterator[tuple[Path, Sample]]:
    """Measures the job, and gives the tracer's file."""
    driver = drivers.get(job.settings.driver)
    with tempfile.TemporaryDirectory(prefix="forkctl-") as scratch:
        file = Path(scratch, "trace")
        tracing = {
            "CUDA_INJECTION64_PATH": str(tracer.library()),
            "FORKCTL_TRACE": str(file),
            "FORKCTL_TRACE_GRAPHS": "1" if whole_graphs else None,
        }
        job = replace(job, env=job.env | tracing)
        with job.start(driver.command(job), log_file) as child:
            sample = driver.measure(job, child)
        yield file, sample


def _record_with_nsys(folder: RunFolder, cell: str, job: Job, nsys: str) -> None:
    report = folder.path.resolve() / "timelines" / f"{cell}.nsys-rep"
    report.parent.mkdir(exist_ok=True)
    options = (
        "--trace=cuda,osrt",
        "--cuda-graph-trace=graph",
        "--force-overwrite=true",
        f"--output={report}",
    )
    job, driver = replace(job, wrapper=(nsys, "profile", *options)), drivers.get(job.settings.driver)
    log_file = folder.path / "logs" / f"nsys-{cell}.log"
    try:
        with job.start(driver.command(job), log_file) as child:
            driver.measure(job, child)
        if not report.exists():
            raise CellError("nsys wrote no report")
    except CellError as error:
        log.warning("Nsight Systems did not record cell %s: %s (log: %s)", cell, error.message, log_file)
