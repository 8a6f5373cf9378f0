"""Percentiles of requests, from as many rounds together as it takes to have enough of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from forkctl.runs import served
from forkctl.runs.folder import Run
from forkctl.runs.record import Measurement
from forkctl.runs.served import Served
from forkctl.stats.pairing import by_cell


def requests_of(measurements: Sequence[Measurement]) -> list[Served]:
    return [request for m in measurements if m.sample for request in m.sample.requests]


def in_blocks(run: Run) -> Run:
    """Where one round has too few requests, the last round of each block carries the block's percentiles."""
    return replace(run, measurements=tuple(m for own in by_cell(run).values() for m in _in_blocks(own)))


def _in_blocks(measurements: list[Measurement]) -> list[Measurement]:
    timed = [(i, m.sample) for i, m in enumerate(measurements) if m.sample and m.sample.requests]
    fewest = min((len(sample.requests) for _, sample in timed), default=served.LEAST_FOR_TAIL)
    size, found = math.ceil(served.LEAST_FOR_TAIL / fewest), list(measurements)
    for start in range(0, len(timed) - size + 1, size) if size > 1 else ():
        is_last = start + 2 * size > len(timed)
        block = timed[start:] if is_last else timed[start : start + size]
        tails = served.tails([request for _, sample in block for request in sample.requests])
        index, last = block[-1]
        found[index] = found[index].model_copy(update={"sample": last.with_metrics(tails)})
    return found
