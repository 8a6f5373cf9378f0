"""Lends a workspace's place to a ref, so that it builds on earlier work and leaves nothing in it.

Ninja and the compilers record absolute paths, so a copy is of use only at the path of its original. While a ref builds,
the fork's own workspace lies beside it as ROOT@own. The ref's copy is then kept as ROOT@COMMIT, from which only that
commit's descendants start, since they hold its author's code anyway.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from forkctl import process, storage
from forkctl.builds import strangers
from forkctl.series.source import SourceTree
from forkctl.series.upstream import store

_MARK = "lent"  # where the ref cannot write
_OWN = "own"
_KEPT = 3
_FARTHEST_ANCESTOR = 5000


def take_back(root: Path) -> None:
    """Leaves the fork's own workspace at `root`, or none, whenever a loan was cut short."""
    if (root / _MARK).exists():
        kept = _beside(root, (root / _MARK).read_text())
        shutil.rmtree(kept, ignore_errors=True)
        root.rename(kept)
    if _beside(root, _OWN).exists() and not root.exists():
        _beside(root, _OWN).rename(root)


@contextlib.contextmanager
def lent(root: Path, source: SourceTree, pin: str) -> Iterator[None]:
    """Hold `storage.locked(root)` around it."""
    name = source.tree if source.unexported else source.upstream_commit
    copy = _beside(root, name)
    if not copy.exists():
        with storage.staged(copy) as staging:
            if (start := _nearest(root, source, pin)).exists():
                _copy(start, staging)
                start.touch()
            (staging / _MARK).write_text(name)
    copy.touch()
    kept = sorted(root.parent.glob(f"{root.name}@[0-9a-f]*"), key=lambda folder: -folder.stat().st_mtime)
    for old in kept[_KEPT:]:
        shutil.rmtree(old, ignore_errors=True)
    try:
        if root.exists():
            root.rename(_beside(root, _OWN))
        storage.write_atomically(copy / _MARK, name)
        copy.rename(root)
        yield
    finally:
        take_back(root)


def _beside(root: Path, name: str) -> Path:
    return root.with_name(f"{root.name}@{name}")


def _nearest(root: Path, source: SourceTree, pin: str) -> Path:
    for commit in itertools.islice(_history(source.upstream_commit), _FARTHEST_ANCESTOR):
        if commit == pin and root.exists():
            break
        if (_beside(root, commit) / _MARK).exists():
            return _beside(root, commit)
    return root


def _history(commit: str) -> Iterator[str]:
    """Git stops where a fetch was shallow, although that commit names its parent and the store may hold it."""
    git = store.repository()
    while line := git.run("rev-list", "--first-parent", commit, check=False).text.split():
        yield from line
        if not (parent := re.match(r"tree \w+\nparent (\w+)", git.text("cat-file", "commit", line[-1]))):
            return
        commit = parent[1]
    yield commit


def _copy(start: Path, staging: Path) -> None:
    """Confined, since a process that the earlier ref left running could swap a folder there for a link."""
    confine = None if strangers.trusted() else strangers.rules({}, [start], [staging]).enforce
    process.run(["cp", "-a", f"{start}/.", staging], env={"PATH": os.defpath}, before=confine)
