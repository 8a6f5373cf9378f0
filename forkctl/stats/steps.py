"""Turns a stream's arrival times into decode steps, and finds the slow ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forkctl.runs.record import Stream
from forkctl.stats.intervals import Floats

Ints = NDArray[np.int64]

# A step is slow if it exceeds the usual time by both this share and this many standard deviations.
SLOW_SHARE = 0.4
SLOW_DEVIATIONS = 5
_BLOCK = 64
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Steps:
    """Parallel arrays. A step is one event, or one burst of them under speculation."""

    first: Ints
    """The context position of its first token, which is also the length that it attended."""
    last: Ints
    ms: Floats
    """Without the client's jitter, and without the usual time of tokens that made no event."""
    excess_ms: Floats
    """Over the usual time at that point of the stream."""
    slow: NDArray[np.bool_]
    total_ms: float


def steps_of(stream: Stream, speculative: bool) -> Steps | None:
    """None if the stream is too short to have any. The wait for the first event is prompt processing."""
    length = min(stream.counts.size, stream.times_us.size)
    if length < 2:
        return None
    counts, times = stream.counts[:length], stream.times_us[:length] / 1000
    ends_a_step = np.append(True, np.diff(counts) > 0)
    if speculative:
        ends_a_step[1:-1] &= ~_within_burst(np.diff(times))[1:]
    counts, times = counts[ends_a_step], times[ends_a_step]
    if counts.size < 2:
        return None
    tokens, waits = np.diff(counts), np.diff(times)
    if speculative:
        weight = _cost_by_size(waits, tokens)
        usual = _local_median(waits / weight) * weight
        expected = usual
    else:
        usual = _local_median(waits / np.maximum(tokens, 1))
        expected = usual * tokens
    excess = _without_jitter(waits - expected, usual)
    deviation = _MAD_TO_DEVIATION * np.median(np.abs(waits - expected))
    slow = excess > np.maximum(SLOW_SHARE * expected, SLOW_DEVIATIONS * deviation)
    positions = stream.start + counts - 1
    return Steps(positions[:-1] + 1, positions[1:], usual + excess, excess, slow, float(waits.sum()))


def _within_burst(gaps: Floats) -> NDArray[np.bool_]:
    """Most gaps may lie within bursts, but most of the time passes between them."""
    ordered = np.sort(gaps)
    elapsed = np.cumsum(ordered)
    step = float(ordered[min(np.searchsorted(elapsed, elapsed[-1] / 2), gaps.size - 1)])
    return gaps < min(0.15 * step, 1.0)


def _cost_by_size(waits: Floats, tokens: Ints) -> Floats:
    """Verifying a longer draft takes longer, which is no stall."""
    sizes = np.log2(np.maximum(tokens, 1)).round()
    cost = np.empty_like(waits)
    for size in np.unique(sizes):
        cost[sizes == size] = max(np.median(waits[sizes == size]), 1e-3)
    return cost


def _local_median(values: Floats) -> Floats:
    """Follows the slow rise of the step time with the context."""
    blocks = values.size // _BLOCK
    if blocks < 2:
        return np.full_like(values, np.median(values))
    whole = np.vstack([values[: blocks * _BLOCK].reshape(blocks, _BLOCK), values[-_BLOCK:]])
    centres = np.append(np.arange(blocks) * _BLOCK, values.size - _BLOCK) + _BLOCK / 2
    medians = np.sort(whole, axis=1)[:, _BLOCK // 2]
    return np.asarray(np.interp(np.arange(values.size), centres, medians))


def _without_jitter(excess: Floats, usual: Floats) -> Floats:
    """An event that was only read late is followed by early ones, which give the time back."""
    early = excess < -SLOW_SHARE / 2 * usual
    early[0] = False
    owner = np.cumsum(~early) - 1
    returned = np.bincount(owner, np.where(early, -excess, 0))[owner]
    late = np.maximum(excess[~early][owner], 0)
    repaid = np.minimum(late, returned)
    corrected: Floats = np.where(early, excess * (1 - repaid / np.maximum(returned, 1e-9)), excess - repaid)
    return corrected
