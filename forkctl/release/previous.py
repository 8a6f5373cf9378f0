"""The pin and patches of an earlier release, from its archive or from the fork's own git history."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from forkctl import process
from forkctl.builds import archive
from forkctl.builds.binaries import RECORD, BuildRecord
from forkctl.errors import InputError
from forkctl.fork import FILE_NAME, Fork
from forkctl.series.patches import quilt


@dataclass(frozen=True)
class Contents:
    name: str
    upstream_commit: str
    patches: dict[str, bytes]

    @classmethod
    def of_build(cls, folder: Path) -> "Contents":
        record = BuildRecord.read(folder / RECORD)
        patches = {name: (folder / "patches" / name).read_bytes() for name in record.patches}
        return cls(record.release or record.version, record.upstream_commit, patches)


def find(fork: Fork | None, since: str | None, release: str | None) -> Contents | None:
    """Without `since`, the latest `v*` tag other than the release's own. None for a first release."""
    if since and Path(since).is_file():
        return _of_archive(Path(since))
    if since:
        if (
            fork is None
            or _git(fork, "rev-parse", "--verify", "--end-of-options", f"{since}^{{commit}}") is None
        ):
            raise InputError(
                f"`{since}` is neither a file nor a commit of the fork's own repository.",
                "Name an earlier release's archive or tag. A shallow clone needs `git fetch --unshallow --tags`.",
            )
        return _of_commit(fork, since)
    if fork is None:
        return None
    own = [f"--exclude={release}", f"--exclude=v{release}"] if release else []
    tag = (_git(fork, "describe", "--tags", "--abbrev=0", "--match=v[0-9]*", *own) or b"").decode().strip()
    # A fork may lie in a repository whose tags are older than it.
    is_release = tag and _git(fork, "cat-file", "-e", f"{tag}:./{FILE_NAME}") is not None
    return _of_commit(fork, tag) if is_release else None


def _of_archive(path: Path) -> Contents:
    with tempfile.TemporaryDirectory() as scratch:
        archive.unpack(path, Path(scratch))
        for record in Path(scratch).glob(f"*/{RECORD}"):
            archive.check_contents(record.parent, path.name)
            return Contents.of_build(record.parent)
    raise InputError(f"{path} has no {RECORD}.", "Name the main archive that `forkctl package` made.")


def _of_commit(fork: Fork, ref: str) -> Contents:
    listing = _git(fork, "ls-tree", "-r", "-z", "--end-of-options", ref, FILE_NAME, "patches")
    paths = {os.fsdecode(row.partition(b"\t")[2]): row[:6] for row in (listing or b"").split(b"\0") if row}
    if FILE_NAME not in paths:
        raise InputError(f"At {ref} there is no {FILE_NAME}.", "Name a later commit with --since.")
    with tempfile.TemporaryDirectory() as scratch:
        for path, mode in paths.items():
            Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, path).write_bytes(_git(fork, "cat-file", "blob", f"{ref}:./{path}") or b"")
            Path(scratch, path).chmod(0o755 if mode == b"100755" else 0o644)
        try:
            old = Fork.load(Path(scratch))
            patches = quilt.load(old, warn=False)
        except InputError as error:
            cause = error.message.replace(f"{scratch}/", "")
            raise InputError(f"At {ref}: {cause}", "Name another release with --since.") from None
    return Contents(ref, old.upstream.commit, {patch.name: patch.whole() for patch in patches})


def _git(fork: Fork, *words: str) -> bytes | None:
    """On the repository that holds the fork, which is the user's, with their settings. None if it fails."""
    result = process.run(["git", *words], cwd=fork.root, check=False)
    return result.stdout if result.returncode == 0 else None
