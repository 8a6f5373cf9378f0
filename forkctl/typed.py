"""Values as people type them, in a file or on the command line."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import pydantic

from forkctl.errors import InputError

_COUNT = re.compile(r"\+?(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?) ?(k)?", re.IGNORECASE | re.ASCII)
_SWITCHES = {"on": True, "yes": True, "true": True, "off": False, "no": False, "false": False}


def parse_seconds(value: object) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h)?", str(value).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"`{value}` is not a time, such as 90s, 20m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def resolve_path(text: str, base: Path) -> Path:
    """A path from a file is relative to that file's folder, and may start with `~`."""
    try:
        return (base / Path(text).expanduser()).resolve()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"`{text}` is not a usable path: {error}") from None


def parse_count(value: object) -> int:
    """A whole number as people type it: `010`, `4_096`, `1e3`, or `4k` for 4096."""
    text = str(value).strip()
    match = _COUNT.fullmatch(text)
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        raise ValueError(f"`{text}` could be a fraction, a list or one number; write it without separators")
    if match and len(text) > 100:
        raise ValueError(f"`{text:.20}...` is too large")
    if match:
        number = Decimal(match[1]) * (1024 if match[2] else 1)
        if number == number.to_integral_value():
            return int(number)
    raise ValueError(f"`{text}` is not a whole number of 0 or more, such as 512, 4_096 or 4k")


def switch_of(text: str) -> bool | None:
    """What `on`, `no`, `true` and their like mean; None for any other word."""
    return _SWITCHES.get(text.strip().lower())


def parse_switch(value: object) -> bool:
    switch = {"1": True, "0": False}.get(str(value), switch_of(str(value)))
    if switch is None:
        raise ValueError(f"`{value}` is neither on nor off")
    return switch


def as_list(value: object) -> list[Any]:
    """One value, a list, or a list typed without its brackets."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and re.search(r",\s", value):
        return [None if item in ("null", "~") else item for item in re.split(r"\s*,\s+", value.strip())]
    return [value]


Count = Annotated[int, pydantic.BeforeValidator(parse_count)]
Switch = Annotated[bool, pydantic.BeforeValidator(parse_switch)]
