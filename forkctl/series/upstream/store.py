"""The git repository in the cache that holds upstream's commits for all forks. Nothing borrows from it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from forkctl import storage
from forkctl.series.git import Git, create_bare


def folder() -> Path:
    return storage.cache_dir() / "upstream"


def repository() -> Git:
    return Git(folder() / "store.git")


def holds(commit: str) -> bool:
    return _ref(commit).exists()


def record(commit: str) -> None:
    """Note that all of a commit's files have arrived."""
    _ref(commit).parent.mkdir(exist_ok=True)
    storage.write_atomically(_ref(commit), f"{commit}\n")


def _ref(commit: str) -> Path:
    return repository().git_dir / "refs" / "upstream" / commit


@contextlib.contextmanager
def receiving() -> Iterator[Git]:
    """Hold the store in order to add upstream commits to it."""
    git = repository()
    with storage.locked(git.git_dir, "the upstream cache"):
        if not git.git_dir.exists():
            with storage.staged(git.git_dir) as staging:
                create_bare(staging)
        for pattern in ("*.lock", "refs/**/*.lock", "objects/pack/tmp_*"):  # left by a killed fetch
            for leftover in git.git_dir.glob(pattern):
                leftover.unlink()
        yield git
