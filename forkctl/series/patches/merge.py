"""Moves commits to another upstream commit by three-way merge, with no work tree and no common history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from forkctl.series import commits, three_way
from forkctl.series.git import Git
from forkctl.series.patches.stack import Entry
from forkctl.series.three_way import Merge


@dataclass(frozen=True)
class Step:
    """What became of one patch."""

    old: Entry
    onto: str
    merge: Merge
    commit: str | None
    """None if it conflicts, or if upstream already has it."""


def replay(git: Git, entries: Sequence[Entry], onto: str, style: str = "merge") -> Iterator[Step]:
    """Merge each commit in turn. One that conflicts gets its way, so that the next are judged on their own."""
    absorbed = 0
    for position, entry in enumerate(entries):
        old, tree = commits.read(git, entry.commit), git.tree(onto)
        sides = old.parents[0], onto, entry.commit, entry.name
        merge = Merge(tree) if position < absorbed else three_way.merge(git, *sides, style)
        if merge.conflicts and (count := _absorbed_together(git, entries[position:], onto, merge)):
            merge, absorbed = Merge(tree), position + count
        remains = not merge.conflicts and merge.tree != tree
        commit = commits.write(git, merge.tree, onto, old.description) if remains else None
        yield Step(entry, onto, merge, commit)
        if merge.conflicts:
            commit = commits.write(git, _forced(git, *sides), onto, old.description)
        onto = commit or onto


def _forced(git: Git, base: str, ours: str, theirs: str, label: str) -> str:
    """The patch wins each conflict, but a file that upstream has deleted stays so."""
    merge = three_way.merge(git, base, ours, theirs, label, "theirs")
    gone = [p for p in merge.conflicts if git.resolve(f"{base}:{p}") and not git.resolve(f"{ours}:{p}")]
    return git.edit_tree(merge.tree, dict.fromkeys(gone))


def _absorbed_together(git: Git, entries: Sequence[Entry], onto: str, first: Merge) -> int:
    """How many patches upstream squashed into one. Alone, the first conflicts with what the others did."""
    base, tree = commits.read(git, entries[0].commit).parents[0], git.tree(onto)
    for count, (previous, entry) in enumerate(pairwise(entries), 2):
        if git.changes(previous.commit, f"{entry.commit}^"):  # from here on, they are of another series
            break
        if not git.changes(previous.commit, entry.commit).keys() & first.conflicts:
            continue
        changes = git.changes(base, entry.commit)
        just_reverted = not changes.keys() >= set(first.conflicts)
        has_new_files = all(git.resolve(f"{onto}:{path}") for path, kind in changes.items() if kind == "A")
        if just_reverted or not has_new_files:
            continue
        if three_way.merge(git, base, onto, entry.commit, entry.name) == Merge(tree):
            return count
    return 0
