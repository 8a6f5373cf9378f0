"""Turns hunks that fit nowhere into conflicts, for a patch whose original files are not to be had.

The common ancestor gets a stand-in line wherever such a hunk most likely belongs. Both sides then differ from
it there, so the merge always stops and the developer decides.
"""

import difflib
from collections.abc import Iterable
from dataclasses import replace

from forkctl.series.git import Git
from forkctl.series.patches import hunks
from forkctl.series.patches.diffs import FileDiff, Hunk, PatchError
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
    present = listing(git, tree)
    before, after = [], []
    for diff in change.groups[0]:
        if diff.binary is not None or not (blob := present.get(diff.old)):
            after.append(diff)
            continue
        lines = read_texts(git, [blob])[blob.id]
        if _fits(diff, lines, change.mail):
            after.append(diff)
            continue
        sure, unsure = _edits(diff, lines)
        exact = replace(diff, kind="modify" if diff.kind == "create" else diff.kind, ids=(blob.id, ""))
        after.append(replace(exact, hunks=_hunks(diff, lines, sure + unsure)))
        stand_ins = _hunks(diff, lines, ((start, end, _STAND_IN) for start, end, _ in unsure))
        before.append(replace(exact, kind="modify", new=diff.old, modes=("", ""), hunks=stand_ins))
    try:
        return Original(*(Change((tuple(d),), change.mail).apply(git, tree).tree for d in (before, after)))
    except PatchError:
        return None


def _fits(diff: FileDiff, lines: list[str], mail: bool) -> bool:
    try:
        result = hunks.apply(diff.old, lines, diff.hunks, mail=mail, original=None)
    except PatchError:
        return False
    return diff.kind != "create" and not (diff.kind == "delete" and result.lines)


def _edits(diff: FileDiff, lines: list[str]) -> tuple[list[Edit], list[Edit]]:
    """Those of the hunks that fit in just one place, and those of the others."""
    if diff.kind in ("create", "delete"):
        return [], [(0, len(lines), [line for hunk in diff.hunks for line in hunk.new])]
    sure: list[Edit] = []
    unsure: list[Edit] = []
    for hunk in diff.hunks:
        at, (head, tail) = hunks.likeliest(lines, hunk), hunk.context
        start, end = (_align(lines, hunk.old, at, index) for index in (head, len(hunk.old) - tail))
        is_sure = (head or tail) and len(hunks.places(lines, hunk.old)) == 1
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


def _hunks(diff: FileDiff, lines: list[str], edits: Iterable[Edit]) -> tuple[Hunk, ...]:
    return tuple(
        Hunk(
            diff.line,
            start + (end > start),
            0,
            (*(f"-{o}" for o in lines[start:end]), *(f"+{n}" for n in new)),
        )
        for start, end, new in edits
    )
