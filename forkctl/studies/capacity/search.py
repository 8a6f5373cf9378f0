"""Chooses the loads to try. scripts/simulate_capacity.py holds it against queues whose capacity is known."""

import math
import statistics
from collections.abc import Callable, Sequence

from forkctl.runs.served import Served

Holds = Callable[[float, int], bool]
"""Tries a load with this many requests, and says whether it stayed within the limits."""

MOST_USERS, MOST_RATE = 1024, 10_000
MOST_CONFIRMATIONS = 7

_LEAST_ARRIVALS, _MOST_ARRIVALS = 200, 5000
_REQUEST_TIMES = 150
_FIRST_STEP, _LAST_STEP = 1.25, 1.05
_TURNS, _MOST_STEPS = 5, 14
_LEAST_USE = 1 / 32
_BELOW, _DOWN = 0.96, 0.96
_MOST_GROWTH = 0.04


def arrivals_for(rate: float, back_to_back: float) -> int:
    """Fewer would end before a queue has grown to its usual length. That takes longer the more run at once."""
    return min(max(_LEAST_ARRIVALS, round(_REQUEST_TIMES * rate / back_to_back)), _MOST_ARRIVALS)


def requests_for(users: float) -> int:
    """All users begin at once, so each has to come back several times."""
    return max(20, 4 * int(users))


def users(holds: Holds) -> int:
    """One user is known to be held."""
    low, high = 1, 2
    while high <= MOST_USERS and holds(high, requests_for(high)):
        low, high = high, 2 * high
    while low < MOST_USERS and high - low > max(1, 0.04 * low):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle, requests_for(middle)) else (low, middle)
    return low


def rate(holds: Holds, back_to_back: float) -> float | None:
    """`back_to_back` is the rate at which one user is served.

    Arrivals are random, so no single trial is trusted. The rate goes up after each trial that holds and down after
    each that does not, in steps that shrink, and the answer is the middle of where it hovers.
    """
    load = rounded(min(back_to_back / 2, MOST_RATE))
    while load < MOST_RATE and holds(rounded(2 * load), arrivals_for(2 * load, back_to_back) // 5):
        load = rounded(min(2 * load, MOST_RATE))
    if load >= MOST_RATE:
        return load
    step, last, hovering, turns = _FIRST_STEP, None, list[float](), 0
    load = rounded(load * _FIRST_STEP)
    for _ in range(4 * _MOST_STEPS):
        held = holds(load, arrivals_for(load, back_to_back))
        if last is not None and held != last:
            step, turns = max(math.sqrt(step), _LAST_STEP), turns + 1
        last, load = held, rounded(load * step if held else load / step)
        hovering += [load] if turns else []
        if load < _LEAST_USE * back_to_back:
            return None
        if turns >= _TURNS or len(hovering) >= _MOST_STEPS or load >= MOST_RATE:
            break
    return rounded(min(_BELOW * statistics.geometric_mean(hovering[-8:] or [load]), MOST_RATE))


def lower(load: float, is_rate: bool, tries: int) -> float:
    """What to confirm when this load has failed, after so many others."""
    share = _DOWN ** max(1, 2 ** (tries - 2))
    return rounded(load * share) if is_rate else min(load - 1, round(load * share))


def rounded(load: float) -> float:
    return float(f"{load:.3g}")


def falls_behind(measurements: Sequence[Sequence[Served]]) -> bool:
    """Whether later requests wait ever longer. Such a load would break any limit, if only it went on."""
    slopes = []
    for requests in measurements:
        timed = [
            (r.sent, r.metrics.get("request", r.metrics["ttft"] / 1000)) for r in requests if not r.failed
        ]
        if len({sent for sent, _ in timed}) > 1:
            slopes.append(statistics.linear_regression(*zip(*timed, strict=True)).slope)
    return bool(slopes) and statistics.fmean(slopes) > _MOST_GROWTH
