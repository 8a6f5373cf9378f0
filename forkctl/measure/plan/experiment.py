"""From a matrix to a run folder that is ready to be filled."""

import functools
import logging
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from forkctl import __version__
from forkctl.builds import builder
from forkctl.builds.binaries import Build
from forkctl.builds.recipe import Overrides, Recipe
from forkctl.declaration import UNDECLARED
from forkctl.fork import Fork
from forkctl.measure import arguments, drivers, privacy
from forkctl.measure.execute import machine
from forkctl.measure.plan import cells, checks, files
from forkctl.measure.plan.cells import Plan
from forkctl.measure.plan.matrix import Matrix
from forkctl.measure.target import Target
from forkctl.measure.traffic import Traffic
from forkctl.measure.traffic import files as prompts
from forkctl.models import catalog
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Manifest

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
    kv_types: tuple[str, ...] = ()
    """For a lean build to keep, besides the matrix's own."""

    def plan(self) -> tuple[Plan, list[str]]:
        """The checked cells, and notes on them. Compiles and measures nothing."""
        matrix, overrides = self.matrix, self.overrides
        running = {name: drivers.reach(name, matrix.build) for name in matrix.build}
        models = {name: catalog.locate(name, self.base) for name in matrix.model if not all(running.values())}
        if matrix.lean and models:
            kept = [*matrix.model, *files.locate(matrix, self.base)]
            overrides = replace(
                overrides,
                lean=catalog.kernels_for(kept, [*_kv_types(matrix), *self.kv_types], self.fork, self.base),
            )
        targets = {
            name: running[name] or self._target(builder.plan(self.fork, name, overrides, self.base))
            for name in matrix.build
        }
        return self._checked(self._expand(targets, models))

    def create(self, path: Path, command: Sequence[str]) -> RunFolder:
        """Makes whichever model or build is missing, then the run's folder."""
        privacy.refuse_keys(command, "The command line")
        draft, _ = self.plan()
        models = {name: catalog.obtain(name, self.fork, self.base) for name in draft.models}
        for name in draft.companions:
            catalog.obtain(name, self.fork, self.base)
        targets = {
            name: Target(builder.finish(target.recipe, self.overrides.jobs)) if target.recipe else target
            for name, target in draft.targets.items()
        }
        # The binaries can answer more exactly than their source did.
        plan, notes = self._checked(self._expand(targets, models))
        return RunFolder.create(path, _manifest(plan, notes, command))

    def _expand(self, targets: Mapping[str, Target], models: Mapping[str, catalog.Model]) -> Plan:
        declared = self.fork.variables if self.fork else UNDECLARED
        companions = files.locate(self.matrix, self.base) if models else {}
        return cells.expand(self.matrix, targets, models, self.base, declared, self._prompt_sets, companions)

    @functools.cached_property
    def _prompt_sets(self) -> dict[str, Traffic]:
        return {name: prompts.load(name, self.base) for name in self.matrix.prompts if name}

    def _checked(self, plan: Plan) -> tuple[Plan, list[str]]:
        return plan, [*self.notes, *checks.enforce(plan, self.force, self.gpus_elsewhere)]

    def _target(self, planned: Build | Recipe) -> Target:
        if isinstance(planned, Build):
            return Target(planned)
        return Target(Build(planned.name, planned.folder / "bin", None), planned)


def _kv_types(matrix: Matrix) -> list[str]:
    flags = (*arguments.KV_TYPES, *arguments.DRAFT_KV_TYPES)
    names = [name for name in matrix.env if re.fullmatch(r"LLAMA_ARG_\w*CACHE_TYPE_[KV]\w*", name)]
    return [
        *(kind for args in matrix.every_args for kind in arguments.values(args, flags)),
        *(kind for name in names for kind in matrix.env[name] if kind),
    ]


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
        builds={name: target.facts() for name, target in plan.targets.items()},
        models={name: model.facts() for name, model in plan.models.items()},
        files=files.fingerprints((job.settings for job in plan.jobs), plan.companions.values()),
        prompts={name: found.file for name, found in plan.prompts.items() if found.file},
        machine=machine.describe(),
        variables=dict(plan.declared),
        notes=tuple(notes),
    )
