"""Expands a matrix into the cells that are worth measuring."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from forkctl.bench import drivers, variables
from forkctl.bench.job import Job
from forkctl.bench.plan.matrix import Matrix
from forkctl.bench.target import Target
from forkctl.declaration import UNDECLARED, Declared
from forkctl.errors import InputError
from forkctl.models.catalog import Model
from forkctl.runs.record import Cell, Settings, Workload


@dataclass(frozen=True)
class Plan:
    matrix: Matrix
    targets: Mapping[str, Target]
    models: Mapping[str, Model]
    cells: tuple[Cell, ...]
    unread: tuple[str, ...]
    """llama.cpp variables of the matrix that no build in it reads."""
    notes: tuple[str, ...]
    declared: Declared = field(default_factory=UNDECLARED.copy)
    """The fork's variables."""

    def job(self, cell: Cell) -> Job:
        settings, model = cell.settings, self.models[cell.settings.model]
        return Job(
            settings, self.targets[settings.build], model.path, declared=self.declared, header=model.header
        )

    @functools.cached_property
    def jobs(self) -> list[Job]:
        """Of the cells that will be measured."""
        return [self.job(cell) for cell in self.cells if not cell.skipped]


def reads(target: Target, driver: str, name: str) -> bool:
    if name == variables.GRAPHS and not target.has_cuda_graphs:
        return False
    return not variables.is_llama(name) or name in target.variables(drivers.get(driver).PROGRAM)


def expand(
    matrix: Matrix,
    targets: Mapping[str, Target],
    models: Mapping[str, Model],
    base: Path,
    declared: Declared = UNDECLARED,
) -> Plan:
    """`base` is the folder that paths in `args` are relative to."""
    ignored = {
        (build, driver): {name for name in matrix.env if not reads(target, driver, name)}
        for build, target in targets.items()
        for driver in matrix.driver
    }
    # A variable that nothing reads stays as typed: the checks refuse it, unless the user knows better.
    unread = set.intersection(*ignored.values())
    chosen: dict[tuple[int, ...], Settings] = {}
    for settings, places in matrix.combinations():
        if any(rule.matches(settings) for rule in matrix.exclude):
            continue
        dropped = ignored[settings.build, settings.driver] - unread
        env = {name: None if name in dropped else value for name, value in settings.env.items()}
        place = tuple(0 if axis[1:] in dropped else index for axis, index in places.items())
        chosen.setdefault(
            place, settings.model_copy(update={"env": env, "args": _absolute(settings.args, base)})
        )
    if not chosen:
        raise InputError("`exclude` drops every cell of the matrix.", "Make its entries narrower.")

    draft = Plan(matrix, targets, models, (), tuple(sorted(unread)), (), declared)
    cells, baselines = [], dict[Workload, str]()
    for number, settings in enumerate(chosen.values(), 1):
        name = f"c{number:0{len(str(len(chosen)))}}"
        job = draft.job(Cell(id=name, settings=settings))
        skipped = drivers.of(job).unsupported(job)
        baseline = None if skipped else baselines.setdefault(settings.workload, name)
        cells.append(
            Cell(
                id=name,
                settings=settings,
                baseline=None if baseline == name else baseline,
                skipped=skipped,
                usage=drivers.of(job).usage(job),
            )
        )
    notes = [
        f"{build} does not read {name}, so it runs without it, once for all of its values."
        for (build, _), names in ignored.items()
        for name in sorted(names - unread)
    ]
    return replace(draft, cells=tuple(cells), notes=tuple(dict.fromkeys(notes)))


def _absolute(args: tuple[str, ...], base: Path) -> tuple[str, ...]:
    """The process runs in another folder, so a file named in its flags needs its whole path."""

    def convert(word: str) -> str:
        try:
            path = base / Path(word).expanduser()
            looks_like_path = "/" in word or not word.replace(".", "").isdecimal()
            return str(path.resolve()) if looks_like_path and path.is_file() else word
        except (OSError, RuntimeError, ValueError):  # such as a prompt that is too long to be a name
            return word

    return tuple(word if word.startswith("-") else convert(word) for word in args)
