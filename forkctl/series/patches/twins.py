"""Decides where a hunk belongs whose lines are in the file more than once. git and GNU patch take the nearest."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from forkctl.series.patches.diffs import Hunk
from forkctl.series.patches.hunks import MisfitError, agreement, places

_HEADING = re.compile(r"[A-Za-z_$]")  # how the line starts that git and `diff -p` quote after the @@
_HEADING_LENGTHS = (80, 40)  # to which they cut it
_HERE = "here"  # as a heading, it says that a person has checked the line number
_NEAR = 100  # lines
_MOST_LISTED = 8


class TwinError(MisfitError):
    """A hunk fits in several places, and nothing shows which is meant."""


def settle(
    path: str, lines: list[str], hunks: Sequence[Hunk], *, mail: bool, original: bool
) -> dict[Hunk, int]:
    """The place of each hunk that fits in several. `original` tells that the diff was made from this very file.

    Each clue speaks for some of the places, or for none. Just one place must have all of those that speak.
    """
    fits = {hunk: places(lines, hunk.old) for hunk in sorted(hunks, key=lambda hunk: hunk.start) if hunk.old}
    if not all(fits.values()):
        return {}
    settled, in_order = {}, _in_order(fits)
    for hunk, found in fits.items():
        if not original and (at := changed_place(lines, hunk)) is not None:
            cause = f"this hunk was made for `{hunk.heading}`, which differs near {path}:{at + 1}."
            raise MisfitError(hunk.line, f"{cause} It fits only in other code, at line {found[0] + 1}.")
        if len(found) == 1:
            continue
        left = {hunk.start} & set(found)
        if not (left and (original or hunk.heading == _HERE)):
            clues = (
                in_order.get(hunk, set()),
                _by_number(hunk, fits),
                {at for at in found if _is_under_heading(lines, hunk, at)},
                {at for at in found if _is_at_its_end(lines, hunk, at, mail=mail)},
            )
            left = set(found).intersection(*filter(None, clues))
        if len(left) != 1:
            raise _refusal(path, hunk, found)
        settled[hunk] = left.pop()
    return settled


def changed_place(lines: list[str], hunk: Hunk) -> int | None:
    """For a hunk that fits only outside the function that it names: where that function has half of its lines."""
    found = places(lines, hunk.old)
    if not (found and hunk.heading) or any(_is_under_heading(lines, hunk, at) for at in found):
        return None
    near = (at for at, count in agreement(lines, hunk).most_common() if 2 * count >= len(hunk.old))
    apart = (at for at in near if all(abs(at - other) >= len(hunk.old) for other in found))
    return next((at for at in apart if _is_under_heading(lines, hunk, at)), None)


def _in_order(fits: Mapping[Hunk, list[int]]) -> dict[Hunk, set[int]]:
    """The places that leave room for the hunks before and after. None if the file has them in another order."""
    left = {hunk: set(found) for hunk, found in fits.items()}
    pairs = [(a, b, min(len(a.old), b.start - a.start)) for a, b in pairwise(fits)]
    for before, after, gap in pairs:
        least = min(left[before]) + gap
        left[after] = {at for at in left[after] if at >= least}
        if not left[after]:
            return {}
    for before, after, gap in reversed(pairs):
        most = max(left[after]) - gap
        left[before] = {at for at in left[before] if at <= most}
    return left


def _by_number(hunk: Hunk, fits: Mapping[Hunk, list[int]]) -> set[int]:
    """Its stated line, moved as far as the next hunk on either side that has only one place.

    A twin can lie there by chance. So the move must be none, a near hunk's, or the same on both sides.
    """
    moves = {other.start: found[0] - other.start for other, found in fits.items() if len(found) == 1}
    before = [(start, move) for start, move in moves.items() if start < hunk.start][-1:] or [(0, 0)]
    sides = before + [(start, move) for start, move in moves.items() if start > hunk.start][:1]
    hits = [(start, move) for start, move in sides if hunk.start + move in fits[hunk]]
    is_telling = len(hits) == 2 or any(not move or abs(start - hunk.start) <= _NEAR for start, move in hits)
    return {hunk.start + move for _, move in hits} if is_telling else set()


def _is_under_heading(lines: list[str], hunk: Hunk, at: int) -> bool:
    above = (lines[index] for index in reversed(range(at)) if _HEADING.match(lines[index]))
    heading = next(above, "") if hunk.heading else ""
    return bool(heading) and hunk.heading in (heading[:length].rstrip() for length in _HEADING_LENGTHS)


def _is_at_its_end(lines: list[str], hunk: Hunk, at: int, *, mail: bool) -> bool:
    """Whether the hunk's tool ties it to an end of the file, and this is there."""
    head, tail = hunk.context
    if hunk.start == 0 and (mail or head < tail):
        return at == 0
    return (not tail if mail else tail < head) and at + len(hunk.old) == len(lines)


def _refusal(path: str, hunk: Hunk, found: Sequence[int]) -> TwinError:
    nearest = sorted(sorted(found, key=lambda at: abs(at - hunk.start))[:_MOST_LISTED])
    listed = ", ".join(str(at + 1) for at in nearest) + (" and more" if len(found) > len(nearest) else "")
    return TwinError(
        hunk.line,
        f"this hunk fits in several places of {path}, at lines {listed}, and nothing shows which is meant.",
        f"Make its first line `@@ -N,{len(hunk.old)} +N,{len(hunk.new)} @@ {_HERE}`, with the right line as N. "
        "Or get the patch with more context (`git diff -U20`), or import its branch as URL#REF.",
    )
