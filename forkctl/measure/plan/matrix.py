"""A matrix: what the user asks to measure, from a file, the command line or both."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from forkctl import userfile
from forkctl.declaration import UNDECLARED, Declared
from forkctl.errors import InputError
from forkctl.measure import drivers, privacy
from forkctl.measure.plan import limits, naming
from forkctl.measure.plan.axes import AUTO, WORKLOAD_AXES, Axes, within
from forkctl.runs.limits import Limit
from forkctl.runs.record import Settings
from forkctl.typed import Count, Switch, as_list, parse_seconds

MAX_ROUNDS = 10_000
MAX_REQUESTS = 10_000
_GENERATE = 1024
# A named axis is known by one of these marks and its name.
ENV, REQUEST, FLAGS = "$", ".", "-"


def _percent(value: object) -> float:
    match = re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%?", str(value).strip())
    if not match or float(match[1]) == 0:
        raise ValueError(f"`{value}` is not a percentage above 0, such as 1 or 0.5")
    return float(match[1])


def parse_rounds(value: object) -> int | Literal["auto"]:
    return "auto" if str(value).strip().lower() == "auto" else within(1, MAX_ROUNDS)(value)


def _limits(typed: object) -> list[str]:
    """As a list of `METRIC=VALUE`, or as a mapping."""
    given = (
        [f"{name}={value}" for name, value in typed.items()]
        if isinstance(typed, dict)
        else as_list(typed or [])
    )
    try:
        for text in given:
            if Limit.read(str(text)).metric == "goodput" and len(given) == 1:
                raise InputError("`goodput` counts the requests that meet the other limits.", "Add one.")
    except InputError as error:
        raise ValueError(f"{error.message} {error.fix}".rstrip(".")) from None
    return list(map(str, given))


AxesT = TypeVar("AxesT", bound=Axes)
Seconds = Annotated[float | None, pydantic.BeforeValidator(parse_seconds)]


class Matrix(Axes):
    description: str | None = None
    one_at_a_time: Switch = False
    compare_models: Switch = False
    requests: Annotated[int | None, pydantic.BeforeValidator(within(1, MAX_REQUESTS))] = None
    limits: Annotated[list[str], pydantic.BeforeValidator(_limits)] = []
    exclude: list[Axes] = []
    rounds: Annotated[int | Literal["auto"], pydantic.BeforeValidator(parse_rounds)] = 6
    budget: Seconds = None
    margin: Annotated[float, pydantic.BeforeValidator(_percent)] = 1.0
    timeout: Seconds = None
    seed: Count | None = None
    lean: Switch = False
    check_output: Switch = True
    allow_loss: Switch = False
    names: dict[str, str] = {}
    """For each name in the report, its build or model."""

    @pydantic.field_validator("exclude", mode="before")
    @classmethod
    def _exclude(cls, typed: object) -> object:
        return [typed] if isinstance(typed, dict) else typed or []

    @property
    def every_args(self) -> list[tuple[str, ...]]:
        """To search for a flag: the items of `args`, and each value of `flags` with one dash and with two."""
        given = [
            (name, value) for name, values in self.flags.items() for value in values if value is not None
        ]
        return [*self.args, *((dashes + name, value) for name, value in given for dashes in ("-", "--"))]

    @property
    def finds_capacity(self) -> bool:
        return AUTO in self.concurrency or AUTO in self.rate

    @property
    def _workload_axes(self) -> list[str]:
        return [key for key in WORKLOAD_AXES if key != "model" or not self.compare_models]

    @property
    def _axes(self) -> dict[str, list[Any]]:
        """The workload's come first."""
        axes = {key: getattr(self, key) or [None] for key in (*self._workload_axes, "model", "build")}
        # A search for the highest load begins with one user.
        axes |= {key: [alone] for key, alone in (("concurrency", 1), ("rate", None)) if AUTO in axes[key]}
        for mark, named in ((ENV, self.environment), (REQUEST, self.request), (FLAGS, self.flags)):
            axes |= {mark + name: values for name, values in named.items()}
        return axes | {"args": self.args}

    @property
    def size(self) -> int:
        lengths, split = [len(values) or 1 for values in self._axes.values()], len(self._workload_axes)
        workload, compared = lengths[:split], lengths[split:]
        each = 1 + sum(length - 1 for length in compared) if self.one_at_a_time else math.prod(compared)
        return math.prod(workload) * each

    def _places(self) -> Iterable[tuple[int, ...]]:
        ranges, split = [range(len(values)) for values in self._axes.values()], len(self._workload_axes)
        if not self.one_at_a_time:
            return itertools.product(*ranges)
        workload, compared = ranges[:split], ranges[split:]
        first = (0,) * len(compared)
        changes = [
            (*first[:i], place, *first[i + 1 :]) for i, axis in enumerate(compared) for place in axis[1:]
        ]
        return ((*start, *rest) for start in itertools.product(*workload) for rest in (first, *changes))

    def combinations(
        self, lengths: Mapping[str, int] | None = None
    ) -> Iterator[tuple[Settings, dict[str, int]]]:
        """Each with its place on every axis. Workloads come together, each starting with its baseline.

        `lengths` has the longest answer that each file of prompts asks for, which is its default for `generate`.
        """
        axes = self._axes
        shared = {
            "requests": self.requests,
            "compare_models": self.compare_models,
            "limits": tuple(map(Limit.read, self.limits)),
        }
        for places in self._places():
            chosen = {key: values[i] for (key, values), i in zip(axes.items(), places, strict=True)}
            chosen["generate"] = chosen["generate"] or (lengths or {}).get(chosen["prompts"]) or _GENERATE
            chosen["env"] = {name: chosen.pop(ENV + name) for name in self.environment}
            chosen["request"] = {name: chosen.pop(REQUEST + name) for name in self.request}
            chosen["flags"] = {name: chosen.pop(FLAGS + name) for name in self.flags}
            yield Settings(**chosen | shared), dict(zip(axes, places, strict=True))

    def resolved(self) -> dict[str, Any]:
        """Saved as YAML, this reads back as the same matrix."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _unnamed(axes: AxesT, names: Mapping[str, str], base: Path) -> AxesT:
    """With plain builds and models. An exclusion may give only the name."""
    changes: dict[str, object] = {
        key: [
            naming.split(text, base)[1] if isinstance(axes, Matrix) else names.get(text, text)
            for text in values
        ]
        for key in ("build", "model")
        if (values := getattr(axes, key))
    }
    if isinstance(axes, Matrix) and axes.exclude:
        changes["exclude"] = [_unnamed(rule, names, base) for rule in axes.exclude]
    return axes.model_copy(update=changes)


def load(
    file: Path | None, overrides: Mapping[str, Any], on_gpu: bool, declared: Declared = UNDECLARED
) -> Matrix:
    """`overrides` replaces the file's keys, and in a mapping single names. `declared` is `Fork.variables`."""
    document = userfile.read(file) if file else userfile.Document("the command line", {}, {})
    if file and not document.data:
        raise InputError(f"{file} is empty.", "A matrix has keys such as `model` and `env`; see matrices/.")
    own = document.validate(Matrix, declared)
    given = userfile.Document("the command line", dict(overrides), {}).validate(Matrix, declared)
    base = file.parent if file else Path()
    names = naming.gather(own.names | given.names, [given.build or own.build, given.model or own.model], base)
    own, given = _unnamed(own, names, base), _unnamed(given, names, base)
    builds, prompts = given.build or own.build, given.prompts or own.prompts
    privacy.refuse_keys([own.resolved(), given.resolved()], "The matrix")
    running = [build for build in builds if drivers.reach(build)]
    if running and running != builds and not (given.model or own.model):
        raise InputError(
            f"{running[0]} serves a model of its own, and the builds beside it were given none.",
            "Name the file of the same model with --model.",
        )
    defaults = {
        "driver": [drivers.DEFAULT],
        "model": [drivers.SERVED_MODEL if running else "synth:small" if on_gpu else "synth:tiny"],
        "depth": [0],
        "generate": [] if set(prompts) - {None, "chat", "code"} else [_GENERATE],
        "prompt": [0 if prompts and all(prompts) else 512],  # real prompts are their own test
        "concurrency": [1],
        "turns": [1],
        "build": ["cuda" if on_gpu else "cpu"],
        "args": [()],
    }
    changes = {key: value for key, value in defaults.items() if not getattr(own, key)}
    changes |= {key: getattr(given, key) for key in given.model_fields_set}
    changes |= {"env": own.environment | given.environment, "graphs": []}
    changes |= {"request": own.request | given.request, "flags": own.flags | given.flags}
    matrix = own.model_copy(update=changes | {"names": names})
    if matrix.finds_capacity:
        _check_search(matrix)
    limits.enforce(document.name, matrix._axes, matrix.size, len(matrix.exclude))
    for index, rule in enumerate(own.exclude if not overrides.keys() & Axes.model_fields.keys() else ()):
        if not any(rule.matches(settings) for settings, _ in matrix.combinations()):
            raise InputError(
                f"{document.where(('exclude', index))}: this exclusion matches no cell.",
                "Use the names and values of the matrix's axes.",
            )
    return matrix


def _check_search(matrix: Matrix) -> None:
    loads = [*matrix.concurrency, *matrix.rate]
    if loads not in ([AUTO], [1, AUTO]):
        raise InputError("A load of `auto` stands alone.", "Give no other value for `concurrency` or `rate`.")
    if {drivers.get(name).PROGRAM for name in matrix.driver} != {drivers.get(drivers.DEFAULT).PROGRAM}:
        raise InputError("A load of `auto` needs a server.", "Leave `driver` out.")
    limited = {Limit.read(text).metric for text in matrix.limits}
    if not limited or limited & {"generation", "goodput"}:
        raise InputError(
            "A load of `auto` needs limits that a higher load breaks.",
            "Give some, such as --limit ttft_p95=1s or --limit stream_speed=20, and none on a total.",
        )
