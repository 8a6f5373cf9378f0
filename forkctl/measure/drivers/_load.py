"""Puts a load on a server, back to back or at a rate, and turns what came back into metrics."""

import queue
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from forkctl.measure.child import CellError
from forkctl.measure.drivers import _loops, _stream
from forkctl.measure.job import Job
from forkctl.runs import served
from forkctl.runs.record import Clock, Sample, Stream, Window
from forkctl.runs.served import Served

ResultT = TypeVar("ResultT")

WARM_UP_TOKENS = 32  # well past the step without a graph and the one that captures it
_MOST_THREADS = 1024
_NEVER_TOGETHER = "the streams never ran at the same time"


@dataclass(frozen=True)
class Turn:
    """One request and its answer."""

    start: int
    """Tokens in the context before the answer."""
    sent_ns: int
    generation: _stream.Generation

    @property
    def timings(self) -> dict[str, Any]:
        """llama-server's own. Other servers have none."""
        return dict(self.generation.final.get("timings") or {})


@dataclass(frozen=True)
class Load:
    """What a job's requests brought."""

    streams: list[list[Turn]]
    """Each list followed one another, and the lists ran at once."""
    openings: list[Turn]
    """The first turn of each conversation."""
    began: float
    ended: float

    @property
    def turns(self) -> list[Turn]:
        return [turn for stream in self.streams for turn in stream]


def seed_of(job: Job, conversation: int) -> int:
    """Cells share it within a round. Rounds differ, so that an interval covers the luck of sampling."""
    return (job.seed + conversation + 100_003 * job.round) % (1 << 31)


def arrivals(count: int, rate: float, seed: str) -> list[float]:
    """Seconds after the first: a Poisson process, given that it has exactly this rate over its length."""
    draw, length = random.Random(seed), (count - 1) / rate
    return sorted([0.0, length, *(draw.uniform(0, length) for _ in range(count - 2))])[:count]


def run(job: Job, converse: Callable[[int, int], list[Turn]]) -> Load:
    """Calls `converse(number, slot)` for each conversation. The slot is -1 where the server must choose one."""
    s, count = job.settings, job.conversations
    due = arrivals(count, s.rate, f"{job.seed}:{job.round}") if s.rate else None
    workers = min(count, s.concurrency if due is None or s.concurrency > 1 else _MOST_THREADS)
    later, failed = iter(range(workers, count)), threading.Event()
    openings: list[Turn] = []
    job.mark()
    began, began_ns = time.monotonic(), time.perf_counter_ns()

    def work(worker: int) -> list[Turn]:
        turns: list[Turn] = []
        number: int | None = worker
        while number is not None and not failed.is_set():
            arrival = began_ns + int(1e9 * due[number]) if due else None
            if arrival and failed.wait(max(0, arrival - time.perf_counter_ns()) / 1e9):
                break
            first, *rest = converse(number, -1 if due else worker)
            # A request that had to wait for a free stream has waited for its first token too.
            openings.append(first := replace(first, sent_ns=arrival or first.sent_ns))
            turns += [first, *rest]
            number = next(later, None)
        return turns

    try:
        streams = in_threads(work, workers)
    finally:
        failed.set()
    ended = time.monotonic()
    job.mark()
    return Load(streams, openings, began, ended)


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


def sample(job: Job, load: Load, metrics: Mapping[str, float | None], caveats: Sequence[str] = ()) -> Sample:
    """`metrics` are those that the caller has measured besides."""
    s, turns = job.settings, [turn for turn in load.turns if turn.generation.counts]
    if not any(turn.generation.counts[-1] > turn.generation.counts[0] for turn in turns):
        raise CellError("no answer was streamed in more than one piece, so there is no speed to measure")
    clock: Clock = s.clock if s.concurrency == 1 and not s.rate else "client"
    if s.rate:
        speed = _throughput(turns)
    elif s.concurrency == 1:
        speed = _by_server(turns) if clock == "program" else _by_client(turns)
    elif not (speed := _while_all_run(load.streams)):
        if not s.prompts and s.clock == "program":
            raise CellError(f"{_NEVER_TOGETHER}; raise `generate`, or the slots (-np)")
        speed = _throughput(turns)
        caveats = [
            *caveats,
            f"The speed is that of the whole load, prompts included, since {_NEVER_TOGETHER}.",
        ]
    drafted, accepted = (
        sum(_stream.count_of(turn.timings.get(key, 0)) for turn in turns)
        for key in ("draft_n", "draft_n_accepted")
    )
    repetition = _loops.repetition([t.generation.tokens or "".join(t.generation.pieces) for t in turns])
    after_first, first = sum(t.generation.counts[-1] - 1 for t in turns), min(t.sent_ns for t in turns)
    requests = tuple(
        Served(
            sent=(t.sent_ns - first) / 1e9,
            metrics={
                "ttft": (t.generation.times_ns[0] - t.sent_ns) / 1e6,
                "request": (t.generation.ended_ns - t.sent_ns) / 1e9,
            },
        )
        for t in turns
    )
    return Sample.of(
        {
            "generation": speed,
            **served.summed_up(requests),
            "stream_speed": _by_server(turns) if s.clock == "program" else _by_client(turns),
            "tokens_per_round": after_first / max(after_first - accepted, 1) if drafted else None,
            "acceptance": accepted / drafted if drafted else None,
            **metrics,
        },
        streams=tuple(map(_as_stream, turns)),
        requests=requests,
        speculative=drafted > 0,
        clock=clock,
        window=Window(began=load.began, ended=load.ended, tokens=sum(t.generation.counts[-1] for t in turns)),
        repetition=repetition,
        loops=repetition >= _loops.FLAGGED,
        caveats=tuple(dict.fromkeys(caveats)),
    )


def _by_server(turns: Sequence[Turn]) -> float:
    """The server's clock starts at the first token. Its own rate counts that token in some versions only."""
    timings = [turn.timings for turn in turns]
    return float(1000 * sum(t["predicted_n"] - 1 for t in timings) / sum(t["predicted_ms"] for t in timings))


def _by_client(turns: Sequence[Turn]) -> float:
    tokens = sum(turn.generation.counts[-1] - turn.generation.counts[0] for turn in turns)
    nanoseconds = sum(turn.generation.times_ns[-1] - turn.generation.times_ns[0] for turn in turns)
    if not nanoseconds:
        raise CellError("each answer arrived all at once; is a proxy buffering the stream?")
    return 1e9 * tokens / nanoseconds


def _throughput(turns: Sequence[Turn]) -> float:
    nanoseconds = max(turn.generation.times_ns[-1] for turn in turns) - min(turn.sent_ns for turn in turns)
    return 1e9 * sum(turn.generation.counts[-1] for turn in turns) / nanoseconds


def _while_all_run(streams: Sequence[Sequence[Turn]]) -> float:
    """Tokens a second over the time in which every stream was running; 0 if there was no such time."""
    answered = [own for stream in streams if (own := [t.generation for t in stream if t.generation.counts])]
    start = max(own[0].times_ns[0] for own in answered)
    end = min(own[-1].times_ns[-1] for own in answered)
    if end <= start:
        return 0
    tokens = sum(np.diff(np.interp([start, end], g.times_ns, g.counts))[0] for own in answered for g in own)
    return float(1e9 * tokens / (end - start))


def _as_stream(turn: Turn) -> Stream:
    times = (np.array(turn.generation.times_ns) - turn.sent_ns) // 1000
    return Stream(start=turn.start, counts=np.array(turn.generation.counts), times_us=times)
