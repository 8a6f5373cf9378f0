"""The pin and patches of an earlier release, from its archive or from the fork's own git history."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from forkctl.builds import archive
from forkctl.builds.binaries import RECORD, BuildRecord
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.series import revision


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
            or revision.git(fork, "rev-parse", "--verify", "--end-of-options", f"{since}^{{commit}}") is None
        ):
            raise InputError(
                f"`{since}` is neither a file nor a commit of the fork's own repository.",
                "Name an earlier release's archive or tag. A shallow clone needs `git fetch --unshallow --tags`.",
            )
        return _of_commit(fork, since)
    if fork is None:
        return None
    own = [f"--exclude={release}", f"--exclude=v{release}"] if release else []
    tag = (
        (revision.git(fork, "describe", "--tags", "--abbrev=0", "--match=v[0-9]*", *own) or b"")
        .decode()
        .strip()
    )
    return _of_commit(fork, tag) if tag and revision.has_fork(fork, tag) else None


def _of_archive(path: Path) -> Contents:
    with tempfile.TemporaryDirectory() as scratch:
        archive.unpack(path, Path(scratch))
        for record in Path(scratch).glob(f"*/{RECORD}"):
            archive.check_contents(record.parent, path.name)
            return Contents.of_build(record.parent)
    raise InputError(f"{path} has no {RECORD}.", "Name the main archive that `forkctl package` made.")


def _of_commit(fork: Fork, ref: str) -> Contents:
    pin, patches = revision.series_at(fork, ref, "Name a later release with --since.")
    return Contents(ref, pin.commit, {patch.name: patch.whole() for patch in patches})
