"""Finds the runs in a folder of results."""

import contextlib
from pathlib import Path

from forkctl.errors import InputError
from forkctl.runs.folder import MANIFEST, RunFolder


def runs_in(folder: Path) -> list[Path]:
    """A run stands for itself."""
    if (folder / MANIFEST).is_file():
        return [folder]
    return sorted(file.parent for file in folder.glob(f"[!.]*/{MANIFEST}"))


def latest(folder: Path) -> Path:
    """The run that began last, by its own record, since a copy or a checkout changes the files' times."""
    began = []
    for path in runs_in(folder):
        with contextlib.suppress(InputError):
            began.append((RunFolder.open(path).manifest.created, (path / MANIFEST).stat().st_mtime, path))
    if not began:
        raise InputError(
            f"There is no readable run in {folder}.", "Name a run's folder, or make one with `forkctl run`."
        )
    return max(began)[2]
