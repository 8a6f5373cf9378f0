"""Puts each hunk where the patch's own tool would: `git am` for a mail, GNU patch for a plain diff.

The two search from different lines, so they disagree in code that repeats itself. Where either would change
lines that the hunk does not describe, the hunk is refused.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from forkctl.series.patches.diffs import Hunk, PatchError

_MAX_FUZZ = 2  # GNU patch's default


class MisfitError(PatchError):
    """The patch is well formed, but was made for other files. A three-way merge may succeed."""


@dataclass(frozen=True)
class Patched:
    lines: list[str]
    guessed: tuple[Hunk, ...] = ()
    """Those that were not at their line and fit in several places, of which the tool takes the nearest."""


def apply(
    path: str, lines: list[str], hunks: Sequence[Hunk], *, mail: bool, original: bool | None
) -> Patched:
    """`original` tells whether the diff was made from this very file, if that is known."""
    if original and all(_fits(lines, hunk.old, _stated(hunk)) for hunk in hunks):
        patched = Patched(_splice(path, lines, [(_stated(hunk), hunk) for hunk in hunks]))
    else:
        patched = (_as_git if mail else _as_patch)(path, lines, hunks, original is False)
    if any(not line.endswith("\n") for line in patched.lines[:-1]):
        raise MisfitError(
            hunks[-1].line, f"the patch and {path} disagree on the line break at the file's end."
        )
    return patched


def _stated(hunk: Hunk) -> int:
    """The index of the hunk's first old line. One with no old lines names the line before it."""
    return max(0, hunk.old_start - bool(hunk.old))


def _fits(lines: list[str], text: list[str], at: int) -> bool:
    return 0 <= at <= len(lines) - len(text) and lines[at : at + len(text)] == text


def places(lines: list[str], text: list[str]) -> list[int]:
    if not text:
        return list(range(len(lines) + 1))
    return [at for at, line in enumerate(lines) if line == text[0] and _fits(lines, text, at)]


def _nearest(found: Sequence[int], to: int) -> int | None:
    return min(found, key=lambda at: (abs(at - to), at < to), default=None)


def _as_git(path: str, lines: list[str], hunks: Sequence[Hunk], _changed: bool) -> Patched:
    """git changes the file hunk by hunk, searches from the new line number, and never touches a line twice."""
    lines, used, guessed = list(lines), [False] * len(lines), []
    for hunk in hunks:
        old, new, (before, after) = hunk.old, hunk.new, hunk.context
        found = places(lines, old)
        allowed = [
            at
            for at in found
            if not any(used[at : at + len(old)])
            and (hunk.old_start > 1 or at == 0)
            and (after or at + len(old) == len(lines))
        ]
        stated = max(0, hunk.new_start - bool(new))
        at = _nearest(allowed, max(0, hunk.new_start - 1))
        if found and not (before or after) and (at is None or (at != stated and len(found) > 1)):
            raise _no_context(path, hunk)
        if at is None:
            raise _misfit(path, lines, hunk)
        if at != stated and len(found) > 1:
            guessed.append(hunk)
        lines[at : at + len(old)], used[at : at + len(old)] = new, [True] * len(new)
    return Patched(lines, tuple(guessed))


def _as_patch(path: str, lines: list[str], hunks: Sequence[Hunk], changed: bool) -> Patched:
    """GNU patch searches the unchanged file, from the old line number plus the offset of the last hunk."""
    placed, guessed = [], []
    offset = done = 0
    for hunk in hunks:
        found = places(lines, hunk.old)
        at = _search_as_patch(lines, hunk, _stated(hunk) + offset, done)
        if at is None and len(found) == 1:  # such as hunks out of order, which git takes
            at = found[0]
        if at is None or at not in found:
            raise _misfit(path, lines, hunk)
        offset, done = at - _stated(hunk), at + len(hunk.old) - hunk.context[1]
        if offset and len(found) > 1:
            guessed.append(hunk)
        placed.append((at, hunk))
    moved = any(at != _stated(hunk) for at, hunk in placed)
    for hunk in hunks:
        if hunk.context == (0, 0) and (hunk in guessed or (not hunk.old and (changed or moved))):
            raise _no_context(path, hunk)
    return Patched(_splice(path, lines, placed), tuple(guessed))


