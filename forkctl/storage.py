"""The shared cache folder, and writes that a crash cannot leave half done."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from forkctl.errors import InputError

log = logging.getLogger(__name__)


def cache_dir() -> Path:
    """Where downloads, toolkits, models and compiler output live, shared between forks."""
    override = os.environ.get("FORKCTL_CACHE_DIR")
    return (Path(override).expanduser() if override else platformdirs.user_cache_path("forkctl")).resolve()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one, even after a crash or on a full disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold `path` against other forkctl processes, through a lock file beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file(path))
    try:
        lock.acquire(timeout=0.5)
    except filelock.Timeout:
        log.info("Waiting for another forkctl process that is using %s", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def lock_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Fill the yielded folder; it becomes `folder` only on success. Hold `locked(folder)` around it."""
    staging = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def made_once(folder: Path, what: str, fill: Callable[[Path], object]) -> Path:
    """`fill` is given an empty folder, unless this process or another has made `folder` already."""
    with locked(folder, what):
        if not folder.exists():
            with staged(folder) as staging:
                fill(staging)
    return folder


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def check_format(found: object, known: int, path: Path) -> None:
    """Refuse a stored file from a later forkctl, which this one could only misread."""
    if isinstance(found, int) and found > known:
        raise InputError(
            f"{path} has format {found}, and this forkctl reads formats up to {known}.", "Upgrade forkctl."
        )
