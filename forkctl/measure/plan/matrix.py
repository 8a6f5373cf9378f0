"""A matrix: what the user asks to measure, from a file, the command line or both."""

import itertools
import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from forkctl import userfile
from forkctl.declaration import UNDECLARED, Declared
from forkctl.errors import InputError, suggest
from forkctl.measure import drivers, variables
from forkctl.measure.plan import flags as flag_axes
from forkctl.measure.plan import limits
from forkctl.measure.plan import request as request_axes
from forkctl.runs.record import Settings, Workload
from forkctl.userfile import Count, Switch, as_list, parse_count, parse_switch

MAX_CELLS = 10_000
MAX_ROUNDS = 10_000
MAX_REQUESTS = 10_000
WORKLOAD_AXES = Workload._fields
PLAIN_AXES = (*WORKLOAD_AXES, "build")


# A named axis is known by one of these marks and its name.
ENV, REQUEST, FLAGS = "$", ".", "-"


def _axis(split: Callable[[object], list[Any]], parse: Callable[[Any], Any]) -> pydantic.BeforeValidator:
    def values(typed: object) -> list[Any]:
        if typed is None or typed == []:
            raise ValueError("a value is missing")
        return [parse(value) for value in split(typed)]

    return pydantic.BeforeValidator(values)


def _name(value: object) -> str:
    if isinstance(value, dict) and len(value) == 1:
        raise ValueError("write `{}:{}` without a space after the colon".format(*next(iter(value.items()))))
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected a name or a path")
    return value.strip()


def _driver(value: object) -> str:
    name = _name(value).lower().removeprefix("llama-")
    if name not in drivers.names():
        raise ValueError(f"there is no driver `{value}`. {suggest(name, drivers.names())}".rstrip("."))
    return name


def _within(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not least <= (number := parse_count(value)) <= most:
            raise ValueError(f"{number:,} is not between {least} and {most:,}")
        return number

    return parse


def _split(text: str) -> list[str]:
    """As a shell would: a backslash joins two lines, and a `#` at the start of a word begins a comment."""
    pieces = r"""'[^']*'|"(?:\\.|[^"\\])*"|(?P<dropped>\\[ \t]*(?:\n|\Z)|(?<!\S)#[^\n]*)|\\."""
    return shlex.split(re.sub(pieces, lambda m: "" if m["dropped"] else m[0], text, flags=re.DOTALL))


def _arguments(value: object) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise ValueError("put flags that hold `: ` in quotes")
    words = [str(word) for word in value] if isinstance(value, list | tuple) else _split(str(value or ""))
    if words and not re.match(r"--?[A-Za-z]", words[0]):
        raise ValueError(
            f'`{words[0]}` is not a flag. Each item is one whole setting, as in ["-t 4", "-t 8"]'
        )
    return tuple(words)


def parse_seconds(value: object) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h)?", str(value).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"`{value}` is not a time, such as 90s, 20m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def _percent(value: object) -> float:
    match = re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%?", str(value).strip())
    if not match or float(match[1]) == 0:
        raise ValueError(f"`{value}` is not a percentage above 0, such as 1 or 0.5")
    return float(match[1])


def _rates(typed: object) -> list[object]:
    if isinstance(typed, str) and re.fullmatch(r"0,\d+|\d+,0\d\d", typed):
        raise ValueError(f"`{typed}` could be one number or a list; write it with a point, or in brackets")
    return variables.split_numbers(typed)


def _rate(value: object) -> float | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(/s)?", str(value).strip(), re.ASCII)
    if not match or not 0.001 <= float(match[1]) <= 10_000:
        raise ValueError(
            f"`{value}` is not a number of requests a second from 0.001 to 10000; null is back to back"
        )
    return float(match[1])


def _prompts(value: object) -> str | None:
    return None if value is None else _name(value)


def _named_axes(
    typed: object, name_of: Callable[[str], str], axis: Callable[[str, object], list[Any]]
) -> object:
    if not isinstance(typed, dict):
        return {} if typed is None else typed
    axes: dict[str, list[Any]] = {}
    for key, values in typed.items():
        if (name := name_of(key)) in axes:
            raise ValueError(f"`{name}` is given twice; a list, such as [a, b], gives several values")
        axes[name] = axis(name, values)
    return axes


def _rounds(value: object) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else _within(1, MAX_ROUNDS)(value)


Names = Annotated[list[str], _axis(as_list, _name)]
Tokens = Annotated[list[int], _axis(variables.split_numbers, _within(0, 1 << 24))]
Repeats = Annotated[list[int], _axis(variables.split_numbers, _within(1, 1024))]
Seconds = Annotated[float | None, pydantic.BeforeValidator(parse_seconds)]


