"""Expands a matrix into the cells that are worth measuring."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.declaration import Declared
from forkctl.errors import InputError
from forkctl.measure import drivers, variables
from forkctl.measure.job import Job
from forkctl.measure.plan import flags
from forkctl.measure.plan.files import Files
from forkctl.measure.plan.matrix import ENV, FLAGS, Matrix
from forkctl.measure.target import Target
from forkctl.measure.traffic import Traffic
from forkctl.models.catalog import Model
from forkctl.runs.record import Cell, Settings, Workload


@dataclass(frozen=True)
class Plan:
    matrix: Matrix
    targets: Mapping[str, Target]
    models: Mapping[str, Model]
    """Empty if only running servers are measured, whose models are no files here."""
    cells: tuple[Cell, ...]
    unread: tuple[str, ...]
    """llama.cpp variables of the matrix that no build in it reads."""
    notes: tuple[str, ...]
    declared: Declared
    """The fork's variables."""
    prompts: Mapping[str, Traffic]
    companions: Mapping[str, Model]
    """The draft models and projectors."""

    def job(self, cell: Cell) -> Job:
        settings, model = cell.settings, self.models.get(cell.settings.model)
        return Job(
            settings,
            self.targets[settings.build],
            model.path if model else Path(settings.model),
            declared=self.declared,
            header=model.header if model else None,
            traffic=self.prompts.get(settings.prompts or ""),
        )

    @functools.cached_property
    def jobs(self) -> list[Job]:
        """Of the cells that will be measured."""
        return [self.job(cell) for cell in self.cells if not cell.skipped]


def reads(target: Target, driver: str, name: str) -> bool:
    if target.driver or (name == variables.GRAPHS and not target.has_cuda_graphs):
        return False
    return not variables.is_llama(name) or name in target.variables(drivers.get(driver).PROGRAM)


def expand(
    matrix: Matrix,
    targets: Mapping[str, Target],
    models: Mapping[str, Model],
    base: Path,
    declared: Declared,
    prompts: Mapping[str, Traffic],
    companions: Mapping[str, Model],
) -> Plan:
    """`base` is the folder that paths in `args` are relative to, and `companions` their drafts and projectors."""
    files = Files(base, companions)
    ignored = {
        (build, driver): {name for name in matrix.env if not reads(target, driver, name)}
        for build, target in targets.items()
        for driver in matrix.driver
    }
    # A variable that nothing reads stays as typed: the checks refuse it, unless the user knows better.
    unread = set.intersection(*ignored.values())
    # Beside builds that are started, a running server is measured as it is. Alone, its driver refuses flags.
    as_it_is = [name for name, target in targets.items() if target.driver and models]
    lengths = {
        name: max(request.length or 0 for request in found.requests) for name, found in prompts.items()
    }
    chosen: dict[tuple[int, ...], Settings] = {}
    for settings, places in matrix.combinations(lengths):
        if any(rule.matches(settings) for rule in matrix.exclude):
            continue
        dropped = ignored[settings.build, settings.driver] - unread
        env = {name: None if name in dropped else value for name, value in settings.env.items()}
        update: dict[str, object] = {"env": files.placed_env(env)}
        merged = {ENV + name for name in dropped}
        if settings.build in as_it_is:
            update |= {"args": (), "flags": dict.fromkeys(settings.flags)}
            merged |= {"args", *(FLAGS + name for name in settings.flags)}
        else:
            program = drivers.get(settings.driver).PROGRAM
            spelt = flags.words(settings.flags, settings.args, targets[settings.build], program)
            update["args"] = args = files.placed((*settings.args, *spelt))
            if companions:
                drafting = files.drafting(settings.model_copy(update=update), targets[settings.build])
                update["args"] = (*args, *drafting)
        place = tuple(0 if axis in merged else index for axis, index in places.items())
        chosen.setdefault(place, settings.model_copy(update=update))
    if not chosen:
        raise InputError("`exclude` drops every cell of the matrix.", "Make its entries narrower.")

    notes = [
        f"{build} does not read {name}, so it runs without it, once for all of its values."
        for (build, _), names in ignored.items()
        for name in sorted(names - unread)
    ]
    if any(matrix.every_args):
        notes += [
            f"{name} is running already, so it is measured once, without `args` or `flags`."
            for name in as_it_is
        ]
    notes += [note for found in prompts.values() for note in found.notes]
    draft = Plan(
        matrix,
        targets,
        models,
        (),
        tuple(sorted(unread)),
        tuple(dict.fromkeys(notes)),
        declared,
        prompts,
        companions,
    )
    return replace(draft, cells=_cells(draft, list(chosen.values())))


def _cells(draft: Plan, chosen: Sequence[Settings]) -> tuple[Cell, ...]:
    jobs = [draft.job(Cell(id="", settings=settings)) for settings in chosen]
    skips = [drivers.of(job).unsupported(job) for job in jobs]
    by_client = {
        job.settings.workload
        for job, skipped in zip(jobs, skips, strict=True)
        if not skipped and drivers.of(job).CLOCK == "client"
    }
    cells, baselines = [], dict[Workload, str]()
    for number, (job, skipped) in enumerate(zip(jobs, skips, strict=True), 1):
        name, settings = f"c{number:0{len(str(len(chosen)))}}", job.settings
        if settings.workload in by_client:
            settings = settings.model_copy(update={"clock": "client"})
        baseline = None if skipped else baselines.setdefault(settings.workload, name)
        cells.append(
            Cell(
                id=name,
                settings=settings,
                baseline=None if baseline == name else baseline,
                skipped=skipped,
                usage=drivers.of(job).usage(replace(job, settings=settings)),
            )
        )
    return tuple(cells)
