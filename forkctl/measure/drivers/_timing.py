"""Decides what the arrival of an answer says about the speed of a server that was running already.

Tokens may be hidden, sent in groups, or held back by a parser or a proxy. So the speed is bounded from both sides by
what is certain, and it counts only if the bounds are close.
"""

import itertools
import math
import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forkctl.measure.drivers._stream import Generation

_WIDEST = 1.04  # between the bounds, whose middle is taken
_CLOSE = 0.02
_BURST_SHARE, _BURST_NS = 0.15, 2e6
_NEAR_THE_END = 4
_JITTER_NS = 25e6  # how long a busy machine may keep a process waiting
_LEAST_IN_BURSTS = 50  # a burst may end a token early or late

HELD = "a proxy, a parser or a busy machine held its tokens back, and passed them on at once"
UNPLACED = "it hides tokens or sends them in groups, and gives no running count"
UNCOUNTED = "it does not say how many tokens it made"
SHORT = "its answers were too short, or came in one piece"

Floats = NDArray[np.float64]
Places = NDArray[np.intp]


@dataclass(frozen=True)
class Pace:
    """The tokens that were made between two moments of an answer."""

    tokens: float
    ns: float
    counts: list[int]
    times_ns: list[int]
    """With `counts`, the events from the first of those moments on."""
    at_once: bool
    """Whether the first token arrived when it was made, so that the wait for it is the prompt's."""


def exact(generation: Generation) -> Pace | str:
    """For a server that forkctl has started, which counts for itself and has nothing in between."""
    counts, times = generation.counts, generation.times_ns
    if len(counts) < 2 or times[-1] == times[0]:
        return SHORT
    return Pace(counts[-1] - counts[0], times[-1] - times[0], counts, times, counts[0] == 1)


def pace(generation: Generation, sent_ns: int, holds_back: bool) -> Pace | str:
    """A string is the reason why there is none. `holds_back` is what a trial has shown of this server."""
    if len(generation.server_ms) == len(generation.counts) > 1 and generation.server_ms[-1]:
        return _checked_by_its_clock(generation)
    counted = _counts(generation)
    if isinstance(counted, str):
        return counted
    counts, times, hidden, unplaced = counted
    ends = _burst_ends(times)
    in_bursts = 2 * len(ends) <= len(times)
    sizes = np.diff(counts[ends])
    # The last group is cut short by the end of the answer, or swollen by what was held back.
    if len(sizes) > 1 and (sizes[-1] > 1 or np.median(sizes) > 1):
        ends = ends[:-1]
    ends, rushed_ns = _without_rush(ends, counts, times)
    first, last = ends[0], ends[-1]
    tokens, ns = counts[last] - counts[first], times[last] - times[first]
    # An answer that waited for longer than it then took may have been whole before any of it was passed on.
    if (holds_back or in_bursts) and (
        times[first] - sent_ns > ns
        or tokens < _LEAST_IN_BURSTS * in_bursts
        or not _has_sure_ends(counts[ends], times[ends])
    ):
        return HELD
    if not ns:
        return SHORT
    if rushed_ns > _JITTER_NS:
        return HELD
    if hidden or unplaced:
        # All of the tokens were made between the request and the end, wherever they are.
        floor = ns * (generation.total - 1) / (generation.ended_ns - sent_ns)
        least, most = max(tokens, floor), tokens + unplaced
        # Reasoning that the server tells of is taken to come first, unless the answer pauses for it.
        gaps, sizes = np.diff(times[ends]), np.diff(counts[ends])
        pauses = hidden and (
            len(gaps) < 3 or ns > (1 + _CLOSE) * tokens * statistics.median_low(gaps / sizes)
        )
        if most > _WIDEST * least or least > (1 + _CLOSE) * most or pauses:
            return UNPLACED
        counts = counts + np.interp(times, times[[first, last]], [0, (least + most) / 2 - tokens])
        tokens = (least + most) / 2
    at_once = not (holds_back or hidden) and counts[first] == 1 and unplaced <= 1 and last == len(counts) - 1
    shown = (counts[first:].round() + hidden).astype(int).tolist()
    return Pace(float(tokens), float(ns), shown, times[first:].astype(np.int64).tolist(), bool(at_once))


