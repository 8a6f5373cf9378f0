"""Asks Slurm's own programs about the cluster and its jobs.

submitit's view needs sacct, and never learns of a job that was killed on a cluster without it.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Sequence

from forkctl import process, progress
from forkctl.errors import CommandError, ForkctlError

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_MOST_FAILURES = 10
_ANSWER_SECONDS = 60
# Slurm accepts a job that is over one of these limits, and then keeps it waiting for ever.
_NEVER_STARTS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|launch failed requeued held"
)


def largest_node(partition: str | None) -> int | None:
    """Its CPUs, in the partitions that a job would go to. None if sinfo does not tell."""
    wanted = partition or os.environ.get("SBATCH_PARTITION")
    try:
        rows = re.findall(r"^(\S+?)(\*?) (\d+)", _ask("sinfo", "--exact", "--format=%P %c"), re.MULTILINE)
    except CommandError:
        return None
    sizes = [int(cpus) for name, default, cpus in rows if (name in wanted.split(",") if wanted else default)]
    return max(sizes, default=None)


def wait_for(jobs: Sequence[str]) -> None:
    """Returns when none of them is in the queue."""
    failures = 0
    with progress.task(f"Waiting for {len(jobs)} Slurm jobs") as update:
        while True:
            try:
                listing = _ask("squeue", f"--user={os.getuid()}", "--all", "--format=%i %r")
            except CommandError as error:
                if (failures := failures + 1) == _MOST_FAILURES:
                    raise ForkctlError(f"Slurm has not answered {failures} times in a row. {error}") from None
                if failures == 1:
                    log.warning("squeue failed, and is asked again.")
            else:
                failures = 0
                rows = (line.strip().partition(" ") for line in listing.splitlines())
                reasons = {job: reason for job, _, reason in rows if job in jobs}
                if not reasons:
                    return
                if stuck := next(filter(_NEVER_STARTS.fullmatch, reasons.values()), None):
                    raise ForkctlError(
                        f"Slurm will never start the jobs; its reason is {stuck}.",
                        "Change --slurm-time, --slurm-cpus or another --slurm-* option to what it allows.",
                    )
                update(len(jobs) - len(reasons), len(jobs), "")
            time.sleep(_POLL_SECONDS)


def cancel(jobs: Sequence[str]) -> None:
    with contextlib.suppress(CommandError):
        process.run(["scancel", "--quiet", *jobs], env=_unfiltered(), timeout=_ANSWER_SECONDS)
        return
    log.warning("Some jobs may still be queued or running. End them with `scancel %s`.", " ".join(jobs))


def _ask(program: str, *options: str) -> str:
    return process.run([program, "--noheader", *options], env=_unfiltered(), timeout=_ANSWER_SECONDS).text


def _unfiltered() -> dict[str, str]:
    """A user's SQUEUE_STATES or SQUEUE_PARTITION would hide jobs that are still there."""
    return {
        n: value for n, value in os.environ.items() if not n.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
