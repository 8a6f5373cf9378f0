"""What each request met with, and the metrics that sum the requests up."""

import math
import statistics
from collections.abc import Sequence

import pydantic

from forkctl.runs.limits import Limit
from forkctl.runs.metrics import METRICS

LEAST_FOR_TAIL = 20
"""Of fewer requests, the slowest alone is more than 5%."""
_OF_A_REQUEST = ("ttft", "request", "stream_speed", "token_p99")


class Served(pydantic.BaseModel, frozen=True):
    """One timed request."""

    sent: float
    """Seconds after the load began."""
    metrics: dict[str, float] = {}
    """Its own `ttft`, `request`, `stream_speed` and `token_p99`, as far as they are known."""
    failed: bool = False


def percentile(requests: Sequence[Served], name: str, percent: int) -> float | None:
    """The time that this share of the requests stayed within. One that failed counts as endless."""
    times = sorted(
        math.inf if r.failed else r.metrics[name] for r in requests if r.failed or name in r.metrics
    )
    if len(times) < len(requests) or not times:
        return None
    found = times[math.ceil(len(times) * percent / 100) - 1] if percent != 50 else statistics.median(times)
    return found if found < math.inf else None


def tails(requests: Sequence[Served]) -> dict[str, float]:
    """Empty if there are too few requests."""
    if len(requests) < LEAST_FOR_TAIL:
        return {}
    found = {m.name: percentile(requests, m.tail_of, 95) for m in METRICS.values() if m.tail_of}
    return {name: value for name, value in found.items() if value}


def summed_up(requests: Sequence[Served]) -> dict[str, float | None]:
    """`request` is a mean, so that a few long stalls count."""
    times = [request.metrics.get("request", 0) for request in requests if not request.failed]
    return {
        "ttft": percentile(requests, "ttft", 50),
        "request": statistics.fmean(times) if times and all(times) else None,
        **tails(requests),
    }


def goodput(requests: Sequence[Served], limits: Sequence[Limit], seconds: float) -> float | None:
    """The requests a second that met every limit which one request can meet. None if that cannot be told."""
    own = [
        limit.model_copy(update={"metric": METRICS[limit.metric].tail_of or limit.metric}) for limit in limits
    ]
    own = [limit for limit in own if limit.metric in _OF_A_REQUEST]
    answered = [request.metrics for request in requests if not request.failed]
    if not limits or not all(any(limit.metric in found for found in answered) for limit in own):
        return None
    # An answer of one token has no speed, and is none the worse for it.
    met = (all(limit.excess(found) <= 0 for limit in own if limit.metric in found) for found in answered)
    return sum(met) / seconds
