"""The axes of a matrix, and how each reads its values."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, Self

import pydantic

from forkctl import userfile
from forkctl.declaration import UNDECLARED
from forkctl.errors import suggest
from forkctl.measure import drivers, variables
from forkctl.measure.plan import flags as flag_axes
from forkctl.measure.plan import request as request_axes
from forkctl.runs.record import RECORDED, Rate, Settings, Workload
from forkctl.typed import as_list, parse_count, parse_switch

WORKLOAD_AXES = Workload._fields
PLAIN_AXES = (*WORKLOAD_AXES, "build")
AUTO: Final = "auto"
"""As a load: the highest within the limits."""
Auto = Literal["auto"]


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


def within(least: int, most: int) -> Callable[[object], int]:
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


def _rates(typed: object) -> list[object]:
    if isinstance(typed, str) and re.fullmatch(r"0,\d+|\d+,0\d\d", typed):
        raise ValueError(f"`{typed}` could be one number or a list; write it with a point, or in brackets")
    return variables.split_numbers(typed)


def _rate(value: object) -> Rate:
    if value is None:
        return None
    if str(value).strip().lower() == RECORDED:
        return RECORDED
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(/s)?", str(value).strip(), re.ASCII)
    if not match or not 0.001 <= float(match[1]) <= 10_000:
        raise ValueError(
            f"`{value}` is not a number of requests a second from 0.001 to 10000; null is back to back"
        )
    return float(match[1])


def _or_auto(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    return lambda value: AUTO if str(value).strip().lower() == AUTO else parse(value)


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


Names = Annotated[list[str], _axis(as_list, _name)]
Tokens = Annotated[list[int], _axis(variables.split_numbers, within(0, 1 << 24))]
Repeats = Annotated[list[int], _axis(variables.split_numbers, within(1, 1024))]


class Axes(userfile.Section):
    """Values for some of the axes; an empty list stands for an axis that was not given."""

    driver: Annotated[list[str], _axis(as_list, _driver)] = []
    model: Names = []
    depth: Tokens = []
    generate: Annotated[list[int], _axis(variables.split_numbers, within(2, 1 << 24))] = []
    prompt: Tokens = []
    concurrency: Annotated[list[int | Auto], _axis(variables.split_numbers, _or_auto(within(1, 1024)))] = []
    turns: Repeats = []
    prompts: Annotated[list[str | None], _axis(as_list, _prompts)] = []
    rate: Annotated[list[Rate | Auto], _axis(_rates, _or_auto(_rate))] = []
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