class Axes(userfile.Section):
    """Values for some of the axes; an empty list stands for an axis that was not given."""

    driver: Annotated[list[str], _axis(as_list, _driver)] = []
    model: Names = []
    depth: Tokens = []
    generate: Annotated[list[int], _axis(variables.split_numbers, _within(2, 1 << 24))] = []
    prompt: Tokens = []
    concurrency: Repeats = []
    turns: Repeats = []
    prompts: Annotated[list[str | None], _axis(as_list, _prompts)] = []
    rate: Annotated[list[float | None], _axis(_rates, _rate)] = []
    build: Names = []
    env: dict[str, list[str | None]] = {}
    request: dict[str, list[pydantic.JsonValue]] = {}
    flags: dict[str, list[str | None]] = {}
    graphs: Annotated[list[bool], _axis(variables.split_numbers, parse_switch)] = []
    args: list[tuple[str, ...]] = []

    @pydantic.field_validator("env", mode="before")
    @classmethod
    def _env(cls, typed: object, info: pydantic.ValidationInfo) -> object:
        if not isinstance(typed, dict):
            return {} if typed is None else typed
        declared = UNDECLARED if info.context is None else info.context
        return {name: variables.axis(name, values, declared) for name, values in typed.items()}

    @pydantic.field_validator("request", mode="before")
    @classmethod
    def _request(cls, typed: object) -> object:
        return _named_axes(typed, request_axes.field_name, request_axes.axis)

    @pydantic.field_validator("flags", mode="before")
    @classmethod
    def _flags(cls, typed: object) -> object:
        return _named_axes(typed, flag_axes.flag_name, flag_axes.axis)

    @pydantic.field_validator("args", mode="before")
    @classmethod
    def _args(cls, typed: object) -> object:
        return [_arguments(value) for value in (typed if isinstance(typed, list) else [typed])]

    @pydantic.model_validator(mode="after")
    def _one_graphs_axis(self) -> Self:
        if self.graphs and variables.GRAPHS in self.env:
            raise ValueError(f"`graphs` and {variables.GRAPHS} are the same axis; keep one")
        return self

    @property
    def environment(self) -> dict[str, list[str | None]]:
        graphs = {variables.GRAPHS: [None if on else "1" for on in self.graphs]} if self.graphs else {}
        return self.env | graphs

    def matches(self, settings: Settings) -> bool:
        given = [(getattr(settings, key), getattr(self, key)) for key in (*PLAIN_AXES, "args")]
        given += [(settings.env.get(name, ""), values) for name, values in self.environment.items()]
        given += [(settings.request.get(name, ""), values) for name, values in self.request.items()]
        given += [(settings.flags.get(name, ""), values) for name, values in self.flags.items()]
        return all(value in values for value, values in given if values)


class Matrix(Axes):
    description: str | None = None
    one_at_a_time: Switch = False
    compare_models: Switch = False
    requests: Annotated[int | None, pydantic.BeforeValidator(_within(1, MAX_REQUESTS))] = None
    exclude: list[Axes] = []
    rounds: Annotated[int | Literal["auto"], pydantic.BeforeValidator(_rounds)] = 6
    budget: Seconds = None
    margin: Annotated[float, pydantic.BeforeValidator(_percent)] = 1.0
    timeout: Seconds = None
    seed: Count | None = None
    lean: Switch = False
    check_output: Switch = True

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
    def _workload_axes(self) -> list[str]:
        return [key for key in WORKLOAD_AXES if key != "model" or not self.compare_models]

    @property
    def _axes(self) -> dict[str, list[Any]]:
        """The workload's come first."""
        axes = {key: getattr(self, key) or [None] for key in (*self._workload_axes, "model", "build")}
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

    def combinations(self) -> Iterator[tuple[Settings, dict[str, int]]]:
        """Each with its place on every axis. Workloads come together, each starting with its baseline."""
        axes, shared = self._axes, {"requests": self.requests, "compare_models": self.compare_models}
        for places in self._places():
            chosen = {key: values[i] for (key, values), i in zip(axes.items(), places, strict=True)}
            chosen["env"] = {name: chosen.pop(ENV + name) for name in self.environment}
            chosen["request"] = {name: chosen.pop(REQUEST + name) for name in self.request}
            chosen["flags"] = {name: chosen.pop(FLAGS + name) for name in self.flags}
            yield Settings(**chosen | shared), dict(zip(axes, places, strict=True))

    def resolved(self) -> dict[str, Any]:
        """Saved as YAML, this reads back as the same matrix."""
        return self.model_dump(mode="json", exclude_defaults=True)


def load(
    file: Path | None, overrides: Mapping[str, Any], on_gpu: bool, declared: Declared = UNDECLARED
) -> Matrix:
    """`overrides` replaces the file's keys, and in a mapping single names. `declared` is `Fork.variables`."""
    document = userfile.read(file) if file else userfile.Document("the command line", {}, {})
    if file and not document.data:
        raise InputError(f"{file} is empty.", "A matrix has keys such as `model` and `env`; see matrices/.")
    own = document.validate(Matrix, declared)
    given = userfile.Document("the command line", dict(overrides), {}).validate(Matrix, declared)
    builds, prompts = given.build or own.build, given.prompts or own.prompts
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
        "generate": [1024],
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
    matrix = own.model_copy(update=changes)
    limits.enforce(document.name, matrix._axes, matrix.size, len(matrix.exclude), MAX_CELLS)
    for index, rule in enumerate(own.exclude if not overrides.keys() & Axes.model_fields.keys() else ()):
        if not any(rule.matches(settings) for settings, _ in matrix.combinations()):
            raise InputError(
                f"{document.where(('exclude', index))}: this exclusion matches no cell.",
                "Use the names and values of the matrix's axes.",
            )
    return matrix
