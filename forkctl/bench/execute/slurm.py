"""Sends a run's rounds to a Slurm cluster, one job a round. The jobs fill the run's folder themselves."""

import contextlib
import logging
import math
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkctl import process, progress
from forkctl.bench.execute import lanes, resuming, schedule
from forkctl.errors import ForkctlError, InputError
from forkctl.runs.folder import RunFolder

log = logging.getLogger(__name__)

NOTE = (
    "Measured on Slurm. The machine described is the one that submitted; each measurement names its device."
)
_AUTO_BATCH = 4
_POLL_SECONDS = 2


@dataclass(frozen=True)
class Cluster:
    partition: str | None = None
    gpus: int | None = None
    """For each job. Default: one, if the run has a CUDA build."""
    cpus: int | None = None
    seconds: float = 3600


def require() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise InputError(
            "--slurm needs submitit.", "Install forkctl's `slurm` extra: pip install '.[slurm]'."
        ) from None
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch on the PATH.", "Run it on a login node of the cluster.")


def fill(folder: RunFolder, cluster: Cluster, unsettled: schedule.Unsettled | None) -> None:
    manifest = folder.manifest
    batch = _AUTO_BATCH if manifest.auto else manifest.rounds
    for start in range(0, manifest.rounds, batch):
        numbers = range(start, min(start + batch, manifest.rounds))
        plan = schedule.Schedule(folder.read(), unsettled)
        rounds = [round for round in numbers if plan.cells(round) and not plan.out_of_time(round, 1)]
        _run_jobs(folder, cluster, [(_measure_round, round, unsettled) for round in rounds])
        plan = schedule.Schedule(folder.read(), unsettled)
        if lost := [round for round in rounds if (not manifest.auto or round == start) and plan.cells(round)]:
            raise ForkctlError(
                f"The jobs of {len(lost)} rounds ended before their work was done; see {folder.path / 'slurm'}.",
                f"Send the rest with `forkctl run --resume {folder.path} --slurm`; --slurm-time gives jobs longer.",
            )
    if schedule.unchecked_cells(folder.read()):
        _run_jobs(folder, cluster, [(_check_outputs,)])


def _run_jobs(folder: RunFolder, cluster: Cluster, calls: list[tuple[Any, ...]]) -> None:
    import submitit

    if not calls:
        return
    on_gpu = any(build.backend == "cuda" for build in folder.manifest.builds.values())
    gpus = int(on_gpu) if cluster.gpus is None else cluster.gpus
    executor = submitit.SlurmExecutor(folder.path.resolve() / "slurm", max_num_timeout=0)
    optional = {"partition": cluster.partition, "gres": gpus and f"gpu:{gpus}", "cpus_per_task": cluster.cpus}
    executor.update_parameters(
        job_name="forkctl",
        time=math.ceil(cluster.seconds / 60),
        signal_delay_s=0,
        **{name: value for name, value in optional.items() if value},
    )
    jobs = []
    try:
        for function, *arguments in calls:
            jobs.append(executor.submit(function, folder.path.resolve(), *arguments).job_id)
        with progress.task(f"Waiting for {len(jobs)} Slurm jobs") as update:
            while waiting := _queued(jobs):
                update(len(jobs) - len(waiting), len(jobs), "")
                time.sleep(_POLL_SECONDS)
    except submitit.core.utils.FailedJobError as error:
        raise ForkctlError(f"Slurm refused the job: {error}", "Check the --slurm-* options.") from None
    finally:
        if jobs:
            with contextlib.suppress(ForkctlError):
                process.run(["scancel", "--quiet", *jobs], timeout=60)


def _queued(jobs: list[str]) -> set[str]:
    """From squeue: submitit's own view needs sacct, and never learns of a job that was killed without it."""
    result = process.run(["squeue", "--me", "--noheader", "--format=%i"], check=False)
    return set(jobs) if result.returncode else set(jobs).intersection(result.text.split())


def _enter_job(path: Path) -> RunFolder:
    # submitit would ignore the first and requeue on the second; here a lost job is resumed instead.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    return resuming.reopen(path, same_machine=False)


def _measure_round(path: Path, round: int, unsettled: schedule.Unsettled | None) -> None:
    folder = _enter_job(path)
    schedule.measure(folder, lanes.choose(folder.manifest), unsettled, [round])


def _check_outputs(path: Path) -> None:
    folder = _enter_job(path)
    schedule.check_outputs(folder, lanes.choose(folder.manifest)[0])
