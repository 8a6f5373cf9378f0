"""Holds a cell against its service levels."""

from collections.abc import Mapping, Sequence

from forkctl.runs.limits import Limit
from forkctl.runs.metrics import METRICS
from forkctl.stats.summary import CellSummary


def values_of(cell: CellSummary) -> dict[str, float]:
    return {name: measure.value for name, measure in cell.metrics.items()}


def broken(limits: Sequence[Limit], values: Mapping[str, float]) -> list[Limit]:
    """The furthest first. A limit on a time or an amount that was not measured is not shown to be kept."""
    found = (limit for limit in limits if limit.excess(values) > 0)
    return sorted(found, key=lambda limit: -limit.excess(values))


def breach(cell: CellSummary) -> str | None:
    """A clause about the limit that it breaks the most."""
    values = values_of(cell)
    for limit in broken(cell.cell.settings.limits, values):
        metric = METRICS[limit.metric]
        if limit.metric not in values:
            return f"it has no {metric.title} to hold against the limit"
        return f"its {metric.title} is {metric.show(values[limit.metric])}, and the limit {metric.show(limit.bound)}"
    return None
