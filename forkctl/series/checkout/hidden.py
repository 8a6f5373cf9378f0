"""Files whose edits git has been told not to see: by --assume-unchanged, --skip-worktree or core.ignoreStat.

forkctl clears these marks in its own copy of the index. Otherwise a build would lack such an edit, and a move
of the checkout would fail on it half way.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from forkctl.series.git import Git


@dataclass(frozen=True)
class Hidden:
    assumed: frozenset[str]
    skipped: frozenset[str]
    """Only those on disk. The others are left out of a sparse checkout, not deleted."""

    @classmethod
    def find(cls, git: Git) -> Self:
        rows = [(row[0], row[2:]) for row in git.fields("ls-files", "-v", "-z")]
        skipped = (name for tag, name in rows if tag in "Ss" and os.path.lexists(f"{git.work_tree}/{name}"))
        return cls(frozenset(name for tag, name in rows if tag in "hs"), frozenset(skipped))

    @property
    def names(self) -> frozenset[str]:
        return self.assumed | self.skipped

    def reveal(self, git: Git) -> None:
        _mark(git, "--no-assume-unchanged", self.assumed)
        _mark(git, "--no-skip-worktree", self.skipped)

    def restore(self, git: Git) -> None:
        """Mark again those that the index still has."""
        if self.names:
            plain = {row[2:] for row in git.fields("ls-files", "-t", "-z") if row[0] in "HS"}
            _mark(git, "--assume-unchanged", self.assumed & plain)
            _mark(git, "--skip-worktree", self.skipped & plain)


def _mark(git: Git, option: str, names: Collection[str]) -> None:
    if names:
        git.run("update-index", option, "-z", "--stdin", input=os.fsencode("".join(f"{n}\0" for n in names)))
