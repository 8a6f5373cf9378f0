"""Turns what the developer did at a conflict into patches."""

import logging
import re
from collections.abc import Collection, Sequence

from forkctl.errors import ForkctlError
from forkctl.series import commits, export
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import Rebase
from forkctl.series.git import Git
from forkctl.series.patches import naming
from forkctl.series.patches.stack import Entry, tip

log = logging.getLogger(__name__)


def take(checkout: Checkout, rebase: Rebase, taken: Collection[str]) -> list[Entry]:
    """The stopped patch as resolved, unless nothing is left of it, then a new patch for each later commit.

    The resolution ends with the first commit that changes the patch's files and leaves no markers in them.
    If that is the last commit, it also takes in what is uncommitted.
    """
    git, patch = checkout.git, rebase.todo[0]
    tree = _resolved_files(checkout, rebase)
    made = commits.since(git, rebase.head, "HEAD")
    files = {*git.changes(f"{patch.commit}^", patch.commit), *rebase.marked}
    resolving = (
        number
        for number, commit in enumerate(made, 1)
        if files & git.changes(rebase.head, commit.tree).keys()
        and not with_markers(git, commit.tree, rebase.marked)
    )
    count = next(resolving, len(made))
    while count < len(made) and made[count].description.subject.startswith("fixup! "):
        count += 1
    folded, later = made[:count], made[count:]
    if later:
        if tree != later[-1].tree:
            raise ForkctlError(
                f"llama.cpp/ has uncommitted changes after {len(made)} commits, so it is unclear which patch "
                "they belong to.",
                f"Commit them, then run `forkctl {rebase.command} --continue`.",
            )
        export.require_exportable(git, later, rebase.head[:12], f"run `forkctl {rebase.command} --continue`")
        tree = folded[-1].tree

    description = commits.read(git, patch.commit).description
    if lost := [c for c in folded if c.description != description or len(c.parents) > 1]:
        log.warning(
            "%s keeps its own message and author, not those of %s.", patch.name, ", ".join(map(str, lost))
        )
        checkout.keep(folded[-1].id)
    entries = []
    if tree == git.tree(rebase.head):
        log.info("Dropped %s: nothing is left of it.", patch.name)
    else:
        entries.append(Entry(patch.name, commits.write(git, tree, rebase.head, description)))
    for commit in later:
        name = naming.new_name(commit.description.subject, [*taken, *(entry.name for entry in entries)])
        entries.append(
            Entry(name, commits.write(git, commit.tree, tip(rebase.head, entries), commit.description))
        )
        log.info("Commit %s becomes %s.", commit, name)
    return entries


def _resolved_files(checkout: Checkout, rebase: Rebase) -> str:
    git = checkout.git
    if not git.is_ancestor(rebase.head, "HEAD"):
        raise ForkctlError(
            f"HEAD of llama.cpp/ has left {rebase.head[:9]}, where the {rebase.command} stopped.",
            f"Go back with `git reset --soft {rebase.head[:12]}`, which keeps the files as they are, or run "
            f"`forkctl {rebase.command} --abort`.",
        )
    tree = checkout.snapshot(untracked=False)
    if marked := with_markers(git, tree, rebase.marked):
        raise ForkctlError(
            f"Conflict markers remain in {', '.join(marked)}.",
            f"Edit them out, then run `forkctl {rebase.command} --continue`.",
        )
    unmerged = {row.partition("\t")[2] for row in git.fields("ls-files", "--unmerged", "-z")}
    if undecided := sorted(unmerged - set(rebase.marked)):
        raise ForkctlError(
            f"Still in conflict: {', '.join(undecided)}.",
            f"Keep each with `git add` or delete it with `git rm`, then run `forkctl {rebase.command} --continue`.",
        )
    return tree


def with_markers(git: Git, tree: str, paths: Sequence[str]) -> tuple[str, ...]:
    contents = {path: git.run("cat-file", "blob", f"{tree}:{path}", check=False).stdout for path in paths}
    return tuple(
        path for path, content in contents.items() if re.search(rb"(?m)^(<{7,}|\|{7,}|>{7,}) ", content)
    )
