"""The checkout's two branches, which forkctl moves, and the reasons why it may not."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from forkctl.errors import ForkctlError
from forkctl.series.git import Git

BRANCH = "refs/heads/fork"
UPSTREAM_BRANCH = "refs/heads/upstream"

# The files in which a worktree names the branch that it is on, is rebasing or will return to.
_CLAIMS = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")


def is_held(git: Git, commit: str, *, apart_from: str = "") -> bool:
    """Whether a branch, a tag or saved work leads to the commit."""
    places = ("refs/heads", "refs/tags", "refs/forkctl/saved")
    refs = git.text("for-each-ref", "--format=%(refname)", "--contains", commit, *places).split()
    return any(ref != apart_from for ref in refs)


def require_unused(git: Git, targets: Mapping[str, str]) -> None:
    """Refuses to move a branch under another worktree, where the move would show as edits that undo it."""
    for worktree in git.git_dir.glob("worktrees/*/gitdir"):
        link = worktree.parent / os.fsdecode(worktree.read_bytes()).strip()
        if not link.exists() and not worktree.with_name("locked").exists():
            continue
        for ref in _claims(worktree.parent) & targets.keys():
            if ref == BRANCH or git.resolve(ref) != targets[ref]:
                raise ForkctlError(
                    f"The branch `{ref.removeprefix('refs/heads/')}` of llama.cpp/ is in use in the worktree "
                    f"{link.parent}.",
                    "Finish what you began there and run `git switch --detach`, or remove that worktree.",
                )


def _claims(worktree: Path) -> set[str]:
    found = set()
    for name in _CLAIMS:
        with contextlib.suppress(FileNotFoundError):
            branch = os.fsdecode((worktree / name).read_bytes()).strip().removeprefix("ref: ")
            found.add(branch if branch.startswith("refs/") else f"refs/heads/{branch}")
    return found


def require_writable(git: Git, refs: Collection[str]) -> None:
    """Refuses what would stop git from updating the refs."""
    for name in ("index", "HEAD", *refs):
        if (lock := git.git_dir / f"{name}.lock").exists():
            raise ForkctlError(
                "A git command is running in llama.cpp/, or one has crashed there.",
                f"Let it finish. If none is running, delete {lock}.",
            )
    if below := git.text("for-each-ref", "--format=%(refname:short)", *(f"{ref}/" for ref in refs)).split():
        raise ForkctlError(
            f"The branch `{below[0]}` of llama.cpp/ is in the way of one that forkctl keeps there.",
            "Rename it with `git branch -m`.",
        )
