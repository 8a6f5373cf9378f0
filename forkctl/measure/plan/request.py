"""The `request` axes: fields of the JSON that a server is sent."""

import contextlib
import json
import math
import re
from typing import Any

from forkctl.measure import privacy
from forkctl.typed import as_list, parse_count, switch_of

_SET_BY = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict"), "`generate`"),
    **dict.fromkeys(("messages", "prompt"), "`prompts`"),
    **dict.fromkeys(("n", "n_cmpl", "id_slot"), "`concurrency`"),
    **dict.fromkeys(("stream", "stream_options", "timings_per_token", "response_fields"), "the driver"),
}
_HOLD_TEXT = ("model", "stop", "grammar", "user")
_HOLD_LISTS = ("stop", "samplers", "dry_sequence_breakers", "tools", "lora")
_FRACTION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


def field_name(typed: str) -> str:
    """People know `top-k` from the command line, and the server would ignore it."""
    name = typed.strip().lstrip("-").replace("-", "_")
    if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        raise ValueError(f"`{typed}` is not the name of a field; write `name: value`")
    if name in _SET_BY:
        raise ValueError(f"`{name}` is set by {_SET_BY[name]}; remove it")
    if privacy.looks_secret(name):
        raise ValueError(f"`{name}` looks like a secret, and a matrix is stored with its results; remove it")
    return name


def split(name: str, text: str) -> list[str | None]:
    """On the command line commas make an axis, except in text and in JSON that is no list of numbers."""
    numbers = re.fullmatch(r"\[((?:[-+.\d\s,]|null)+)\]", text)
    whole = not numbers and (field_name(name) in _HOLD_TEXT or text.startswith(("{", "[")))
    parts = [text] if whole else [part.strip() for part in (numbers[1] if numbers else text).split(",")]
    return [None if part in ("null", "~") else part for part in parts]


def axis(name: str, typed: object) -> list[Any]:
    """The values that the field takes. None: not sent. For a field that holds a list, a flat list is one value."""
    if isinstance(typed, str) and re.fullmatch(r"-?\d+,\d+", typed):
        raise ValueError(
            f"{name}: `{typed}` could be a fraction or a list; write it with a point, or in brackets"
        )
    if isinstance(typed, str):
        whole = name in _HOLD_TEXT or typed.startswith(("{", "["))
    else:
        whole = name in _HOLD_LISTS and not any(_is_list_or_null(item) for item in as_list(typed))
    values = [typed] if whole else as_list(typed)
    if not values:
        raise ValueError(f"{name} needs a value, or a list of values such as [0, 40]")
    return [_value(name, value) for value in values]


def _is_list_or_null(item: object) -> bool:
    return item is None or isinstance(item, list) or (isinstance(item, str) and item.startswith("["))


def _value(name: str, typed: object) -> Any:
    if not isinstance(typed, str):
        return typed if name in _HOLD_TEXT else _nested(typed)
    if typed.startswith(("{", "[")) and name != "grammar":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(typed, parse_constant=str)
        if name not in _HOLD_TEXT:
            raise ValueError(f"{name}: `{typed}` is not valid JSON")
    if name in _HOLD_TEXT:
        return typed
    switch = switch_of(typed)
    return _nested(typed) if switch is None else switch


def _nested(typed: object) -> Any:
    """A file's scalars arrive as text, and a server tells 40 from "40"."""
    if isinstance(typed, dict):
        return {key: _nested(value) for key, value in typed.items()}
    if isinstance(typed, list | tuple):
        return [_nested(value) for value in typed]
    if not isinstance(typed, str):
        return typed
    if _FRACTION.fullmatch(typed) and math.isfinite(number := float(typed)):
        return int(typed) if typed.lstrip("+-").isdecimal() else number
    with contextlib.suppress(ValueError):
        return parse_count(typed)
    return {"true": True, "false": False}.get(typed.lower(), typed)
