"""Opens a run in order to go on measuring it."""

import logging
import os
from pathlib import Path

from forkctl.builds.binaries import Build
from forkctl.errors import InputError
from forkctl.measure import drivers, moved
from forkctl.measure.execute import machine
from forkctl.models.header import fingerprint, split_files
from forkctl.runs.folder import RunFolder

log = logging.getLogger(__name__)


def reopen(path: Path, same_machine: bool = True) -> RunFolder:
    """A run that can go on: new measurements would be of the same things as the old ones."""
    folder = RunFolder.open(path)
    manifest, changes, places = folder.manifest, [], {}
    running = {name: target for name in manifest.builds if (target := drivers.reach(name, manifest.builds))}
    for name, target in running.items():
        if target.facts().fingerprint != manifest.builds[name].fingerprint:
            changes.append(f"the server at {name} has another version or model")
    needed = [
        *(
            (f"the build {n}", b.bin_dir, b.fingerprint, _of_build)
            for n, b in manifest.builds.items()
            if n not in running
        ),
        *((f"the model {n}", m.path, m.fingerprint, _of_model) for n, m in manifest.models.items()),
        *(
            (f"the file {Path(file).name}", file, digest, _of_model)
            for file, digest in manifest.files.items()
        ),
    ]
    for what, stored, digest, fingerprint_of in needed:
        found = moved.find(stored, path, digest, fingerprint_of)
        if found is None:
            there = fingerprint_of(Path(stored))
            changes.append(f"{what} has changed" if there else f"{what} is gone from {stored}")
        elif found != stored:
            log.info("Found %s at %s.", what, found)
            places[stored] = found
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
    return RunFolder(folder.path, moved.followed(manifest, places))


def _of_build(folder: Path) -> str | None:
    programs = [file for file in folder.glob("llama-*") if file.is_file() and os.access(file, os.X_OK)]
    return Build.open(folder, str(folder)).fingerprint() if programs else None


def _of_model(path: Path) -> str | None:
    return fingerprint(path) if all(file.is_file() for file in split_files(path)) else None