def _search_as_patch(lines: list[str], hunk: Hunk, guess: int, done: int) -> int | None:
    """Fuzz ignores the outermost context. A side that has less context than the other is an end of the file."""
    old, (before, after) = hunk.old, hunk.context
    if not old:
        return guess
    for fuzz in range(min(_MAX_FUZZ, max(before, after)) + 1):
        head, tail = (fuzz + side - max(before, after) for side in (before, after))
        skipped = max(head, 0)
        found = [at - skipped for at in places(lines, old[skipped : len(old) - max(tail, 0)])]
        found = [
            at
            for at in found
            if at >= (min(done, guess) if at <= guess else 0)
            and (head >= 0 or hunk.old_start > 1 or at == 0)
            and (tail >= 0 or at + len(old) == len(lines))
        ]
        if found:
            return _nearest(found, guess)
    return None


def _splice(path: str, lines: list[str], placed: Sequence[tuple[int, Hunk]]) -> list[str]:
    spans = [(at + hunk.context[0], at + len(hunk.old) - hunk.context[1], hunk) for at, hunk in placed]
    spans.sort(key=lambda span: span[0])
    for (_, end, first), (start, _, second) in pairwise(spans):
        if start < end:
            raise MisfitError(
                second.line, f"this hunk changes the same lines of {path} as that at line {first.line}."
            )
    lines = list(lines)
    for start, end, hunk in reversed(spans):
        lines[start:end] = hunk.new[hunk.context[0] : len(hunk.new) - hunk.context[1]]
    return lines


def likeliest(lines: list[str], hunk: Hunk) -> int:
    """Where the most of a hunk's old lines are, for one that fits nowhere."""
    wanted: dict[str, list[int]] = {}
    for index, line in enumerate(hunk.old):
        wanted.setdefault(line, []).append(index)
    votes = Counter(at - i for at, line in enumerate(lines) for i in wanted.get(line, ()) if at >= i)
    stated = min(_stated(hunk), len(lines))
    return max(votes, key=lambda at: (votes[at], -abs(at - stated)), default=stated)


def _no_context(path: str, hunk: Hunk) -> MisfitError:
    cause = f"this hunk has no context lines, and nothing shows that {path} is still the file that it was made from."
    return MisfitError(hunk.line, cause)


def _misfit(path: str, lines: list[str], hunk: Hunk) -> MisfitError:
    def fits_after(change: Callable[[str], str]) -> bool:
        return bool(places([*map(change, lines)], [*map(change, hunk.old)]))

    old = hunk.old
    if not old:
        cause = f"{path} has only {len(lines)} lines."
    elif places(lines, old):
        cause = (
            f"the lines of this hunk are in {path}, but not where its number and context put it. A hunk that "
            "starts at line 1, or has less context on one side, belongs at that end of the file."
        )
    elif hunk.padded:
        cause = "the text ends before this hunk has the lines that it counts: it may be cut short."
    elif any(line[0] == "+" and line.strip("+ \n") for line in hunk.lines) and places(lines, hunk.new):
        cause = f"{path} already has this change, or the patch is reversed (-R)."
    elif fits_after(lambda line: line.replace("\r\n", "\n")):
        cause = f"the patch and {path} have different line endings (CRLF and LF)."
    elif fits_after(lambda line: "".join(line.split())):
        cause = f"this hunk and {path} differ in white space, as after copying from a page or a mail."
    else:
        at = likeliest(lines, hunk)
        index = next(i for i, line in enumerate(old) if lines[at + i : at + i + 1] != [line])
        found = (
            repr(lines[at + index].rstrip("\n")[:200]) if at + index < len(lines) else "the end of the file"
        )
        expected = old[index].rstrip("\n")[:200]
        cause = f"this hunk expects {expected!r}, but {path}:{at + index + 1} is {found}."
    return MisfitError(hunk.line, cause)
