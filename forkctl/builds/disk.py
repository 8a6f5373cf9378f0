"""What forkctl keeps on disk, and freeing it. Results and the checkout are never candidates."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from forkctl import storage
from forkctl.builds import archive, builder
from forkctl.fork import Fork

KINDS = {
    "old-builds": "finished builds that a newer one of their profile replaced, and logs of failed ones",
    "builds": "the latest build of each profile, and those that `serve` made outside a fork",
    "workspaces": "compiler output and the web UI, shared between forks",
    "ccache": "the compiler cache, shared between forks",
    "models": "synthetic and downloaded models",
    "downloads": "upstream sources, CUDA toolkits, Node.js and unpacked archives",
    "served": "what a printed llama-swap entry or preset needs; `all` leaves it",
}
_IN_CACHE = {
    "builds": ["forks/*"],
    "workspaces": ["work/*", "web-ui/*"],
    "ccache": ["ccache", "cuda-jit", "homes/*"],
    "models": ["models/*"],
    "downloads": ["upstream", ".*.partial", "toolkits/*", "archives/*"],
}


@dataclass(frozen=True)
class Item:
    kind: str
    path: Path
    size: int


def inventory(fork: Fork | None) -> list[Item]:
    found = list(_builds(fork)) if fork else []
    for kind, patterns in _IN_CACHE.items():
        found += [(kind, path) for pattern in patterns for path in storage.cache_dir().glob(pattern)]
    links = _served_folder().glob("*")
    served = {folder for link in links for folder in (link.readlink(), *link.readlink().parents)}
    return [
        Item("served" if path in served else kind, path, size_of(path))
        for kind, path in found
        if path.suffix != ".lock"
    ]


def keep(paths: Iterable[Path]) -> None:
    """A configuration outside forkctl names these, so they go only when the user asks for `served`."""
    _served_folder().mkdir(parents=True, exist_ok=True)
    for path in paths:
        with contextlib.suppress(FileExistsError):
            (_served_folder() / storage.digest(path)).symlink_to(path)


def _served_folder() -> Path:
    return storage.cache_dir() / "served"


def size_of(path: Path) -> int:
    files = archive.contents(path).values() if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files if file.exists())


def remove(item: Item) -> bool:
    """False if another forkctl is working on it."""
    path = item.path
    owner = path.with_name(path.name.removeprefix(".").removesuffix(".partial").removesuffix(".log"))
    # A ref's copy of a workspace is in use whenever the workspace is.
    guard = owner.with_name(owner.name.partition("@")[0]) if owner.parent.name == "work" else owner
    try:
        with filelock.FileLock(storage.lock_file(guard), blocking=False):
            if path.is_dir() and not path.is_symlink():
                # Renamed first: a half-deleted folder must not pass for a finished one.
                doomed = owner.with_name(f".{owner.name}.partial")
                if path != doomed:
                    shutil.rmtree(doomed, ignore_errors=True)
                    path.rename(doomed)
                shutil.rmtree(doomed)
            else:
                path.unlink(missing_ok=True)
    except filelock.Timeout:
        return False
    return True


def _builds(fork: Fork) -> Iterator[tuple[str, Path]]:
    seen = set()
    for build in builder.finished_builds(fork):
        variant = (build.name, build.record and (build.record.lean, build.record.web_ui))
        yield "old-builds" if variant in seen else "builds", build.bin_dir.parent
        seen.add(variant)
    for pattern in ("*.log", ".*.partial"):
        yield from (("old-builds", path) for path in fork.builds_dir.glob(pattern))
