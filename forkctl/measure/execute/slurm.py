"""Sends a run's rounds to a Slurm cluster, one job a round. The jobs fill the run's folder themselves."""

import logging
import math
import re
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forkctl.errors import ForkctlError, InputError, install_extra
from forkctl.measure import arguments
from forkctl.measure.execute import lanes, queue, resuming, schedule
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Manifest

log = logging.getLogger(__name__)

NOTE = (
    "Measured on Slurm. The machine described is the one that submitted; each measurement names its device."
)
_BATCH = 32  # clusters limit the jobs that one user may have queued
_AUTO_BATCH = 4
_LEAST_CPUS = 4
_CLIENT_CPUS = 2  # a CPU of Slurm's is often half a core
_OWN_OPTIONS = ("output", "error", "array", "nodes", "ntasks", "ntasks-per-node", "wrap", "cpus-per-task")


@dataclass(frozen=True)
class Cluster:
    partition: str | None = None
    gpus: int | None = None
    """For each job. Default: one, if the run has a CUDA build."""
    cpus: int | None = None
    """For each job. Default: enough that the server and the client do not share one."""
    seconds: float = 3600
    account: str | None = None
    qos: str | None = None
    memory: str | None = None
    """As sbatch takes it, such as `32G`."""
    options: Mapping[str, str | bool] = field(default_factory=dict)
    """Further long options of sbatch, without their dashes. True stands for one that takes no value."""

    def __post_init__(self) -> None:
        for name in self.options:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise InputError(f"`{name}` is not a long option of sbatch.", "Write it as constraint=h100.")
            if name in _OWN_OPTIONS:
                raise InputError(f"forkctl sets sbatch's --{name} itself.", "Remove it; see --slurm-cpus.")
        # Each becomes a line of the batch script.
        for value in (self.partition, self.account, self.qos, self.memory, *self.options.values()):
            if not str(value).isprintable():
                raise InputError(f"The Slurm option {value!r} holds a control character.", "Type it again.")


def require() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise InputError(
            "--slurm needs submitit.", f"Install forkctl's `slurm` extra: {install_extra('slurm')}"
        ) from None
    for program in ("sbatch", "srun", "squeue"):
        if not shutil.which(program):
            raise InputError(
                f"--slurm needs {program} on the PATH.", "Run it on a login node of the cluster."
            )


def require_usable(folder: Path) -> None:
    """The path becomes a line of the batch script, in which Slurm gives `%` and `\\` a meaning."""
    path = str(folder.resolve())
    if bad := next((letter for letter in path if letter in "%\\" or not letter.isprintable()), None):
        raise InputError(
            f"Slurm cannot write to {path!r}, since its name holds {bad!r}.", "Choose another folder with -o."
        )


def fill(folder: RunFolder, cluster: Cluster, unsettled: schedule.Unsettled | None) -> None:
    require_usable(folder.path)
    cluster = replace(cluster, cpus=cluster.cpus or _default_cpus(folder.manifest, cluster.partition))
    try:
        _fill(folder, cluster, unsettled)
    except ForkctlError as error:
        resume = f"Send the rest with `forkctl run --resume {shlex.quote(str(folder.path))} --slurm`."
        raise ForkctlError(error.message, f"{error.fix} {resume}" if error.fix else resume) from None


def _fill(folder: RunFolder, cluster: Cluster, unsettled: schedule.Unsettled | None) -> None:
    def unfinished(rounds: Sequence[int]) -> list[int]:
        plan = schedule.Schedule(folder.read(), unsettled)
        return [round for round in rounds if plan.cells(round) and not plan.out_of_time(round, 1)]

    manifest = folder.manifest
    batch = _AUTO_BATCH if manifest.auto else _BATCH
    for start in range(0, manifest.rounds, batch):
        rounds = unfinished(range(start, min(start + batch, manifest.rounds)))
        jobs = _run_jobs(folder, cluster, [(_measure_round, round, unsettled) for round in rounds])
        # With `auto`, what a later round needs depends on earlier ones that its job may not have seen.
        if lost := unfinished([round for round in rounds if not manifest.auto or round == start]):
            what = "The job of 1 round" if len(lost) == 1 else f"The jobs of {len(lost)} rounds"
            raise _lost(folder, what, jobs[rounds.index(lost[0])])
    if schedule.unchecked_cells(folder.read()):
        jobs = _run_jobs(folder, cluster, [(_check_outputs,)])
        if schedule.unchecked_cells(folder.read()):
            raise _lost(folder, "The job of the output check", jobs[0])


def _lost(folder: RunFolder, what: str, job: str) -> ForkctlError:
    file = folder.path / "slurm" / f"{job}_0_log.err"
    lines = file.read_text(errors="replace").splitlines() if file.exists() else []
    causes = [line for line in lines if re.search(r"CANCELLED|oom.kill|Error: |No module named", line)]
    return ForkctlError(
        f"{what} ended before the work was done; see {file.parent}."
        + (f"\n{causes[-1][:400]}" if causes else ""),
        "--slurm-time gives jobs longer, and --slurm-mem more memory."
        if file.exists()
        else "It left no log: it was cancelled while it waited, or the nodes cannot see the run's folder.",
    )


def _default_cpus(manifest: Manifest, partition: str | None) -> int:
    counts = [
        int(value)
        for cell in manifest.cells
        for value in (
            *arguments.values(cell.settings.args, (*arguments.THREADS, "-tb", "--threads-batch")),
            cell.settings.env.get("LLAMA_ARG_THREADS") or "",
        )
        if value.isdecimal()
    ]
    wanted = max(_LEAST_CPUS, max(counts, default=0) + _CLIENT_CPUS)
    most = queue.largest_node(partition) or wanted
    if most < wanted:
        log.warning(
            "The largest node has %d of the %d CPUs that server and client should have.", most, wanted
        )
    return min(wanted, most)


def _run_jobs(folder: RunFolder, cluster: Cluster, calls: list[tuple[Any, ...]]) -> list[str]:
    """Returns their ids, once they have left the queue."""
    import submitit

    if not calls:
        return []
    on_gpu = any(build.backend == "cuda" for build in folder.manifest.builds.values())
    gpus = int(on_gpu) if cluster.gpus is None else cluster.gpus
    if cluster.gpus is None and any(name.startswith("gpus") for name in cluster.options):
        gpus = 0
    executor = submitit.SlurmExecutor(folder.path.resolve() / "slurm", max_num_timeout=0)
    executor.update_parameters(
        job_name="forkctl",
        time=math.ceil(cluster.seconds / 60),
        signal_delay_s=0,
        wckey=None,  # submitit's own is rejected where a cluster enforces these keys
        partition=cluster.partition or None,
        account=cluster.account or None,
        qos=cluster.qos or None,
        mem=cluster.memory or None,
        gres=f"gpu:{gpus}" if gpus else None,
        cpus_per_task=cluster.cpus,
        srun_args=[f"--cpus-per-task={cluster.cpus}"],  # srun of Slurm 22.05 does not inherit it
        additional_parameters={
            "job_name" if name == "job-name" else name: value for name, value in cluster.options.items()
        },
    )
    jobs: list[str] = []
    try:
        for function, *rest in calls:
            jobs.append(executor.submit(function, folder.path.resolve(), *rest).job_id)
        queue.wait_for(jobs)
    except BaseException as error:
        if jobs:
            queue.cancel(jobs)
        if isinstance(error, submitit.core.utils.FailedJobError | submitit.core.utils.FailedSubmissionError):
            raise ForkctlError(f"Slurm refused the job: {error}", "Check the --slurm-* options.") from None
        raise
    return jobs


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
