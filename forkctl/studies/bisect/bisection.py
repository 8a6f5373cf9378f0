"""The runs of a bisection by speed: one folder a commit, each pairing it with the good one."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pydantic

from forkctl import storage
from forkctl.builds import builder
from forkctl.builds.names import BuildName, Ref
from forkctl.builds.sources import ConflictError
from forkctl.builds.workspace import CompileError
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.measure.execute import schedule
from forkctl.measure.fill import fill, new_folder
from forkctl.measure.order import Order
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.folder import MANIFEST, Run
from forkctl.runs.record import FORMAT, Record
from forkctl.series.patches import quilt
from forkctl.series.upstream import fetching, remote, store
from forkctl.studies import variants

log = logging.getLogger(__name__)

FILE = "bisect.json"


class State(Record):
    format: int = FORMAT
    question: str
    """A digest of all that was asked, by which the same command finds its unfinished work."""
    line: tuple[str, ...]
    """The commits from the good one to the bad one, as the refs stood at the start."""
    finished: bool = False


@dataclass(frozen=True)
class Bisection:
    path: Path
    state: State
    experiment: Experiment
    build: BuildName
    order: Order

    @classmethod
    def open(cls, order: Order, refs: tuple[str, str], percent: float) -> Self:
        """Goes on with an unfinished bisection of the same question in -o or results/, or else starts one."""
        experiment, output = variants.workload_of(order), order.output
        fork, build = variants.profile_of(experiment)
        if build.ref:
            raise InputError(f"{build} names a ref of its own.", f"Use --build {build.profile}[:stock].")
        update = {"rounds": "auto", "check_output": False}
        experiment = replace(experiment, matrix=experiment.matrix.model_copy(update=update))
        if variants.of_builds(experiment, [str(build)]).matrix.size > 1:
            raise InputError(
                "A bisection follows one workload, and the matrix has several.",
                "Choose the one that got slower, with options such as --model and --depth.",
            )
        patches = quilt.fingerprint(fork.upstream.commit, quilt.load(fork, warn=False))
        overrides = replace(experiment.overrides, jobs=None)
        question = storage.digest(refs, percent, experiment.matrix.resolved(), overrides, patches)
        for file in [output / FILE] if output else sorted(fork.results_dir.glob(f"*/{FILE}")):
            with contextlib.suppress(OSError, pydantic.ValidationError):
                state = State.model_validate_json(file.read_bytes())
                if state.question == question and (output or not state.finished):
                    log.info("Going on with the bisection in %s", file.parent)
                    return cls(file.parent, state, experiment, build, order)
        with new_folder(order, "bisect") as path:
            started = cls(path, State(question=question, line=_line(fork, *refs)), experiment, build, order)
            good, _ = started._at(started.state.line[:1]).plan()  # it cannot be skipped
            for target in good.targets.values():
                builder.finish(target.recipe or target.build, experiment.overrides.jobs)
            path.mkdir(parents=True, exist_ok=True)
            started.save(finished=False)
        return started

    def save(self, finished: bool) -> None:
        state = self.state.model_copy(update={"finished": finished})
        storage.write_atomically(self.path / FILE, state.model_dump_json(indent=2))

    def measure(self, commit: str, settled: Callable[[Run], bool]) -> Run | str:
        """The commit's run, or why it has none."""
        path, good = self.path / commit[:12], self.state.line[0]

        def unsettled(run: Run) -> set[str]:
            return set() if settled(run) or _failure(run) else {cell.id for cell in run.manifest.cells}

        try:
            run = fill(
                Order(run=path if (path / MANIFEST).exists() else None, output=path, gpus=self.order.gpus),
                name="bisect",
                create=lambda path: self._at([good, commit]).create(path, self.order.command),
                work=lambda folder, lanes: schedule.measure(folder, lanes, unsettled),
                resume=None,
            )
        except (CompileError, ConflictError) as error:
            return " ".join(error.message.split())
        return _failure(run) or run

    def _at(self, commits: Sequence[str]) -> Experiment:
        with store.receiving():  # their history was fetched, and so no server need be asked for them
            for commit in commits:
                store.record(commit)
        return variants.of_builds(self.experiment, [str(replace(self.build, ref=Ref(c))) for c in commits])


def _line(fork: Fork, good: str, bad: str) -> tuple[str, ...]:
    first, last = (fetching.fetch_ref(fork, ref).commit for ref in (good, bad))
    if first == last:
        raise InputError(f"{good} and {bad} are the same commit.", "Name an older and a newer one.")
    return tuple(remote.history(remote.locate(fork.upstream.url, fork.root), first, last))


def _failure(run: Run) -> str | None:
    """Why the commit cannot be measured. If the good one cannot be, nothing can."""
    for cell in run.manifest.cells:
        failures = [m.failure for m in run.measurements if m.cell == cell.id and m.failure]
        if reason := cell.skipped or (failures[-1] if len(failures) > 1 else None):
            if cell is run.manifest.cells[0]:
                raise ForkctlError(
                    f"The good commit cannot be measured: {reason}", f"See {run.path / 'logs'}."
                )
            return reason
    return None
