"""Reads a server's event stream, after the fact: while it arrives, only bytes and times are kept."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from forkctl.measure.child import CellError

Chunks = Iterable[tuple[int, bytes]]
"""Each piece of an answer, after the time at which it arrived."""

_MOST_TOKENS = 1 << 25


@dataclass
class Generation:
    counts: list[int] = field(default_factory=list)
    """Tokens generated so far, at each of `times_ns`."""
    times_ns: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Without those that made no event. Only llama.cpp's /completion gives them."""
    pieces: list[str] = field(default_factory=list)
    """All of the text, reasoning and tool calls included."""
    answer: list[str] = field(default_factory=list)
    """The part of it that a next turn sends back."""
    final: dict[str, Any] = field(default_factory=dict)
    """The last event of /completion. For a chat: `finish_reason`, and `usage` and `timings` if it had them."""
    ended_ns: int = 0
    arrivals_ns: list[int] = field(default_factory=list)
    """Of each of `pieces`."""
    server_ms: list[float] = field(default_factory=list)
    """llama-server's own clock at each of `counts`."""
    has_running_count: bool = True
    """If not, `counts` only shares the tokens evenly among the events."""
    total: int = 0
    """All of the answer's tokens. 0 if the server does not tell."""
    hidden: int = 0
    """Those of them that are reasoning, and were not sent."""
    prompt_tokens: int = 0
    cached: int | None = None

    def add(self, count: int, time_ns: int, server_ms: float | None = None) -> None:
        if count > (self.counts[-1] if self.counts else 0):
            self.counts.append(count)
            self.times_ns.append(time_ns)
            self.server_ms += [] if server_ms is None else [float(server_ms)]


def parse(chunks: Chunks) -> Generation:
    """The stream of llama-server's /completion."""
    generation, uncounted = Generation(), []
    for time_ns, event in _events(chunks):
        if event.get("stop"):
            generation.final, generation.ended_ns = event, time_ns
        elif "prompt_progress" not in event:
            generation.pieces.append(_text(event.get("content")))
            generation.arrivals_ns.append(time_ns)
            if "tokens_predicted" in event:
                generation.add(count_of(event["tokens_predicted"]), time_ns)
                generation.tokens += [count_of(token) for token in event.get("tokens") or []]
            else:  # ik_llama.cpp
                uncounted.append(time_ns)
    if not generation.final:
        raise CellError(f"the stream broke off after {max(generation.counts, default=len(uncounted))} tokens")
    if uncounted and not generation.counts:
        _spread(generation, uncounted, count_of(generation.final["timings"]["predicted_n"]))
    return generation


def parse_chat(chunks: Chunks, most: int) -> Generation:
    """The stream of a chat whose answer may have `most` tokens."""
    generation, shows_reasoning = Generation(), False
    final, arrivals = generation.final, generation.arrivals_ns
    for time_ns, event in _events(chunks):
        usage, timings = event.get("usage") or {}, event.get("timings") or {}
        final |= {key: event[key] for key in ("usage", "timings") if event.get(key)}
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            calls = [(call.get("function") or {}) for call in delta.get("tool_calls") or []]
            said = _text(delta.get("content")) + "".join(
                _text(call.get("name")) + _text(call.get("arguments")) for call in calls
            )
            thought = _text(delta.get("reasoning_content") or delta.get("reasoning"))
            shows_reasoning |= bool(thought) or "<think>" in said
            if thought or said:
                generation.pieces.append(thought + said)
                generation.answer.append(said)
                arrivals.append(time_ns)
            if choice.get("finish_reason"):
                final["finish_reason"], generation.ended_ns = choice["finish_reason"], time_ns
        if timings.get("predicted_n", -1) != -1:  # which is ik_llama.cpp's "not asked for"
            generation.add(count_of(timings["predicted_n"]), time_ns, timings.get("predicted_ms"))
        elif event.get("choices"):
            generation.add(count_of(usage.get("completion_tokens") or 0), time_ns)
    if "finish_reason" not in final:
        raise CellError(f"the stream broke off after {len(arrivals)} events, without a `finish_reason`")
    _read_totals(generation, shows_reasoning)
    if not generation.total and final["finish_reason"] == "length" and len(arrivals) == most:
        generation.total = most
    if len(generation.counts) < max(2, len(arrivals) / 2):  # the server counts only at the end
        _spread(generation, arrivals, generation.total or len(arrivals))
    return generation


def _read_totals(generation: Generation, shows_reasoning: bool) -> None:
    usage, timings = (generation.final.get(key, {}) for key in ("usage", "timings"))
    total = count_of(usage.get("completion_tokens") or max(timings.get("predicted_n", 0), 0))
    details = usage.get("completion_tokens_details") or usage
    reasoning = count_of(details.get("reasoning_tokens") or 0)
    generation.prompt_tokens = count_of(
        usage.get("prompt_tokens") or timings.get("prompt_n", 0) + timings.get("cache_n", 0)
    )
    # Some services count the reasoning beside the answer, and not within it.
    is_beside = reasoning > total or usage.get("total_tokens") == generation.prompt_tokens + total + reasoning
    generation.total = total + reasoning if is_beside else total
    generation.hidden = 0 if shows_reasoning else reasoning
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n"))
    generation.cached = None if cached is None else count_of(cached)


def count_of(value: object) -> int:
    if type(value) is not int or not 0 <= value <= _MOST_TOKENS:
        raise CellError(f"the server gave {value!a:.40} as a token or a count of tokens")
    return value


def _spread(generation: Generation, arrivals: list[int], total: int) -> None:
    """Shares the tokens evenly among events that do not say how many they hold."""
    generation.counts, generation.times_ns, generation.server_ms = [], [], []
    generation.has_running_count = False
    for number, time_ns in enumerate(arrivals, 1):
        generation.add(max(1, round(number * total / len(arrivals))), time_ns)


def _text(value: object) -> str:
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _events(chunks: Chunks) -> Iterator[tuple[int, dict[str, Any]]]:
    """An event has the time of the chunk that completed it."""
    pending = bytearray()
    for time_ns, chunk in chunks:
        pending += chunk
        if b"\n" not in chunk:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            kind, _, payload = bytes(line).strip().partition(b":")
            if kind in (b"data", b"error") and payload.strip() != b"[DONE]":  # else a blank line or a comment
                yield time_ns, _event(payload, failed=kind == b"error")


def _event(payload: bytes, failed: bool) -> dict[str, Any]:
    try:
        event = json.loads(payload.decode(errors="replace"))
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise CellError(f"the stream holds something that is no event: {payload.strip()[:80]!r}")
    if failed or event.get("error"):
        raise CellError(f"the server reported an error in mid-stream: {error_message(event)}")
    return event


def error_message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    message = str(error.get("message", error) if isinstance(error, dict) else error)[:300]
    return "".join(letter if letter.isprintable() else " " for letter in message)
