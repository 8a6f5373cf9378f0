"""Changes fork.yaml, patches/ and the checkout as one step.

Everything is first written to a folder, whose renaming decides the change. What remains is renames and a
repeatable move of the checkout, which the next command finishes if this one is killed.
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from forkctl import storage
from forkctl.errors import CommandError, ForkctlError
from forkctl.fork import Fork
from forkctl.series.checkout import move
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import State
from forkctl.series.patches import folders
from forkctl.series.patches.folders import NewFile

log = logging.getLogger(__name__)

Files = Mapping[Path, bytes | NewFile | None]
"""None deletes a file. Bytes keep its mode and go through a link, and a `NewFile` does neither."""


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


def commit(fork: Fork, state: State, files: Files | None = None, to: move.Move | None = None) -> None:
    """Write `files`, move the checkout and record its state. Hold `exclusive`."""
    for path, content in (files or {}).items():
        _require_writable(path, deleted=not isinstance(content, bytes))
    checkout = Checkout(fork.checkout)
    checkout.require_ready(state, to.head if to else None)
    for name in checkout.git.changes(to.old_tree, to.tree) if to else ():
        _require_writable(checkout.root / name, deleted=True)
    shutil.rmtree(_pending(fork), ignore_errors=True)
    with storage.staged(_pending(fork)) as staging:
        steps, unlinked = [], []
        # Deletions come first, since a file may take the place of a folder.
        for number, (path, content) in enumerate(
            sorted((files or {}).items(), key=lambda f: f[1] is not None)
        ):
            if isinstance(content, NewFile):
                storage.write_atomically(staging / str(number), content.content)
                if content.mode == folders.EXECUTABLE:
                    folders.make_executable(staging / str(number))
                if path.is_symlink():
                    unlinked.append(number)
            elif content is not None:
                storage.write_atomically(staging / str(number), content)
                if path.exists():
                    shutil.copymode(path, staging / str(number))
            steps.append([str(path.relative_to(fork.root)), hash_of(path), content is not None])
        plan = {
            "files": steps,
            "unlinked": unlinked,
            "state": asdict(state),
            "move": asdict(to) if to else None,
        }
        storage.write_atomically(staging / "plan.json", json.dumps(plan))
    _finish(fork, resumed=False)


def _require_writable(path: Path, *, deleted: bool) -> None:
    """What cannot be finished must not be decided. A link is written through, but deleted itself."""
    target = path if deleted else path.resolve()
    folder = next(parent for parent in target.parents if parent.is_dir())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ForkctlError(
            f"Cannot change {path}: {folder} is read-only.",
            "Make that folder writable, or put a copy of the file in place of a link to it.",
        )


def _finish(fork: Fork, *, resumed: bool) -> None:
    try:
        _carry_out(fork, resumed=resumed)
    except (CommandError, OSError) as error:
        raise ForkctlError(
            f"The change to the fork is half done: {error}",
            "Remove the cause, and `forkctl apply` finishes it. If the cause lies in llama.cpp/, moving that "
            "folder aside also works.",
        ) from None


def _carry_out(fork: Fork, *, resumed: bool) -> None:
    pending = _pending(fork)
    plan = json.loads((pending / "plan.json").read_text())
    for number, (name, old_hash, written) in enumerate(plan["files"]):
        path, new = fork.root / name, pending / str(number)
        if written and not new.exists():
            continue
        if resumed and hash_of(path) not in (old_hash, hash_of(new), None):
            kept = path.with_name(f"{path.name}.orig")
            shutil.copy2(path, kept)
            log.warning("%s was edited after the interruption; that version is now %s.", name, kept.name)
        if written:
            _install(new, path if number in plan.get("unlinked", ()) else path.resolve())
        else:
            _delete(path, fork.patches_dir)
    checkout = Checkout(fork.checkout)
    if checkout.state():  # unless it has been deleted since
        state = State.from_json(plan["state"])
        if resumed:
            checkout.remove_leftovers()
            checkout.require_ready(state, plan["move"] and plan["move"]["head"])
        if plan["move"]:
            (move.resume if resumed else move.perform)(checkout, move.Move(**plan["move"]))
        checkout.record(state)
    (pending / "plan.json").unlink()
    shutil.rmtree(pending)


def _delete(path: Path, top: Path) -> None:
    """Folders below `top` go with their last file."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    for folder in (parent for parent in path.parents if top in parent.parents):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _install(new: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():  # a patch's folder, with only an editor's files left in it
        path.rename(path.with_name(f"{path.name}.orig"))
    if _renamed(new, path):
        return
    beside = path.with_name(f".{path.name}.new")
    shutil.copy(new, beside)
    if not _renamed(beside, path):  # the file itself is mounted, as in a container
        beside.unlink()
        shutil.copyfile(new, path)
    new.unlink()


def _renamed(old: Path, new: Path) -> bool:
    """False if a boundary between file systems is in the way."""
    try:
        old.replace(new)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        return False
    return True


def hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
