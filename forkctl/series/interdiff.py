"""Tells what has changed in the source tree, patch by patch, where a diff of patches/ shows diffs of diffs."""

from dataclasses import dataclass
from typing import NamedTuple

from forkctl.fork import Fork
from forkctl.series import apply, commits, revision, three_way
from forkctl.series.checkout import journal
from forkctl.series.checkout.repository import Checkout
from forkctl.series.commits import Commit
from forkctl.series.export import exportable
from forkctl.series.git import Git, borrowing
from forkctl.series.patches import diffs, naming, quilt, stack
from forkctl.series.upstream import fetching, store


class PatchDiff(NamedTuple):
    name: str
    change: str
    """`added`, `removed`, `changed` or `reworded`."""
    diff: str


@dataclass(frozen=True)
class Interdiff:
    since: str
    pins: tuple[str, str]
    same_tree: bool
    patches: tuple[PatchDiff, ...]
    uncommitted: tuple[str, ...]


def since(fork: Fork, name: str | None = None) -> Interdiff:
    """The checkout's commits against a revision: by default HEAD, or patches/ if the fork is not in git."""
    with journal.exclusive(fork) as fork:
        state, checkout = apply.synchronize(fork, quilt.load(fork)), Checkout(fork.checkout)
        checkout.require_idle()
        history, base, entries = exportable(checkout, state.base), state.base, state.entries
        name = name or ("HEAD" if revision.has_fork(fork, "HEAD") else None)
        if name:
            pin, series = revision.series_at(fork, name, "Name a commit, tag or branch that has the fork.")
            base = fetching.fetch_other(fork, pin)
            entries = stack.build(base, series)
        with borrowing(store.repository(), checkout.git) as git:
            present, old = ({n: commits.read(git, id) for n, id in some} for some in (state.entries, entries))
            new = dict(zip(naming.assign(git, present, history, [*present]), history, strict=True))
            found = [_compare(git, name, old.get(name), new.get(name)) for name in new | old]
            same = not git.changes(stack.tip(base, entries), checkout.head())
        files = tuple(checkout.uncommitted(untracked=True))
        return Interdiff(
            name or "the last export", (base, state.base), same, tuple(filter(None, found)), files
        )


def _compare(git: Git, name: str, old: Commit | None, new: Commit | None) -> PatchDiff | None:
    def diff(before: str, after: str) -> str:
        return commits.decode(git.run("diff-tree", "-r", "--patch", "--find-renames", before, after).stdout)

    if not new:
        return PatchDiff(name, "removed", diff(old.id, old.parents[0])) if old else None
    if not old:
        return PatchDiff(name, "added", diff(new.parents[0], new.id))
    # On the new patch's own parent, the old one differs from it by nothing that other patches or the pin did.
    trees = old.parents[0], new.parents[0], old.id
    before = three_way.merge(git, *trees, name, "theirs").tree
    same_lines = diffs.changed_lines(git, old.parents[0], old.id) == diffs.changed_lines(
        git, new.parents[0], new.id
    )
    if (text := diff(before, new.id)) and not (same_lines and three_way.merge(git, *trees, name).conflicts):
        return PatchDiff(name, "changed", text)
    return None if old.description == new.description else PatchDiff(name, "reworded", "")
