"""The `flags` axes: one flag each, spelt as the cell's program spells it."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.measure.plan import options
from forkctl.measure.target import Target
from forkctl.typed import as_list, parse_count, switch_of

_HOLD_COMMAS = re.compile(
    r"ts|tensor-split|dev|devd|ot|otd|rpc|fitt|fit-target|lora.*|.*(device|override|prompt).*"
)


def flag_name(typed: str) -> str:
    """Without its dashes, since people know `ub` and `mlock`, and not how many each has."""
    name = typed.strip().lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII):
        raise ValueError(f"`{typed}` is not the name of a flag; write `ub: [256, 512]`")
    return name


def split(name: str, text: str) -> list[str | None]:
    """Commas make an axis, except in JSON and in the flags whose values are lists."""
    whole = _HOLD_COMMAS.fullmatch(flag_name(name)) or text.startswith("{")
    parts = (
        [text] if whole else [part.strip() for part in text.removeprefix("[").removesuffix("]").split(",")]
    )
    return [None if part in ("null", "~") else part for part in parts]


def axis(name: str, typed: object) -> list[str | None]:
    """The values that the flag takes. None: not given."""
    if isinstance(typed, str) and re.fullmatch(r"0,\d+|[1-9]\d{0,2}(,0\d\d)+", typed):
        raise ValueError(
            f"{name}: `{typed}` could be one number or a list; write it with a point, or in brackets"
        )
    values = split(name, typed) if isinstance(typed, str) else as_list(typed)
    if not values or not all(isinstance(v, str | int | float | None) and "\0" not in str(v) for v in values):
        raise ValueError(f"{name} needs a value, or a list of values such as [null, q8_0]")
    return [None if value is None else _number(str(value)) for value in values]


def _number(text: str) -> str:
    with contextlib.suppress(ValueError):  # llama.cpp would read 4k as 4
        return str(parse_count(text))
    return text


def words(
    chosen: Mapping[str, str | None], args: Sequence[str], target: Target, program: str
) -> tuple[str, ...]:
    """The command line for a cell's values. `args` are its other flags, which must not set the same thing."""
    found: list[str] = []
    for name, value in chosen.items():
        option = options.find(target, program, name)
        if clash := next(
            (flag for flag in arguments.flags([*args, *found]) if flag in option.spellings), None
        ):
            raise InputError(
                f"`flags` has {name}, and the matrix also gives {clash}, so one would override the other.",
                "Keep one of them.",
            )
        found += [] if value is None else _words(option, value)
    return tuple(found)


def _words(option: options.Option, value: str) -> list[str]:
    switch = switch_of(value)
    if option.value is None:  # the program is not built yet
        takes_value = switch is None or option.flag in (*arguments.FLASH_ATTENTION, *arguments.FIT)
    else:
        takes_value = bool(option.value)
    if takes_value:
        if switch is None:
            return [option.flag, value]
        in_digits = "0|1" in (option.value or "") and "on" not in (option.value or "")
        return [option.flag, str(int(switch)) if in_digits else "on" if switch else "off"]
    if switch is None and value not in ("0", "1", ""):
        raise InputError(f"{option.flag} takes no value, and `flags` gives it `{value}`.", "Write [off, on].")
    if switch or value in ("1", ""):
        return [option.flag]
    return [option.opposite] if option.opposite else []
