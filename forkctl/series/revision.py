"""The series as it was at a revision of the git repository that holds the fork."""

import os
import tempfile
from pathlib import Path

from forkctl import process
from forkctl.errors import InputError
from forkctl.fork import FILE_NAME, Fork, Upstream
from forkctl.series.patches import quilt
from forkctl.series.patches.quilt import PatchFile


def git(fork: Fork, *words: str) -> bytes | None:
    """On the repository that holds the fork, which is the user's, with their settings. None if it fails."""
    result = process.run(["git", *words], cwd=fork.root, check=False)
    return result.stdout if result.returncode == 0 else None


def has_fork(fork: Fork, revision: str) -> bool:
    """A fork may lie in a repository that is older than it, or in none."""
    return git(fork, "cat-file", "-e", "--end-of-options", f"{revision}:./{FILE_NAME}") is not None


def series_at(fork: Fork, revision: str, fix: str) -> tuple[Upstream, tuple[PatchFile, ...]]:
    if not has_fork(fork, revision):
        raise InputError(f"At {revision} there is no {FILE_NAME} in the fork's own git repository.", fix)
    listing = git(fork, "ls-tree", "-r", "-z", "--end-of-options", revision, FILE_NAME, "patches") or b""
    with tempfile.TemporaryDirectory() as scratch:
        for entry, _, name in (row.partition(b"\t") for row in listing.split(b"\0") if row):
            path = Path(scratch, os.fsdecode(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(git(fork, "cat-file", "blob", entry.split()[2].decode()) or b"")
            path.chmod(0o755 if entry.startswith(b"100755") else 0o644)
        try:
            old = Fork.load(Path(scratch))
            return old.upstream, quilt.load(old, warn=False)
        except InputError as error:
            raise InputError(f"At {revision}: {error.message.replace(f'{scratch}/', '')}", fix) from None
