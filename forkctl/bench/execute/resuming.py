"""Opens a run in order to go on measuring it."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

import filelock

from forkctl.bench import drivers
from forkctl.bench.execute import machine
from forkctl.build.binaries import Build
from forkctl.errors import InputError
from forkctl.models.header import fingerprint, split_files
from forkctl.runs.folder import RunFolder


def reopen(path: Path, same_machine: bool = True) -> RunFolder:
    """A run that can go on: new measurements would be of the same things as the old ones."""
    folder = RunFolder.open(path)
    manifest, changes = folder.manifest, []
    for name, build in manifest.builds.items():
        if running := drivers.reach(name):
            if running.facts().fingerprint != build.fingerprint:
                changes.append(f"the server at {name} has another version or model")
        elif not any(Path(build.bin_dir).glob("llama-*")):
            changes.append(f"the build {name} is gone from {build.bin_dir}")
        elif Build.open(Path(build.bin_dir), name).fingerprint() != build.fingerprint:
            changes.append(f"the build {name} has changed")
    for name, model in manifest.models.items():
        if not all(file.is_file() for file in split_files(Path(model.path))):
            changes.append(f"the model {name} is gone from {model.path}")
        elif fingerprint(Path(model.path)) != model.fingerprint:
            changes.append(f"the model {name} has changed")
    if same_machine:
        now = machine.describe()
        for key in ("host", "system", "cpu", "cpus", "gpus", "driver"):
            if getattr(now, key) != getattr(manifest.machine, key):
                changes.append(f"the machine has changed ({key})")
    if changes:
        raise InputError(
            f"Cannot resume {path}: {'; '.join(changes)}.",
            "Start a new run. `forkctl report` still reads this one, and `forkctl compare` sets two side by side.",
        )
    return folder


@contextlib.contextmanager
def filling(folder: RunFolder, command: str = "run --resume") -> Iterator[None]:
    """Only one forkctl at a time decides what a run still needs."""
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another forkctl is measuring {folder.path}.", "Wait for it, or stop it.") from None
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(
            f"Nothing measured is lost: go on with `forkctl {command} {shlex.quote(str(folder.path))}`."
        )
        raise
    finally:
        lock.release()
