"""Finds the patch file that each commit came from, after any rewording, amending and reordering."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forkctl.series.commits import Commit
from forkctl.series.git import Git
from forkctl.series.patches import diffs


@dataclass(frozen=True)
class _Traits:
    subject: str
    authorship: tuple[str, int]
    files: frozenset[str]
    lines: frozenset[str]


def _traits(git: Git, commit: Commit) -> _Traits:
    about = commit.description
    lines = frozenset(line for _, line in diffs.changed_lines(git, commit.parents[0], commit.tree))
    files = frozenset(git.changes(commit.parents[0], commit.tree))
    return _Traits(about.subject, (about.email, about.time), files, lines)


def _likeness(old: _Traits, new: _Traits) -> float:
    """1 or more for the same patch. Amending and rebasing keep the author's date."""
    shared_lines = len(old.lines & new.lines) / max(1, len(old.lines | new.lines))
    same_date = old.authorship == new.authorship and bool(old.files & new.files)
    return 2 * (old.subject == new.subject) + same_date + 1.5 * shared_lines + 0.1 * (old.files == new.files)


def assign(git: Git, old: dict[str, Commit], new: Sequence[Commit], taken: Collection[str]) -> list[str]:
    """A file name for each new commit: that of its old self, or else one made from its subject."""
    names = {commit.id: name for name, commit in old.items() if commit in new}
    before = {name: _traits(git, commit) for name, commit in old.items() if commit.id not in names}
    after = {commit.id: _traits(git, commit) for commit in new if commit.id not in names}
    pairs = [(_likeness(before[name], after[id]), name, id) for name in before for id in after]
    for likeness, name, id in sorted(pairs, key=lambda pair: -pair[0]):
        if likeness >= 1 and id not in names and name not in names.values():
            names[id] = name
    for commit in new:
        if commit.id not in names:
            names[commit.id] = new_name(commit.description.subject, [*taken, *names.values()])
    return [names[commit.id] for commit in new]


def new_name(subject: str, taken: Collection[str]) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", subject) if not unicodedata.combining(c))
    words = "-".join(re.findall("[a-z0-9]+", plain.lower())) or "patch"
    stem = words if len(words) <= 52 else words[:53].rsplit("-", 1)[0]
    name, number = f"{stem}.patch", 1
    while {name, name.removesuffix(".patch")} & {other.lower() for other in taken} - {"series"}:
        number += 1
        name = f"{stem}-{number}.patch"
    return name
