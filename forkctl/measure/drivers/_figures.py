"""Turns what came back from a server into metrics. A figure that cannot be right is absent, with the reason."""

import collections
from collections.abc import Sequence

import numpy as np

from forkctl.measure import spans
from forkctl.measure.child import CellError
from forkctl.measure.drivers import NEVER_TOGETHER, _loops, _stream, _timing
from forkctl.measure.drivers._load import Failed, Load, Turn
from forkctl.measure.drivers._timing import Pace
from forkctl.measure.job import Job
from forkctl.runs import served
from forkctl.runs.record import Clock, Sample, Stream, Window, token_p99
from forkctl.runs.served import Served

_NAMED_FAILURES = 3


def sample(job: Job, load: Load, prompt: float | None) -> Sample:
    s, turns, notes = job.settings, load.turns, list[str]()
    if not turns:
        raise CellError(_failures(load) or "no request was sent")
    timed = [turn for turn in turns if isinstance(turn.pace, Pace)]
    a_stream = _by_server(turns) if s.clock == "program" else _by_client(timed)
    if not a_stream and not job.target.driver:
        raise CellError("no answer was streamed in more than one piece, so there is no speed to measure")
    speed = a_stream if s.concurrency == 1 and not s.rate else _of_all_streams(job, load, notes)
    if reason := _untimed(turns):
        if not a_stream:
            notes.append(f"It has no speed of a stream, since {reason}.")
        elif reason != _timing.SHORT:
            notes.append(f"Its speed is that of the answers that could be timed. For the rest, {reason}.")
    if any(turn.is_short for turn in turns):
        notes.append("It has no time of a whole request, since the server ended answers before their length.")
    drafted, accepted = (
        sum(_stream.count_of(turn.timings.get(key, 0)) for turn in turns)
        for key in ("draft_n", "draft_n_accepted")
    )
    tokens = sum(turn.generation.total for turn in turns)
    decoded = tokens - len(turns)  # the first token of an answer comes with its prompt
    repetition = _loops.repetition([t.generation.tokens or "".join(t.generation.pieces) for t in turns])
    requests = tuple(_served(each, load.began_ns) for each in load.requests)
    return Sample.of(
        {
            "generation": speed,
            "prompt": prompt,
            "stream_speed": a_stream,
            "cached": _cached(turns) if job.traffic or s.turns > 1 else None,
            "acceptance": accepted / drafted if drafted else None,
            "tokens_per_round": decoded / (decoded - accepted) if drafted and decoded > accepted else None,
            **served.summed_up(requests),
        },
        streams=tuple(stream for turn in turns if (stream := _stream_of(turn))),
        requests=requests,
        failure=_failures(load),
        speculative=drafted > 0,
        clock=s.clock if s.concurrency == 1 and not s.rate else "client",
        window=Window(began=load.began, ended=load.ended, tokens=tokens),
        repetition=repetition,
        loops=repetition >= _loops.FLAGGED,
        caveats=tuple(notes),
    )


def prompt_speed(turns: Sequence[Turn], clock: Clock) -> float | None:
    """Of the tokens that were really read. On the client's clock a prompt takes until its first token."""
    if clock == "program":
        tokens, ms = (sum(turn.timings[key] for turn in turns) for key in ("prompt_n", "prompt_ms"))
        return 1000 * tokens / ms if tokens else None
    # A prompt that is mostly cached would show only the time of the first token.
    usable = [
        turn
        for turn in turns
        if (turn.fresh if turn.generation.cached is None else 2 * turn.generation.cached < turn.start)
        and (turn.pace.at_once if isinstance(turn.pace, Pace) else turn.generation.total == 1)
    ]
    tokens = sum(turn.start - (turn.generation.cached or 0) for turn in usable)
    return 1e9 * tokens / sum(turn.first_ns - turn.sent_ns for turn in usable) if tokens else None


def _failures(load: Load) -> str | None:
    causes = [each.cause for each in load.requests if isinstance(each, Failed)]
    if not causes:
        return None
    named = "; ".join(list(dict.fromkeys(causes))[:_NAMED_FAILURES])
    return f"{len(causes):,} of {len(load.requests):,} requests failed: {named}"


