"""Follows code from one bundled series to the next, in which patches may be split, folded or regrouped."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from forkctl.series.commits import Commit
from forkctl.series.git import Git
from forkctl.series.patches import diffs, patching, rejects
from forkctl.series.patches.origins import Original

Line = tuple[str, str]
"""A file, and a line that is added to it or removed from it, with its `+` or `-`."""


@dataclass(frozen=True)
class Lineage:
    """The old and the new series, whose patches have the same key where they are the same patch."""

    git: Git
    old: Mapping[str, Commit]
    new: Mapping[str, Commit]
    own: tuple[str, str]
    """The user's pin, and the end of their series."""

    @cached_property
    def moves(self) -> dict[tuple[str, str], list[Line]]:
        """The lines that went from one patch to another. Only a line that one patch alone has can be followed."""
        was, now = _homes(self._old_lines), _homes(self._new_lines)
        moves = defaultdict(list)
        for line in was.keys() & now.keys():
            if was[line] != now[line]:
                moves[was[line], now[line]].append(line)
        return dict(moves)

    def undone_by(self, before: str, after: str) -> set[str]:
        """The new patches that have taken over lines which this change takes back."""
        back = self._lines(after, before)
        return {heir for (_, heir), lines in self.moves.items() if back.intersection(lines)}

    def is_mostly_inherited(self, key: str) -> bool:
        inherited = sum(len(lines) for (_, heir), lines in self.moves.items() if heir == key)
        return 2 * inherited >= len(self._new_lines[key])

    def doubts(self, key: str) -> Original | None:
        """A conflict at each line that the user took out of one file and that this new patch adds to another."""
        old = set().union(*self._old_lines.values())
        fresh: dict[str, set[str]] = defaultdict(set)
        for path, line in self._new_lines[key] - old:
            fresh[path] |= {line} if line[0] == "+" else set()
        found = {
            (path, line[1:])
            for path, lines in fresh.items()
            for gone in self._withdrawn.values()
            if 2 * len(lines & gone) >= min(len(lines), len(gone))
            for line in lines & gone
        }
        if not found:
            return None
        tree = self.new[key].tree
        files = patching.listing(self.git, tree)
        edits: dict[str, list[rejects.Edit]] = {
            path: [(at, at + 1, []) for at, line in enumerate(lines) if (path, line) in found]
            for path, lines in patching.read_texts(self.git, {path: files[path] for path, _ in found}).items()
        }
        return Original(rejects.doubted(self.git, tree, edits), rejects.edited(self.git, tree, edits))

    @cached_property
    def _withdrawn(self) -> dict[str, set[str]]:
        """By file, the lines that the old series adds and the user's does not."""
        series, gone = [*self.old.values()], defaultdict(set)
        kept = {line for _, line in self._lines(*self.own)}
        for path, line in self._lines(series[0].parents[0], series[-1].id) if series else ():
            if line[0] == "+" and line not in kept:
                gone[path].add(line)
        return gone

    @cached_property
    def _old_lines(self) -> dict[str, set[Line]]:
        return {key: self._lines(commit.parents[0], commit.id) for key, commit in self.old.items()}

    @cached_property
    def _new_lines(self) -> dict[str, set[Line]]:
        return {key: self._lines(commit.parents[0], commit.id) for key, commit in self.new.items()}

    def _lines(self, old: str, new: str) -> set[Line]:
        """Braces and blank lines tell nothing. A new file, which may have no lines, counts as the line `A`."""
        added = {(path, letter) for path, letter in self.git.changes(old, new).items() if letter == "A"}
        return added | {line for line in diffs.changed_lines(self.git, old, new) if re.search(r"\w", line[1])}


def _homes(series: Mapping[str, set[Line]]) -> dict[Line, str]:
    count = Counter(line for lines in series.values() for line in lines)
    return {line: key for key, lines in series.items() for line in lines if count[line] == 1}
