"""The `--format` and `-o` options that `report` and `compare` share."""

from collections.abc import Collection
from pathlib import Path

import click

from forkctl.errors import InputError, suggest

_BY_ENDING = {"htm": "html", "markdown": "md"}


def choose_format(asked: str | None, output: Path | None, known: Collection[str]) -> str:
    if asked is None:
        ending = output.suffix[1:].lower() if output else ""
        ending = _BY_ENDING.get(ending, ending)
        return ending if ending in known else "table"
    if asked.lower() not in known:
        raise InputError(f"There is no format `{asked}`.", suggest(asked, known))
    return asked.lower()


def emit(text: str, output: Path | None) -> None:
    content = text.encode()  # the formats are UTF-8, whatever the locale
    if output is None or str(output) == "-":
        click.echo(content, nl=False)
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)
