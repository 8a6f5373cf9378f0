"""Changes fork.yaml, patches/ and the checkout as one step.

Everything is first written to a folder, whose renaming decides the change. What remains is renames and a
repeatable move of the checkout, which the next command finishes if this one is killed.
"""

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from forkctl import storage
from forkctl.fork import Fork
from forkctl.series import move
from forkctl.series.checkout import Checkout
from forkctl.series.state import State

log = logging.getLogger(__name__)


def _pending(fork: Fork) -> Path:
    return fork.state_dir / "pending"


def is_interrupted(fork: Fork) -> bool:
    return (_pending(fork) / "plan.json").exists()


@contextlib.contextmanager
def exclusive(fork: Fork) -> Iterator[Fork]:
    """Lock the series and finish an interrupted change. Yields the fork as it then is."""
    with storage.locked(fork.state_dir / "series", "this fork's patches"):
        if is_interrupted(fork):
            log.info("Finishing the change that an interrupted forkctl began")
            _finish(fork, resumed=True)
        yield Fork.load(fork.root)


def commit(
    fork: Fork, state: State, files: Mapping[Path, bytes | None] | None = None, to: move.Move | None = None
) -> None:
    """Write `files` (None deletes one), move the checkout and record its state. Hold `exclusive`."""
    shutil.rmtree(_pending(fork), ignore_errors=True)
    with storage.staged(_pending(fork)) as staging:
        steps = []
        for number, (path, content) in enumerate((files or {}).items()):
            if content is not None:
                storage.write_atomically(staging / str(number), content)
                if path.exists():
                    shutil.copymode(path, staging / str(number))
            steps.append([str(path.relative_to(fork.root)), _hash(path), content is not None])
        plan = {"files": steps, "state": asdict(state), "move": asdict(to) if to else None}
        storage.write_atomically(staging / "plan.json", json.dumps(plan))
    _finish(fork, resumed=False)


def _finish(fork: Fork, *, resumed: bool) -> None:
    pending = _pending(fork)
    plan = json.loads((pending / "plan.json").read_text())
    for number, (name, old_hash, written) in enumerate(plan["files"]):
        path, new = fork.root / name, pending / str(number)
        if written and not new.exists():
            continue
        if resumed and _hash(path) not in (old_hash, None):
            kept = path.with_name(f"{path.name}.orig")
            shutil.copy2(path, kept)
            log.warning("%s was edited after the interruption; that version is now %s.", name, kept.name)
        if written:
            path.parent.mkdir(parents=True, exist_ok=True)
            new.replace(path)
        else:
            path.unlink(missing_ok=True)
    checkout = Checkout(fork.checkout)
    if checkout.state():  # unless it has been deleted since
        if resumed:
            checkout.remove_leftovers()
        if plan["move"]:
            (move.resume if resumed else move.perform)(checkout, move.Move(**plan["move"]))
        checkout.record(State.from_json(plan["state"]))
    (pending / "plan.json").unlink()
    shutil.rmtree(pending)


def _hash(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
