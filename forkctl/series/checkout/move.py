"""Changes the checkout's files and HEAD in a way that can be repeated after a kill."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from forkctl.errors import ForkctlError
from forkctl.series.checkout.branches import BRANCH
from forkctl.series.checkout.hidden import Hidden
from forkctl.series.checkout.repository import Checkout
from forkctl.series.git import Git


@dataclass(frozen=True)
class Move:
    old_head: str
    old_tree: str
    """The tracked files before the move. Whatever was not committed in them is saved or used."""
    head: str
    tree: str
    """The files afterwards. Differs from the tree of `head` only at a conflict."""
    stages: str = ""
    """A conflict's index entries, as `git ls-files --unmerged -z` gives them."""


def plan(checkout: Checkout, head: str, tree: str | None = None, stages: str = "") -> Move:
    """Refuses if a file that git does not track, even an ignored one, would be overwritten."""
    move = Move(checkout.head(), checkout.snapshot(untracked=False), head, tree or head, stages)
    if blocked := _in_the_way(checkout, move):
        raise ForkctlError(
            f"Untracked files in llama.cpp/ would be overwritten: {', '.join(blocked)}.",
            "Move them away and try again.",
        )
    return move


def _in_the_way(checkout: Checkout, move: Move) -> list[str]:
    changes = checkout.git.changes(move.old_tree, move.tree)
    found = set()
    for name in (name for name, letter in changes.items() if letter == "A"):
        path = checkout.root / name
        parents = [checkout.root / parent for parent in PurePosixPath(name).parents[:-1]]
        for other in (*parents, path, *path.rglob("*")):
            if other.is_symlink() or other.is_file():
                found.add(other.relative_to(checkout.root).as_posix())
    return sorted(name for name in found if changes.get(name) != "D")


def perform(checkout: Checkout, move: Move) -> None:
    """Only files that differ are written, so the others keep their times."""
    with checkout.index_copy() as (git, index):
        hidden = Hidden.find(git)
        hidden.reveal(git)
        git.run("read-tree", "--reset", move.old_tree)
        git.run("update-index", "-q", "--refresh", check=False)
        git.run("read-tree", "--reset", "-u", move.tree)
        if move.stages:
            paths = dict.fromkeys(row.partition("\t")[2] for row in move.stages.split("\0") if row)
            _check_out_sparse(git, paths)
            removals = "".join(f"0 {'0' * 40}\t{path}\0" for path in paths)
            git.run("update-index", "-z", "--index-info", input=os.fsencode(removals + move.stages))
        hidden.restore(git)
        index.replace(git.git_dir / "index")
    # The developer's other branches are never moved.
    elsewhere = checkout.branch() != BRANCH
    if elsewhere and (tip := checkout.git.resolve(BRANCH)):
        state = checkout.state()
        if tip not in (move.old_head, move.head, state and state.head):
            checkout.keep(tip)
    checkout.git.run("update-ref", "-m", "forkctl", BRANCH, move.head)
    if elsewhere:
        checkout.git.run("symbolic-ref", "-m", "forkctl", "HEAD", BRANCH)


def _check_out_sparse(git: Git, paths: Collection[str]) -> None:
    """A conflict outside a sparse checkout must be on disk too, or it would pass for a deleted file."""
    rows = git.fields("ls-files", "-t", "-z", "--", *paths)
    if absent := [row[2:] for row in rows if row[0] == "S"]:
        git.run("update-index", "--no-skip-worktree", "--", *absent)
        git.run("checkout-index", "--force", "--", *absent)


def resume(checkout: Checkout, move: Move) -> None:
    """Finish an interrupted move. The developer may have worked in the checkout since."""
    git = checkout.git
    now = checkout.snapshot()
    before, after = git.changes(move.old_tree, now), git.changes(move.tree, now)
    foreign = [name for name in before.keys() & after.keys() if {before[name], after[name]} & {"M", "T"}]
    if foreign or checkout.head() not in (move.old_head, move.head):
        checkout.save()
    perform(checkout, move)
