"""From a matrix to a run folder that is ready to be filled, and back to such a folder on resuming."""

import contextlib
import logging
import random
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import filelock

from forkctl import __version__
from forkctl.bench import arguments, cells, checks, drivers, machine
from forkctl.bench.cells import Plan
from forkctl.bench.folder import RunFolder
from forkctl.bench.matrix import Matrix
from forkctl.bench.models import catalog
from forkctl.bench.models.header import fingerprint, split_files
from forkctl.bench.record import BuildFacts, Manifest
from forkctl.bench.target import Target
from forkctl.build import builder
from forkctl.build.binaries import Build
from forkctl.build.recipe import Overrides, Recipe
from forkctl.errors import InputError
from forkctl.fork import Fork

log = logging.getLogger(__name__)

AUTO_ROUNDS = 60
AUTO_BUDGET_SECONDS = 30 * 60


@dataclass(frozen=True)
class Experiment:
    matrix: Matrix
    fork: Fork | None
    base: Path = Path()
    """The folder that the matrix's paths are relative to."""
    overrides: Overrides = field(default_factory=Overrides)
    force: bool = False
    gpus_elsewhere: bool = False
    notes: tuple[str, ...] = ()

    def plan(self) -> tuple[Plan, list[str]]:
        """The checked cells, and notes on them. Compiles and measures nothing."""
        matrix, overrides = self.matrix, self.overrides
        models = {name: catalog.locate(name, self.base) for name in matrix.model}
        if matrix.lean:
            kv_types = [name for args in matrix.args for name in arguments.values(args, arguments.KV_TYPES)]
            overrides = replace(
                overrides, lean=catalog.kernels_for(matrix.model, kv_types, self.fork, self.base)
            )
        targets = {
            name: self._target(builder.plan(self.fork, name, overrides, self.base)) for name in matrix.build
        }
        return self._checked(cells.expand(matrix, targets, models, self.base))

    def create(self, path: Path, command: Sequence[str]) -> RunFolder:
        """Makes whichever model or build is missing, then the run's folder."""
        draft, _ = self.plan()
        models = {name: catalog.obtain(name, self.fork, self.base) for name in draft.models}
        targets = {
            name: Target(builder.finish(self.fork, target.recipe, self.overrides.jobs))
            if target.recipe
            else target
            for name, target in draft.targets.items()
        }
        # The binaries can answer more exactly than their source did.
        plan, notes = self._checked(cells.expand(self.matrix, targets, models, self.base))
        return RunFolder.create(path, _manifest(plan, notes, command))

    def _checked(self, plan: Plan) -> tuple[Plan, list[str]]:
        return plan, [*self.notes, *checks.enforce(plan, self.force, self.gpus_elsewhere)]

    def _target(self, planned: Build | Recipe) -> Target:
        if isinstance(planned, Build):
            return Target(planned)
        assert self.fork
        return Target(Build(planned.name, builder.folder_of(self.fork, planned) / "bin", None), planned)


def command_line(plan: Plan, cell_index: int) -> str:
    """What measures the cell, as a shell would take it."""
    cell = plan.cells[cell_index]
    env = [f"{name}={shlex.quote(value)}" for name, value in cell.settings.env.items() if value is not None]
    return " ".join([*env, shlex.join(drivers.get(cell.settings.driver).command(plan.job(cell)))])


def _manifest(plan: Plan, notes: Sequence[str], command: Sequence[str]) -> Manifest:
    seed = random.SystemRandom().randrange(1 << 31) if plan.matrix.seed is None else plan.matrix.seed
    matrix = plan.matrix.model_copy(update={"seed": seed})
    auto = matrix.rounds == "auto"
    return Manifest(
        forkctl=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=tuple(command),
        matrix=matrix.resolved(),
        seed=seed,
        rounds=AUTO_ROUNDS if matrix.rounds == "auto" else matrix.rounds,
        auto=auto,
        budget_seconds=matrix.budget or (AUTO_BUDGET_SECONDS if auto else None),
        margin=matrix.margin / 100,
        cells=plan.cells,
        builds={name: _facts(target) for name, target in plan.targets.items()},
        models={name: model.facts() for name, model in plan.models.items()},
        machine=machine.describe(),
        notes=tuple(notes),
    )


def _facts(target: Target) -> BuildFacts:
    build, record = target.build, target.build.record
    return BuildFacts(
        label=build.label,
        fingerprint=build.fingerprint(),
        bin_dir=str(build.bin_dir),
        backend=target.backend,
        upstream_commit=record.upstream_commit if record else None,
        patches=tuple(record.patches) if record else (),
        options=record.options if record else {},
    )


def reopen(path: Path, same_machine: bool = True) -> RunFolder:
    """A run that can go on: new measurements would be of the same things as the old ones."""
    folder = RunFolder.open(path)
    manifest, changes = folder.manifest, []
    for name, build in manifest.builds.items():
        if not any(Path(build.bin_dir).glob("llama-*")):
            changes.append(f"the build {name} is gone from {build.bin_dir}")
        elif Build.open(Path(build.bin_dir), name).fingerprint() != build.fingerprint:
            changes.append(f"the build {name} has changed")
    for name, model in manifest.models.items():
        if not all(file.is_file() for file in split_files(Path(model.path))):
            changes.append(f"the model {name} is gone from {model.path}")
        elif fingerprint(Path(model.path)) != model.fingerprint:
            changes.append(f"the model {name} has changed")
    if same_machine:
        now = machine.describe()
        for key in ("host", "system", "cpu", "cpus", "gpus", "driver"):
            if getattr(now, key) != getattr(manifest.machine, key):
                changes.append(f"the machine has changed ({key})")
    if changes:
        raise InputError(
            f"Cannot resume {path}: {'; '.join(changes)}.",
            "Start a new run. `forkctl report` still reads this one, and `forkctl compare` sets two side by side.",
        )
    return folder


@contextlib.contextmanager
def filling(folder: RunFolder) -> Iterator[None]:
    """Only one forkctl at a time decides what a run still needs."""
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another forkctl is measuring {folder.path}.", "Wait for it, or stop it.") from None
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(
            f"Nothing measured is lost: go on with `forkctl run --resume {shlex.quote(str(folder.path))}`."
        )
        raise
    finally:
        lock.release()
