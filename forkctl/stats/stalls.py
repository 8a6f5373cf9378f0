"""A cell's token latency: percentiles, stalls, the time lost to them, and their period."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forkctl.measure.variables import UPSTREAM_PAD
from forkctl.runs.record import Sample
from forkctl.stats import periods, words
from forkctl.stats.intervals import Floats
from forkctl.stats.periods import REACH, Spans
from forkctl.stats.steps import Ints, Steps, steps_of

# After a prompt, the first steps build and capture a new graph wherever the stream starts.
_OPENING_STEPS = 3


@dataclass(frozen=True)
class Period:
    tokens: int
    boundary: bool
    """Whether it is the boundary of the KV cache's padding."""
    slow_tokens: int
    """Each time."""
    lost_ms: float
    """Each time."""
    lost_share: float
    hits: int
    chances: int


@dataclass(frozen=True)
class Points:
    positions: Ints
    ms: Floats


@dataclass(frozen=True)
class Latency:
    """Over all of a cell's measurements. Times are for a token, or for a burst under speculation."""

    speculative: bool
    pad: int | None
    streams: int
    span: tuple[int, int]
    """The first and the last context position."""
    p50_ms: float
    p99_ms: float
    p999_ms: float
    max_ms: float
    stalls: Points
    lost_ms: float
    lost_share: float
    period: Period | None
    example: Sample
    """The measurement of median speed."""


@dataclass(frozen=True)
class _Slow:
    """What is kept of one stream, as a long run's steps would not all fit in memory."""

    points: Points
    excess_ms: Floats
    low: Ints
    """With `high`, the marks that each slow step after the opening ones could stand for."""
    high: Ints
    start: int
    span: tuple[int, int]
    """Where a mark could show."""
    total_ms: float


def analyse(samples: Sequence[Sample], concurrency: int = 1) -> Latency | None:
    """None where there are no token times."""
    everything, independent, times = [], [], []
    for sample in samples:
        found = [steps for stream in sample.streams if (steps := steps_of(stream, sample.speculative))]
        times += [steps.ms.astype(np.float32) for steps in found]
        slow = [_slow_part(steps, sample.speculative) for steps in found]
        everything += slow
        # Simultaneous streams share their steps, so one hiccup would pass for several. Keep the first.
        independent += slow[: math.ceil(len(slow) / concurrency)]
    if not everything:
        return None
    timed = sorted((sample for sample in samples if sample.streams), key=lambda s: s.tokens_per_second or 0)
    example = timed[len(timed) // 2]
    p50, p99, p999, longest = np.percentile(np.concatenate(times), [50, 99, 99.9, 100]).tolist()
    lost_ms = float(sum(slow.excess_ms.sum() for slow in everything))
    return Latency(
        speculative=example.speculative,
        pad=example.pad,
        streams=len(everything),
        span=(min(slow.start for slow in everything), max(slow.span[1] + 1 for slow in everything)),
        p50_ms=p50,
        p99_ms=p99,
        p999_ms=p999,
        max_ms=longest,
        stalls=Points(
            np.concatenate([slow.points.positions for slow in everything]),
            np.concatenate([slow.points.ms for slow in everything]),
        ),
        lost_ms=lost_ms,
        lost_share=lost_ms / max(sum(slow.total_ms for slow in everything), 1e-9),
        period=_period(independent, example.pad, concurrency),
        example=example,
    )


def _slow_part(steps: Steps, speculative: bool) -> _Slow:
    slow = np.flatnonzero(steps.slow)
    later = slow[slow >= _OPENING_STEPS]
    # Under speculation the second slow step comes a whole burst after the boundary.
    low = steps.first[later - 1 if speculative else later] - REACH
    opened = int(steps.first[min(_OPENING_STEPS, steps.first.size - 1)])
    return _Slow(
        Points(steps.last[slow], steps.ms[slow]),
        steps.excess_ms[slow],
        low,
        steps.last[later],
        int(steps.first[0]),
        (opened - 1, int(steps.last[-1]) - 1),
        steps.total_ms,
    )


def _period(streams: list[_Slow], pad: int | None, concurrency: int) -> Period | None:
    numbers = np.arange(len(streams))
    slow = Spans(
        np.repeat(numbers, [stream.low.size for stream in streams]),
        np.concatenate([stream.low for stream in streams]),
        np.concatenate([stream.high for stream in streams]),
    )
    starts, ends = np.array([stream.span for stream in streams]).T
    # Streams that share one cache fill it together, and so reach its boundaries sooner.
    boundaries = sorted(
        {step / share for step in (pad or UPSTREAM_PAD, UPSTREAM_PAD) for share in (1, concurrency)}
    )
    found = periods.find(slow, Spans(numbers, starts, ends), [b for b in boundaries if b > 2 * REACH])
    if found is None:
        return None
    excess = np.concatenate(
        [stream.excess_ms[stream.excess_ms.size - stream.low.size :] for stream in streams]
    )
    lost_ms = float(excess[found.members].sum())
    aligned = found.offset == 0 or concurrency > 1
    return Period(
        tokens=round(found.every),
        boundary=aligned and found.every in boundaries,
        slow_tokens=round(int(found.members.sum()) / found.hits),
        lost_ms=lost_ms / found.hits,
        lost_share=lost_ms / sum(stream.total_ms for stream in streams),
        hits=found.hits,
        chances=found.marks,
    )


def describe(latency: Latency) -> str:
    unit = "slow step" if latency.speculative else "slow token"
    period, stalls = latency.period, latency.stalls.ms.size
    if not stalls:
        return "No stalls."
    if period is None:
        return (
            f"{words.count(stalls, unit)} in {words.count(latency.streams, 'stream')}, with no period, "
            f"{words.share(latency.lost_share)} of the run."
        )
    sentence = (
        f"{words.count(period.slow_tokens, unit)} every {period.tokens}{' tokens' * latency.speculative}, "
        f"{words.figure(period.lost_ms, 2)} ms each time, {words.share(period.lost_share)} of the run"
    )
    if not period.boundary:
        sentence += ": not the padding boundary."
    elif latency.pad and period.tokens == UPSTREAM_PAD != latency.pad:
        sentence += f": upstream's padding boundary, although the pad is {latency.pad}."
    else:
        sentence += ": the padding boundary."
    rest = latency.lost_share - period.lost_share
    return sentence + (f" Other stalls take {words.share(rest)}." if rest >= 0.0005 else "")
