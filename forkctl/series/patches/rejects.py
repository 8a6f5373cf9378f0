"""Makes a conflict of an edit whose place is not certain, such as a hunk whose original file is not to be had.

The common ancestor gets a stand-in line there. Both sides then differ from it, so the merge always stops.
"""

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forkctl.series import commits
from forkctl.series.git import Git
from forkctl.series.patches import hunks, twins
from forkctl.series.patches.diffs import FileDiff, PatchError
from forkctl.series.patches.origins import Original
from forkctl.series.patches.patching import Change, listing, read_texts

_STAND_IN = ["(what the patch was made from)\n"]
_MARGIN = 20

Edit = tuple[int, int, list[str]]
"""The start and the end of some lines, and what takes their place."""


def as_conflicts(git: Git, tree: str, change: Change) -> Original | None:
    """None if markers cannot show the misfit, as when a file is missing or binary."""
    if len(change.groups) > 1:
        return None
    present, rest = listing(git, tree), []
    sure, unsure = {}, {}
    for diff in change.groups[0]:
        if diff.binary is None and diff.old in present and not _fits(git, tree, change, diff):
            lines = read_texts(git, {diff.old: present[diff.old]})[diff.old]
            sure[diff.old], unsure[diff.old] = _edits(diff, lines)
            rest += [] if diff.kind == "create" else [replace(diff, hunks=())]
        else:
            rest.append(diff)
    with contextlib.suppress(PatchError):
        after = edited(git, tree, {path: sure[path] + unsure[path] for path in sure})
        return Original(doubted(git, tree, unsure), replace(change, groups=[rest]).apply(git, after).tree)
    return None


def doubted(git: Git, tree: str, edits: Mapping[str, Sequence[Edit]]) -> str:
    """The common ancestor for which each of these edits conflicts with `tree`."""
    return edited(git, tree, {path: [(a, b, _STAND_IN) for a, b, _ in some] for path, some in edits.items()})


def edited(git: Git, tree: str, edits: Mapping[str, Sequence[Edit]]) -> str:
    present = listing(git, tree)
    texts = read_texts(git, {path: present[path] for path in edits})
    for path, lines in texts.items():
        limit = len(lines)
        for start, end, new in reversed(sorted(edits[path], key=lambda edit: edit[:2])):  # noqa: C413 (stable)
            if end > limit:
                raise PatchError(1, f"two hunks change the same lines of {path}.")
            lines[start:end], limit = new, start
    ids = commits.write_blobs(git, [commits.encode("".join(lines)) for lines in texts.values()])
    return git.edit_tree(tree, {path: (present[path].mode, id) for path, id in zip(texts, ids, strict=True)})


def _fits(git: Git, tree: str, change: Change, diff: FileDiff) -> bool:
    with contextlib.suppress(PatchError):
        return bool(replace(change, groups=[[diff]]).apply(git, tree))
    return False


def _edits(diff: FileDiff, lines: list[str]) -> tuple[list[Edit], list[Edit]]:
    """Those of the hunks that fit in just one place, and those of the others."""
    if diff.kind in ("create", "delete"):
        return [], [(0, len(lines), [line for hunk in diff.hunks for line in hunk.new])]
    sure: list[Edit] = []
    unsure: list[Edit] = []
    for hunk in diff.hunks:
        changed, (head, tail) = twins.changed_place(lines, hunk), hunk.context
        at, seen = hunks.likeliest(lines, hunk) if changed is None else changed, list(lines)
        for twin in () if changed is None else hunks.places(lines, hunk.old):
            seen[twin : twin + len(hunk.old)] = [""] * len(hunk.old)
        start, end = (_align(seen, hunk.old, at, index) for index in (head, len(hunk.old) - tail))
        is_sure = (head or tail) and changed is None and len(hunks.places(lines, hunk.old)) == 1
        (sure if is_sure else unsure).append((start, max(start, end), hunk.new[head : len(hunk.new) - tail]))
    return (sure, unsure) if unsure else ([], sure)


def _align(lines: list[str], old: list[str], at: int, index: int) -> int:
    """The place in the file that corresponds to an index into the hunk's old lines, which start near `at`."""
    if lines[at : at + len(old)] == old:
        return at + index
    first = max(0, at - _MARGIN)
    matcher = difflib.SequenceMatcher(None, old, lines[first : at + len(old) + _MARGIN], autojunk=False)
    blocks = matcher.get_matching_blocks()[:-1]
    block = min(blocks, key=lambda b: max(b.a - index, index - b.a - b.size, 0), default=None)
    return max(0, min(len(lines), first + block.b + index - block.a if block else at + index))
