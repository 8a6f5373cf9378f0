"""Finds the first upstream commit at which the series conflicts, or a command fails."""

import contextlib
import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series import commits
from forkctl.series.check import PatchFit, PinnedSeries, Trial
from forkctl.series.commits import Commit
from forkctl.series.sandbox import Sandbox, sandbox
from forkctl.series.upstream import fetching, remote, store

log = logging.getLogger(__name__)

Verdict = Literal["good", "bad", "skip"]

_SKIP_STATUS = 125


@dataclass(frozen=True)
class Culprit:
    commit: Commit
    conflicts: tuple[PatchFit, ...]


def bisect(fork: Fork, good: str, bad: str, command: Sequence[str] | None = None) -> Culprit:
    """With a command, its exit status decides as in `git bisect run`, and a conflict skips the commit."""
    series = PinnedSeries.load(fork)
    fork = series.fork
    first, last = (fetching.fetch_ref(fork, ref).commit for ref in (good, bad))
    if first == last:
        raise InputError(f"{good} and {bad} are the same commit.", "Name an older and a newer one.")
    line = remote.history(remote.of(fork), first, last)
    log.info("Bisecting %d commits, in about %d steps", len(line) - 1, (len(line) - 2).bit_length() + 2)

    with sandbox(fork) if command else contextlib.nullcontext() as box:

        def judge(commit: str) -> Verdict:
            verdict, reason = _judge(series.try_on(commit), box, command or ())
            log.info("%-4s  %s: %s", verdict, commits.read(store.repository(), commit), reason)
            return verdict

        for ref, commit, expected in ((good, first, "good"), (bad, last, "bad")):
            if (verdict := judge(commit)) != expected:
                found = "cannot be tested" if verdict == "skip" else f"is {verdict}"
                raise ForkctlError(
                    f"{ref} was given as {expected}, but it {found}.",
                    "Name another commit; `forkctl check REF...` shows where the series applies.",
                )
        suspects = [commits.read(store.repository(), commit) for commit in search(line, judge)]
    if len(suspects) > 1:
        raise ForkctlError(
            "\n".join(["The first bad commit is one of these:", *(f"  {commit}" for commit in suspects)]),
            "All but the last were skipped. To narrow it down, make them testable.",
        )
    fits = series.try_on(suspects[0].id).fits
    return Culprit(suspects[0], tuple(fit for fit in fits if fit.state == "conflict"))


def _judge(trial: Trial, box: Sandbox | None, command: Sequence[str]) -> tuple[Verdict, str]:
    if not trial.source:
        names = ", ".join(fit.patch for fit in trial.fits if fit.state == "conflict")
        return "skip" if box else "bad", f"conflict in {names}"
    if not box:
        return "good", "the series applies"
    status = box.run(trial, command)
    if not 0 <= status < 128:
        outcome = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise ForkctlError(
            f"`{shlex.join(command)}` {outcome} at {trial.commit[:9]}, which ends the bisection.",
            f"Have it exit with 0 for good, {_SKIP_STATUS} to skip, and any other status below 128 for bad.",
        )
    return "good" if status == 0 else "skip" if status == _SKIP_STATUS else "bad", f"exit status {status}"


def search(line: Sequence[str], judge: Callable[[str], Verdict]) -> Sequence[str]:
    """The commits that may be the first bad one. The line starts with a good one and ends with a bad one."""
    good, bad = 0, len(line) - 1
    skipped: set[int] = set()
    while untried := [i for i in range(good + 1, bad) if i not in skipped]:
        # Untestable commits come in runs, so try the one farthest from all that have been tried.
        tried = [good, bad, *(i for i in skipped if good < i < bad)]
        middle = max(untried, key=lambda i: min(abs(i - other) for other in tried))
        verdict = judge(line[middle])
        if verdict == "good":
            good = middle
        elif verdict == "bad":
            bad = middle
        else:
            skipped.add(middle)
    return line[good + 1 : bad + 1]
