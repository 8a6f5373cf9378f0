"""Finds a run's builds and files again after the folder around them was renamed, moved or mounted elsewhere."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from forkctl import storage
from forkctl.runs.record import Cell, Manifest


def find(stored: str, run: Path, digest: str, fingerprint_of: Callable[[Path], str | None]) -> str | None:
    """Where the thing that was at `stored` is now. Only its content decides that it is the same."""
    paths = _candidates(Path(stored), run)
    return next((str(path) for path in paths if fingerprint_of(path) == digest), None)


def _candidates(stored: Path, run: Path) -> Iterator[Path]:
    """The stored path, and then each ending of it below each folder that may have moved with it."""
    yield stored
    here = Path.cwd()
    roots = dict.fromkeys([*run.resolve().parents, here, *here.parents, storage.cache_dir()])
    endings = (Path(*stored.parts[start:]) for start in range(1, len(stored.parts) + 1))
    paths = dict.fromkeys(root / ending for ending in endings for root in roots)
    yield from (path for path in paths if path != stored and os.access(path, os.R_OK))


def followed(manifest: Manifest, places: dict[str, str]) -> Manifest:
    """`places` gives the new path for each old one. The names of builds and models stay as they were."""
    if not places:
        return manifest

    def text(value: str) -> str:
        for old, new in places.items():
            if old in value:
                return value.replace(old, new)
        return value

    def cell(old: Cell) -> Cell:
        env = {name: value and text(value) for name, value in old.settings.env.items()}
        settings = old.settings.model_copy(update={"env": env, "args": tuple(map(text, old.settings.args))})
        return old.model_copy(update={"settings": settings})

    builds = {
        name: build.model_copy(update={"bin_dir": places.get(build.bin_dir, build.bin_dir)})
        for name, build in manifest.builds.items()
    }
    models = {
        name: model.model_copy(update={"path": places.get(model.path, model.path)})
        for name, model in manifest.models.items()
    }
    files = {places.get(path, path): digest for path, digest in manifest.files.items()}
    cells = tuple(map(cell, manifest.cells))
    return manifest.model_copy(update={"builds": builds, "models": models, "files": files, "cells": cells})
