"""How near `--rate auto` and `--concurrency auto` come to the capacity of a queue. Exits 1 below nine in ten.

python scripts/simulate_capacity.py [--searches 200]

The queues have one or several slots, and fixed or random times of service. The truth comes from 200,000 requests.
"""

import argparse
import functools
import heapq
import random
import statistics
import sys
from typing import NamedTuple

from forkctl.measure.drivers._load import arrivals
from forkctl.runs import served
from forkctl.runs.served import Served
from forkctl.studies.capacity import search

ROUNDS = 6


class Queue(NamedTuple):
    axis: str
    slots: int
    spread: float
    """Of the time of service, whose mean is 1 s."""
    limit: float
    """On the 95th percentile of the wait for a slot."""


QUEUES = (
    Queue("rate", 1, 0, 2),
    Queue("rate", 1, 0, 6),
    Queue("rate", 1, 0, 100),
    Queue("rate", 1, 0.5, 5),
    Queue("rate", 4, 0, 1),
    Queue("rate", 4, 1, 2),
    Queue("rate", 16, 0.5, 0.5),
    Queue("concurrency", 1, 0, 6.5),
    Queue("concurrency", 4, 0.3, 5),
    Queue("concurrency", 16, 0.5, 2),
)


def waits(queue, load, count, draw):
    """When each request came, how long it waited, and how long it took."""
    free = [0.0] * queue.slots
    due = arrivals(count, load, str(draw.random())) if queue.axis == "rate" else [0.0] * int(load)
    for number in range(count):
        came = due[number] if queue.axis == "rate" else heapq.heappop(due)
        service = draw.gammavariate(queue.spread**-2, queue.spread**2) if queue.spread else 1
        start = max(came, heapq.heappop(free))
        heapq.heappush(free, start + service)
        if queue.axis != "rate":
            heapq.heappush(due, start + service)
        yield came, start - came, start + service - came


@functools.cache
def truth(queue, count=200_000):
    low, high = 0.01, queue.slots * (1 if queue.axis == "rate" else 32)
    for _ in range(10):
        load = (low + high) / 2
        found = sorted(wait for _, wait, _ in waits(queue, load, count, random.Random(0)))
        low, high = (load, high) if found[int(0.95 * count)] <= queue.limit else (low, load)
    return low if queue.axis == "rate" else int(low)


def searched(queue, seed):
    """The confirmed load, and the requests that it took."""
    draw, is_rate, spent = random.Random(seed), queue.axis == "rate", []

    def holds(load, count, rounds=1):
        spent.append(count * rounds)
        found = [
            [Served(sent=at, metrics={"ttft": wait, "request": whole}) for at, wait, whole in own]
            for own in (waits(queue, load, count, draw) for _ in range(rounds))
        ]
        tail = served.percentile([request for own in found for request in own], "ttft", 95)
        return tail <= queue.limit and not (is_rate and search.falls_behind(found))

    load = search.rate(holds, 1) if is_rate else search.users(holds)
    for tries in range(1, search.MOST_CONFIRMATIONS + 1):
        if not load or holds(
            load, search.arrivals_for(load, 1) if is_rate else search.requests_for(load), ROUNDS
        ):
            return load or 0, sum(spent)
        load = search.lower(load, is_rate, tries)
    return 0, sum(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    searches, worst = parser.parse_args().searches, 1.0
    print("axis         slots  spread  limit  truth  median  within 10%  requests")
    for queue in QUEUES:
        loads, spent = zip(*(searched(queue, seed) for seed in range(searches)), strict=True)
        near = statistics.fmean(abs(load / truth(queue) - 1) <= 0.1 for load in loads)
        worst = min(worst, near)
        print(
            f"{queue.axis:12} {queue.slots:5} {queue.spread:7} {queue.limit:6} {truth(queue):6.3g} "
            f"{statistics.median(loads):7.3g} {near:11.0%} {statistics.fmean(spent):9.0f}"
        )
    return worst < 0.9


if __name__ == "__main__":
    sys.exit(main())
