"""Shows the library's notices and progress on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

import click

from forkctl import progress
from forkctl.text import printable, printable_lines

_PLAIN_INTERVAL = 30.0


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = click.style("warning: ", fg="yellow") if record.levelno >= logging.WARNING else ""
        # Through sys.stderr as it is now, which a live progress bar replaces to keep lines above itself.
        click.echo(prefix + printable_lines(self.format(record)), file=sys.stderr)


def install(verbose: bool) -> None:
    logger = logging.getLogger("forkctl")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    progress.set_display(_bar if sys.stderr.isatty() and not verbose else _lines)


def _state(done: float, total: float, started: float) -> str:
    state = f"{done:.0f}/{total:.0f}"
    if 0 < done < total:
        left = (time.monotonic() - started) / done * (total - done)
        state += f", about {left / 60:.0f} min left" if left > 90 else f", about {left:.0f} s left"
    return state


@contextlib.contextmanager
def _lines(description: str) -> Iterator[progress.Update]:
    started = shown = time.monotonic()

    def update(done: float, total: float, detail: str) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PLAIN_INTERVAL:
            shown = time.monotonic()
            click.echo(f"  {_state(done, total, started)}  {printable(detail)}", err=True)

    click.echo(f"{printable(description)} ...", err=True)
    yield update


@contextlib.contextmanager
def _bar(description: str) -> Iterator[progress.Update]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False, table_column=Column(overflow="fold")),
    )
    started = time.monotonic()
    # Two redraws a second: the bar must not compete with a measurement.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task(printable(description), total=None, detail="")
        yield lambda done, total, detail: bar.update(
            task,
            completed=done,
            total=total,
            detail=f"{_state(done, total, started)}  {printable(detail)}",
        )
