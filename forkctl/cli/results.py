"""What the commands that show results share: where the runs are, `--format` and `-o`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import click

from forkctl.cli import options
from forkctl.errors import ForkctlError, InputError, suggest

if TYPE_CHECKING:
    from forkctl.studies.answer import Answer

_BY_ENDING = {"htm": "html", "markdown": "md"}


def file_options(formats: str) -> Callable[[options.CommandT], options.CommandT]:
    return options.combine(
        click.option(
            "--format", metavar="FORMAT", help=f"{formats}. Default: by the ending of FILE, else table."
        ),
        click.option(
            "-o",
            "--output",
            metavar="FILE",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Write to FILE instead of standard output.",
        ),
    )


def results_folder() -> Path:
    """Where `run` puts a run by default."""
    fork = options.optional_fork()
    return fork.results_dir if fork else Path("results")


def choose_format(asked: str | None, output: Path | None, known: Collection[str]) -> str:
    if asked is None:
        ending = output.suffix[1:].lower() if output else ""
        ending = _BY_ENDING.get(ending, ending)
        return ending if ending in known else "table"
    if asked.lower() not in known:
        raise InputError(f"There is no format `{asked}`.", suggest(asked, known))
    return asked.lower()


def emit(text: str, output: Path | None = None) -> None:
    content = text.encode()  # the formats are UTF-8, whatever the locale
    if output is None or str(output) == "-":
        click.echo(content, nl=False)
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)


def show(answer: "Answer") -> None:
    emit(answer.text)
    if answer.problems:
        raise ForkctlError("\n".join(answer.problems), answer.fix)