def _untimed(turns: Sequence[Turn]) -> str | None:
    reasons = collections.Counter(turn.pace for turn in turns if isinstance(turn.pace, str))
    return max(reasons, key=lambda reason: (reason != _timing.SHORT, reasons[reason]), default=None)


def _cached(turns: Sequence[Turn]) -> float | None:
    """Some servers leave the count out where it is 0."""
    total = sum(turn.start for turn in turns)
    if not total or all(turn.generation.cached is None for turn in turns):
        return None
    return min(sum(turn.generation.cached or 0 for turn in turns) / total, 1)


def _by_server(turns: Sequence[Turn]) -> float | None:
    """The server's clock starts at the first token. Its own rate counts that token in some versions only."""
    timings = [turn.timings for turn in turns if turn.timings["predicted_n"] > 1]
    tokens, ms = sum(t["predicted_n"] - 1 for t in timings), sum(t["predicted_ms"] for t in timings)
    return float(1000 * tokens / ms) if timings else None


def _by_client(turns: Sequence[Turn]) -> float | None:
    paces = [turn.pace for turn in turns if isinstance(turn.pace, Pace)]
    return 1e9 * sum(pace.tokens for pace in paces) / sum(pace.ns for pace in paces) if paces else None


def _of_all_streams(job: Job, load: Load, notes: list[str]) -> float | None:
    s, turns = job.settings, load.turns
    if not all(turn.generation.total for turn in turns):
        return None
    if not s.rate:
        untimed = sum(turn.generation.total for turn in turns if isinstance(turn.pace, str))
        if job.target.driver and untimed > 0.25 * sum(turn.generation.total for turn in turns):
            notes.append(f"It has no speed of all streams together, since {_untimed(turns)}.")
            return None
        if speed := _while_all_run(load):
            return speed
        if not s.prompts and s.clock == "program":
            raise CellError(f"{NEVER_TOGETHER}; raise `generate`, or the slots (-np)")
        return _while_any_runs(load)
    ns = max(turn.generation.ended_ns for turn in turns) - min(turn.sent_ns for turn in turns)
    return 1e9 * sum(turn.generation.total for turn in turns) / ns


def _while_all_run(load: Load) -> float:
    """Tokens a second over the time in which every stream was running; 0 if there was no such time."""
    curves = [[c for t in own if isinstance(t, Turn) and (c := _curve(t)).counts] for own in load.streams]
    start = max((own[0].times_ns[0] for own in curves if own), default=0)
    end = min((own[-1].times_ns[-1] for own in curves if own), default=0)
    if end <= start:
        return 0
    made = (np.interp([start, end], c.times_ns, c.counts, left=0) for own in curves for c in own)
    return float(1e9 * sum(after - before for before, after in made) / (end - start))


def _while_any_runs(load: Load) -> float | None:
    """For streams that took turns. The time in which the server only read prompts is left out."""
    curves = [curve for turn in load.turns if (curve := _curve(turn)).counts]
    ns = spans.covered((curve.times_ns[0], curve.times_ns[-1]) for curve in curves)
    return 1e9 * sum(curve.counts[-1] - curve.counts[0] for curve in curves) / ns if ns else None


def _curve(turn: Turn) -> Pace | _stream.Generation:
    """The tokens of an answer that could not be timed still count, at about their time."""
    return turn.pace if isinstance(turn.pace, Pace) else turn.generation


def _stream_of(turn: Turn) -> Stream | None:
    if isinstance(turn.pace, str):
        return None
    times = (np.array(turn.pace.times_ns) - turn.sent_ns) // 1000
    return Stream(start=turn.start, counts=np.array(turn.pace.counts), times_us=times)


def _served(turn: Turn | Failed, began_ns: int) -> Served:
    sent = (turn.sent_ns - began_ns) / 1e9
    if isinstance(turn, Failed):
        return Served(sent=sent, failed=True)
    stream = _stream_of(turn)
    found = {
        "ttft": (turn.first_ns - turn.sent_ns) / 1e6,
        "request": None if turn.is_short else (turn.generation.ended_ns - turn.sent_ns) / 1e9,
        "stream_speed": _by_client([turn]),
        "token_p99": stream and token_p99([stream]),
    }
    return Served(sent=sent, metrics={name: value for name, value in found.items() if value is not None})
