"""Puts a load on a server: back to back, at a rate, or at the times of a log."""

import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from forkctl.measure.child import Cancelled
from forkctl.measure.drivers import _stream, _timing
from forkctl.measure.job import Job
from forkctl.runs.record import RECORDED

ResultT = TypeVar("ResultT")
Wait = Callable[[float | None], int]
"""Waits until a request with this recorded time is due, and gives the moment from which its user waits."""

WARM_UP_TOKENS = 32  # well past the step without a graph and the one that captures it
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Turn:
    """One request and its answer."""

    start: int
    """Tokens in the context before the answer."""
    sent_ns: int
    generation: _stream.Generation
    pace: _timing.Pace | str
    """Or why it cannot be known."""
    fresh: bool = True
    """Whether no earlier request began like it."""
    is_short: bool = False
    """Whether the server ended it before the length that it should have had."""

    @property
    def first_ns(self) -> int:
        """When the user saw the first of it."""
        return next(iter(self.generation.arrivals_ns), self.generation.ended_ns)

    @property
    def timings(self) -> dict[str, Any]:
        """llama-server's own. Other servers have none."""
        return dict(self.generation.final.get("timings") or {})


@dataclass(frozen=True)
class Failed:
    """A request that got no whole answer. The others go on."""

    sent_ns: int
    cause: str


@dataclass(frozen=True)
class Load:
    """What a job's requests brought."""

    streams: list[list[Turn | Failed]]
    """Each list followed one another, and the lists ran at once."""
    began_ns: int
    began: float
    ended: float

    @property
    def requests(self) -> list[Turn | Failed]:
        return [each for stream in self.streams for each in stream]

    @property
    def turns(self) -> list[Turn]:
        return [each for each in self.requests if isinstance(each, Turn)]


def seed_of(job: Job, conversation: int) -> int:
    """Cells share it within a round. Rounds differ, so that an interval covers the luck of sampling."""
    return (job.seed + conversation + 100_003 * job.round) % (1 << 31)


def arrivals(count: int, rate: float, seed: str) -> list[float]:
    """Seconds after the first: a Poisson process, given that it has exactly this rate over its length."""
    draw, length = random.Random(seed), (count - 1) / rate
    return sorted([0.0, length, *(draw.uniform(0, length) for _ in range(count - 2))])[:count]


def run(job: Job, converse: Callable[[int, int, Wait], Iterator[Turn | Failed]]) -> Load:
    """Calls `converse(number, slot, wait)` for each conversation. The slot is -1 where the server must choose."""
    s, count = job.settings, job.conversations
    due, origin = _due(job)
    workers = min(count, s.concurrency if due is None or s.concurrency > 1 else _MOST_THREADS)
    later, over = iter(range(workers, count)), threading.Event()
    job.mark()
    began, began_ns = time.monotonic(), time.perf_counter_ns()

    def until(seconds: float) -> int:
        moment = began_ns + int(1e9 * seconds)
        if over.wait(max(0, moment - time.perf_counter_ns()) / 1e9):
            raise Cancelled
        return moment

    def wait(at: float | None) -> int:
        until(0 if at is None or origin is None else at - origin)
        return time.perf_counter_ns()

    def work(worker: int) -> list[Turn | Failed]:
        turns: list[Turn | Failed] = []
        number: int | None = worker
        while number is not None and not over.is_set():
            arrival = until(due[number]) if due else None
            first, *rest = converse(number, -1 if due else worker, wait)
            # A request that had to wait for a free stream has waited for its first token too.
            turns += [replace(first, sent_ns=arrival or first.sent_ns), *rest]
            number = next(later, None)
        return turns

    try:
        streams = in_threads(work, workers)
    finally:
        over.set()
    ended = time.monotonic()
    job.mark()
    return Load(streams, began_ns, began, ended)


def _due(job: Job) -> tuple[list[float] | None, float | None]:
    """When each conversation begins, and the recorded time that the start of the load stands for."""
    rate = job.settings.rate
    if rate == RECORDED:
        times = [job.conversation(number)[0][0].at or 0 for number in range(job.conversations)]
        return [time - times[0] for time in times], times[0]
    return arrivals(job.conversations, rate, f"{job.seed}:{job.round}") if rate else None, None


def in_threads(
    work: Callable[[int], ResultT], count: int, watch: Callable[[], None] | None = None
) -> list[ResultT]:
    """Raises the first failure, of a thread or of `watch`, and leaves the threads that still wait for a server."""
    finished: queue.SimpleQueue[tuple[int, ResultT] | Exception] = queue.SimpleQueue()

    def attempt(index: int) -> None:
        try:
            finished.put((index, work(index)))
        except Exception as error:
            finished.put(error)

    for index in range(count):
        threading.Thread(target=attempt, args=(index,), daemon=True).start()
    results: dict[int, ResultT] = {}
    while len(results) < count:
        if watch:
            watch()
        try:
            outcome = finished.get(timeout=0.2 if watch else None)
        except queue.Empty:
            continue
        if isinstance(outcome, Exception):
            raise outcome
        results[outcome[0]] = outcome[1]
    return [results[index] for index in range(count)]
