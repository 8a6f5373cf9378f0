"""The one way in which a study starts a run, or goes on with one."""

import contextlib
import itertools
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure import extending
from forkctl.measure.execute import lanes, resuming
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.order import Order
from forkctl.runs.folder import Run, RunFolder, refuse_occupied

log = logging.getLogger(__name__)


def fill(
    order: Order,
    *,
    name: str,
    create: Callable[[Path], RunFolder],
    work: Callable[[RunFolder, list[Lane]], None],
    resume: str | None,
) -> Run:
    """Reopens `order.run`, or has `create` make a run in a new folder. `work` then does whatever the run lacks.

    `name` ends the name of a default folder. `resume` is the command that goes on with the run when it is given
    the folder, or None if the same command does that again.
    """
    lanes.select(order.gpus, gpu.devices())  # a mistake shows before any compiling
    if order.run:
        folder = resuming.reopen(order.run, same_machine=not order.cluster)
    else:
        with new_folder(order, name) as path:
            folder = create(path)
    log.info("The run is in %s", folder.path)
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another forkctl is measuring {folder.path}.", "Wait for it, or stop it.") from None
    try:
        if order.rounds:
            folder = extending.extend(folder, order.rounds)
        work(folder, lanes.choose(folder.manifest, order.gpus))
    except (KeyboardInterrupt, OSError) as error:
        again = f"`forkctl {resume} {shlex.quote(str(folder.path))}`" if resume else "the same command"
        error.add_note(f"Nothing measured is lost: go on with {again}.")
        raise
    finally:
        lock.release()
    return folder.read()


@contextlib.contextmanager
def new_folder(order: Order, name: str) -> Iterator[Path]:
    """A default name is taken at once, since another run may start while this one is still building."""
    if order.output:
        refuse_occupied(order.output)
        yield order.output
        return
    results = order.fork.results_dir if order.fork else Path("results")
    stem, made = results / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}", [] if results.exists() else [results]
    for number in itertools.count():
        path = Path(f"{stem}-{number}" if number else stem)
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            if not os.path.lexists(path):  # it is results/ that is no folder
                raise
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # only what stayed empty goes
            for folder in (path, *made):
                folder.rmdir()
