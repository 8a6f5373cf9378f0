"""Merges three trees, with no work tree and no common history."""

import os
import posixpath
from dataclasses import dataclass

from forkctl.errors import CommandError
from forkctl.series.git import Git, scratch

OURS = "upstream"
"""The label on the opening conflict marker."""

_PATHS_LENGTH = 100_000  # well within any system's limit on a command line


@dataclass(frozen=True)
class Merge:
    tree: str
    """With markers in the files that conflict."""
    stages: str = ""
    """The unmerged index entries, as `git ls-files --unmerged -z` gives them."""

    @property
    def conflicts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.partition("\t")[2] for row in self.stages.split("\0") if row))


def merge(repository: Git, base: str, ours: str, theirs: str, label: str, style: str = "merge") -> Merge:
    """`merge-recursive` writes only the files that it merges. `merge-tree` would need git 2.40.

    `style` is git's `merge.conflictStyle`, or `theirs` to settle lines that conflict in favour of that side.
    """
    with scratch(repository.objects) as git:
        git = git.using(**{f"GITHEAD_{ours}": OURS, f"GITHEAD_{theirs}": label})
        git.run("read-tree", ours)
        renames = "--find-renames" if _renames_matter(git, base, ours, theirs) else "--no-renames"
        command = (
            "merge-recursive",
            renames,
            *(["--theirs"] if style == "theirs" else []),
            base,
            "--",
            ours,
            theirs,
        )
        markers = () if style == "theirs" else ("-c", f"merge.conflictStyle={style}")
        result = git.run("-c", "merge.renameLimit=20000", *markers, *command, check=False)
        stages = os.fsdecode(git.run("ls-files", "--unmerged", "-z").stdout)
        if result.returncode not in (0, 1) or (result.returncode and not stages):
            raise CommandError(["git", *command], result.returncode, result.output)
        if stages:
            # A conflict that has no markers keeps upstream's file, or else the patch's.
            rows = [row.partition("\t") for row in stages.split("\0") if row]
            kept = {path: entry[:-2] for stage in "32" for entry, _, path in rows if entry.endswith(stage)}
            changes = [f"0 {'0' * 40}\t{path}\0" for _, _, path in rows]
            changes += [f"{entry} 0\t{path}\0" for path, entry in kept.items()]
            git.run("update-index", "-z", "--index-info", input=os.fsencode("".join(changes)))
            git.run("add", "--force", "--ignore-removal", ".")
        return Merge(git.text("write-tree"), stages)


def _renames_matter(git: Git, base: str, ours: str, theirs: str) -> bool:
    """Finding renames across months of upstream takes seconds, and most patches touch no moved file."""
    changes, upstreams = git.changes(base, theirs), git.changes(base, ours)
    gone = {path for path, letter in upstreams.items() if letter == "D"}
    new = [path for path, letter in upstreams.items() if letter == "A"]
    if "D" in changes.values() or _any_moved(git, base, ours, [*gone & changes.keys()], new):
        return True
    # A new file follows its folder, which has moved only if nothing is left in it.
    thinned = {posixpath.dirname(path) for path in gone}
    folders = {posixpath.dirname(path) for path, letter in changes.items() if letter == "A"}
    return any(not git.resolve(f"{ours}:{folder}") for folder in folders & thinned)


def _any_moved(git: Git, base: str, ours: str, gone: list[str], new: list[str]) -> bool:
    """Searches for just these files, which is far quicker than for all that went."""
    if not gone or not new:
        return False
    if sum(map(len, (*gone, *new))) > _PATHS_LENGTH:
        return True
    search = ("diff-tree", "-r", "-z", "--find-renames", "-l0", "--diff-filter=R", "--name-only", base, ours)
    return bool(git.fields(*search, "--", *gone, *new))
