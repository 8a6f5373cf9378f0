"""Whether slow steps recur at a fixed distance in the context, more often than chance explains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forkctl.stats.steps import Ints

REACH = 3
"""A slow step counts for a mark up to this many tokens before it."""

_FALSE_ALARM = 1e-4
_LEAST_HIT_RATE = 0.6
_SHORTEST = 8
_POWERS_OF_TWO = [2**n for n in range(4, 15)]
_STRIDE = 1 << 32  # lays the streams end to end on one axis


@dataclass(frozen=True)
class Spans:
    """Ranges of context positions, ends included, ordered by stream and position."""

    stream: Ints
    low: Ints
    high: Ints


@dataclass(frozen=True)
class Recurrence:
    every: float
    offset: int
    """The marks lie at `offset` plus multiples of `every`."""
    marks: int
    """How many the streams passed."""
    hits: int
    members: NDArray[np.bool_]
    """Which of the slow steps lie at a mark."""


class _Guess(NamedTuple):
    every: float
    offset: int
    tries: int
    """How many guesses this one was in effect the best of."""
    least_places: int
    """One place in the context that is slow in every round is no period, unless a boundary is due there."""


def find(slow: Spans, streams: Spans, boundaries: list[float]) -> Recurrence | None:
    """`slow` holds the marks that each slow step could stand for; `boundaries` are the expected periods."""
    from scipy.special import betainc

    length = np.maximum(streams.high - streams.low + 1, 0)
    if not slow.low.size or not length.sum():
        return None
    chance = min(float((slow.high - slow.low + 1).sum() / length.sum()), 1.0)
    keys = slow.stream * _STRIDE + slow.low
    best, best_score = None, 0.0
    for guess in _guesses(keys, slow.low, int(length.max()), boundaries):
        first = np.ceil((streams.low - guess.offset) / guess.every)
        marks = int(np.maximum((streams.high - guess.offset) // guess.every - first + 1, 0).sum())
        cycle = np.ceil((slow.low - guess.offset) / guess.every).astype(np.int64)
        mark = guess.offset + cycle * guess.every
        members = (mark <= np.minimum(slow.high, streams.high[slow.stream])) & (cycle >= first[slow.stream])
        hits = np.unique((slow.stream * _STRIDE + cycle)[members]).size
        if hits < max(_LEAST_HIT_RATE * marks, 2) or np.unique(cycle[members]).size < guess.least_places:
            continue
        if betainc(hits, marks - hits + 1, chance) * guess.tries > _FALSE_ALARM:  # the binomial tail
            continue
        score = _log_likelihood_ratio(hits, marks, chance) - math.log(guess.tries)
        if best is None or score > best_score:
            best, best_score = Recurrence(guess.every, guess.offset, marks, hits, members), score
    return best


def _guesses(keys: Ints, positions: Ints, longest: int, boundaries: list[float]) -> Iterator[_Guess]:
    for every in boundaries:
        yield _Guess(every, 0, 1, 1)
    for every in _POWERS_OF_TWO:
        yield _Guess(every, 0, len(_POWERS_OF_TWO), 2)
    onsets = np.append(True, np.diff(keys) > REACH)
    keys, positions = keys[onsets], positions[onsets]
    distances = np.concatenate([keys[apart:] - keys[:-apart] for apart in range(1, 9)])
    tally = np.bincount(distances[(distances >= _SHORTEST) & (distances <= longest // 2)])
    for distance in np.argsort(-tally, kind="stable")[:8].tolist():
        if tally[distance] >= 2:
            offset = (int(np.bincount(positions % distance).argmax()) + REACH - 1) % distance
            yield _Guess(distance, offset, distance * longest // 2, 3)


def _log_likelihood_ratio(hits: int, marks: int, chance: float) -> float:
    """Ranks a period above its halves, which miss, and its doubles, which explain less."""
    misses = marks - hits
    gain = hits * math.log(hits / marks / chance)
    return gain + (misses * math.log(misses / marks / (1 - chance)) if misses else 0)
