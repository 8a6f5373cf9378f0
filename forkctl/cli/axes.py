"""The options that stand for a matrix's axes, and how their values are typed."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from forkctl.declaration import Declared

HELP = {
    "driver": "server, bench or python.",
    "model": "A GGUF path, OWNER/REPO[:QUANT] on Hugging Face, or synth:NAME. NAME=MODEL names it.",
    "build": "PROFILE[:stock][@REF], a folder or archive of binaries, or a server's URL. NAME=BUILD names it.",
    "depth": "Tokens in the context before the timed generation.",
    "generate": "Tokens to generate.",
    "prompt": "Tokens of the prompt test, and of each later turn; 0 for none.",
    "concurrency": "Streams at once, or auto for the most within the limits.",
    "turns": "Turns on one growing context.",
    "prompts": "Real prompts: chat, code, agent or a file. Default: filler.",
    "rate": "Requests a second, arriving at random; auto; or recorded. Default: back to back.",
    "graphs": "CUDA graphs: on, off or on,off.",
    "args": "One set of extra flags, such as --args='-t 4'.",
    "env": "NAME=A,B; the value null means not set.",
    "request": "FIELD=A,B: a field of each request, such as top_k=0,40.",
    "flag": "NAME=A,B: a flag as an axis, such as ub=256,512.",
}


def keys_of(options: Mapping[str, Any], declared: "Declared") -> dict[str, Any]:
    """The matrix's keys, for the options that were given."""
    return {
        "flags" if key == "flag" else key: _typed(key, value, declared)
        for key, value in options.items()
        if value not in (None, ())
    }


def _exists(text: str) -> bool:
    return os.access(text, os.F_OK)  # Path.exists raises for text that is too long to be a name


def _typed(key: str, value: Any, declared: "Declared") -> Any:
    from forkctl.measure import variables

    for item in value if key in HELP and key not in ("args", "model", "build", "prompts") else ():
        if re.search(r"\d,0\d\d\b", item):
            raise click.BadParameter(
                f"commas make a list; write `{item}` without separators", param_hint=f"--{key}"
            )
    if key == "env":
        env: dict[str, list[str | None]] = {}
        for item in value:
            name, equals, text = item.partition("=")
            if not equals:
                raise click.BadParameter(f"write {name}=VALUE, or {name}=A,B for an axis", param_hint="--env")
            parts = (
                [text]
                if variables.holds_commas(name, declared) and "null" not in text
                else text.strip("[]").split(",")
            )
            env.setdefault(name, []).extend(None if p.strip() in ("null", "~") else p.strip() for p in parts)
        return env
    if key in ("request", "flag"):
        return _named_axes(key, value)
    if key == "args":
        return list(value)
    if key in HELP:
        parts = [part.strip() for item in value for part in ([item] if _exists(item) else item.split(","))]
        return [None if part == "null" and key in ("prompts", "rate") else part for part in parts]
    return value


def _named_axes(key: str, items: tuple[str, ...]) -> dict[str, list[str | None]]:
    from forkctl.measure.plan import flags, request

    axes: dict[str, list[str | None]] = {}
    for item in items:
        name, equals, text = item.partition("=")
        try:
            if not equals:
                raise ValueError(f"write {name}=VALUE, or {name}=A,B for an axis")
            axes.setdefault(name, []).extend((request if key == "request" else flags).split(name, text))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=f"--{key}") from None
    return axes