def _checked_by_its_clock(generation: Generation) -> Pace | str:
    """llama-server tells when it made each token. That stands in where the arrivals do not agree with it."""
    found = exact(generation)
    made = [round(1e6 * (ms - generation.server_ms[0])) for ms in generation.server_ms]
    if (
        made[-1] <= 0
        or made != sorted(made)
        or (isinstance(found, Pace) and abs(found.ns / made[-1] - 1) < _CLOSE)
    ):
        return found
    times = [generation.times_ns[-1] - made[-1] + ns for ns in made]
    return Pace(generation.counts[-1] - generation.counts[0], made[-1], generation.counts, times, False)


def _counts(generation: Generation) -> tuple[Floats, Floats, int, int] | str:
    """The least count at each event and its time, the tokens hidden before the first, and those with no place."""
    if generation.has_running_count:
        return np.array(generation.counts, float), np.array(generation.times_ns, float), 0, 0
    pieces, hidden = generation.pieces, generation.hidden
    shown = generation.total - hidden
    if not generation.total or shown < len(pieces):
        return UNCOUNTED
    if len(pieces) < 2:
        return SHORT
    # The token that ends an answer is counted, and never sent.
    shown -= generation.final["finish_reason"] != "length" and shown > len(pieces)
    least = list(itertools.accumulate(max(1, len(piece.split())) for piece in pieces))
    if least[-1] > shown:  # this tokenizer joins words
        least = list(range(1, len(pieces) + 1))
    return np.array(least, float), np.array(generation.arrivals_ns, float), hidden, shown - least[-1]


def _usual(values: Floats, gaps: Floats) -> float:
    """The value that holds for the middle of the time, however many short gaps there are."""
    order = np.argsort(values)
    elapsed = np.cumsum(gaps[order])
    return float(values[order][np.searchsorted(elapsed, elapsed[-1] / 2)])


def _burst_ends(times: Floats) -> Places:
    """When a buffer is passed on, its last token has just been made."""
    gaps = np.diff(times)
    within = min(_BURST_SHARE * _usual(gaps, gaps), _BURST_NS) if gaps.size else 0
    return np.flatnonzero(np.append(gaps > within, True))


def _has_sure_ends(counts: Floats, times: Floats) -> bool:
    """A buffer can move an end by as long as it holds tokens. That shows in the gaps there, and bends the line."""
    if len(counts) < 4:
        return False
    gaps, line = np.diff(times), np.interp(times, times[[0, -1]], counts[[0, -1]])
    is_fine = max(*gaps[:_NEAR_THE_END], *gaps[-_NEAR_THE_END:]) <= _CLOSE / 2 * gaps.sum()
    return bool(is_fine or np.ptp(counts - line) <= _CLOSE * (counts[-1] - counts[0]))


def _without_rush(ends: Places, counts: Floats, times: Floats) -> tuple[Places, float]:
    """Tokens that had been waiting come much faster than the rest. This cuts them off the start and the end, and
    gives the time for which they had waited."""
    sizes, gaps = np.diff(counts[ends]), np.diff(times[ends])
    if not gaps.size:
        return ends, 0
    usual = _usual(sizes / gaps, gaps)
    ahead, is_fast = sizes - usual * gaps, sizes > 1.25 * usual * gaps
    start, stop = int(np.argmin(is_fast)), len(gaps) - int(np.argmin(is_fast[::-1]))
    rushed = ahead[:start].sum() + ahead[stop:].sum()
    if rushed <= max(1, _CLOSE * sizes.sum()):
        return ends, 0
    return ends[start : stop + 1], rushed / usual if 2 * (stop - start) > len(gaps) else math.inf
