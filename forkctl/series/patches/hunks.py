"""What `git apply` does not say or do: where GNU patch puts a hunk, and why one misfits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from forkctl.series.patches.diffs import Hunk, PatchError

_MAX_FUZZ = 2  # GNU patch's default


class MisfitError(PatchError):
    """The patch is well formed, but was made for other files. A three-way merge may succeed."""


def places(lines: list[str], text: list[str]) -> list[int]:
    if not text:
        return list(range(len(lines) + 1))
    return [at for at, line in enumerate(lines) if line == text[0] and lines[at : at + len(text)] == text]


def place(
    path: str, lines: list[str], hunks: Sequence[Hunk], settled: Mapping[Hunk, int], *, changed: bool
) -> list[Hunk]:
    """The hunks without context, at the lines where GNU patch puts them, unless they are `settled` elsewhere.

    `changed` tells that the file is not the one that the diff was made from.
    """
    placed, guessed = [], []
    offset = done = 0
    for hunk in hunks:
        found, (head, tail) = places(lines, hunk.old), hunk.context
        at = settled[hunk] if hunk in settled else _search(lines, hunk, hunk.start + offset, done)
        if at is None and len(found) == 1:  # such as hunks out of order, which git takes
            at = found[0]
        if at is None or at not in found:
            raise misfit(path, lines, hunk)
        offset, done = at - hunk.start, at + len(hunk.old) - tail
        changed = changed or bool(offset)
        if offset and len(found) > 1:
            guessed.append(hunk)
        placed.append(replace(hunk, start=at + head, lines=hunk.lines[head : len(hunk.lines) - tail]))
    for hunk in hunks:
        if hunk.context == (0, 0) and (hunk in guessed or (changed and not hunk.old)):
            raise no_context(path, hunk)
    exact, shift, done = [], 0, 0
    for hunk in sorted(placed, key=lambda hunk: hunk.start):
        if hunk.start < done:
            raise MisfitError(hunk.line, f"this hunk changes the same lines of {path} as another.")
        exact.append(replace(hunk, new_start=hunk.start + shift))
        shift, done = shift + len(hunk.new) - len(hunk.old), hunk.start + len(hunk.old)
        joined = lines[: hunk.start][-1:] + hunk.new + lines[done:][:1]
        if not all(line.endswith("\n") for line in joined[:-1]):
            raise MisfitError(
                hunk.line, f"the patch and {path} disagree on the line break at the file's end."
            )
    return exact


def _search(lines: list[str], hunk: Hunk, guess: int, done: int) -> int | None:
    """Fuzz ignores the outermost context. A side that has less context than the other is an end of the file."""
    old, most = hunk.old, max(hunk.context)
    for fuzz in range(min(_MAX_FUZZ, most) + 1) if old else ():
        head, tail = (fuzz + side - most for side in hunk.context)
        skipped = max(head, 0)
        if found := [
            at
            for at in (at - skipped for at in places(lines, old[skipped : len(old) - max(tail, 0)]))
            if at >= (min(done, guess) if at <= guess else 0)
            and (head >= 0 or hunk.start > 0 or at == 0)
            and (tail >= 0 or at + len(old) == len(lines))
        ]:
            return min(found, key=lambda at: (abs(at - guess), at < guess))
    return None if old else guess


def agreement(lines: list[str], hunk: Hunk) -> Counter[int]:
    """How many of a hunk's old lines are right, for each place where it could start."""
    return Counter(at - i for i, line in enumerate(hunk.old) for at in places(lines, [line]) if at >= i)


def likeliest(lines: list[str], hunk: Hunk) -> int:
    """Where the most of a hunk's old lines are, for one that fits nowhere."""
    votes = agreement(lines, hunk)
    stated = min(hunk.start, len(lines))
    return max(votes, key=lambda at: (votes[at], -abs(at - stated)), default=stated)


def no_context(path: str, hunk: Hunk) -> MisfitError:
    cause = f"this hunk has no context lines, and nothing shows that {path} is still the file that it was made from."
    return MisfitError(hunk.line, cause)


def misfit(path: str, lines: list[str], hunk: Hunk) -> MisfitError:
    def fits_after(change: Callable[[str], str]) -> bool:
        return bool(places([*map(change, lines)], [*map(change, hunk.old)]))

    if not hunk.old:
        cause = f"{path} has only {len(lines)} lines."
    elif places(lines, hunk.old):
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
        at, line = next(
            (at, line)
            for at, line in enumerate(hunk.old, likeliest(lines, hunk))
            if lines[at : at + 1] != [line]
        )
        expected, *found = (repr(text.rstrip("\n")[:200]) for text in (line, *lines[at : at + 1]))
        cause = (
            f"this hunk expects {expected}, but {path}:{at + 1} is {''.join(found) or 'the end of the file'}."
        )
    return MisfitError(hunk.line, cause)
