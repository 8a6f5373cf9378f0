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

    def add(self, count: int, time_ns: int) -> None:
        if count > (self.counts[-1] if self.counts else 0):
            self.counts.append(count)
            self.times_ns.append(time_ns)


def parse(chunks: Chunks) -> Generation:
    """The stream of llama-server's /completion."""
    generation, uncounted = Generation(), []
    for time_ns, event in _events(chunks):
        if event.get("stop"):
            generation.final, generation.ended_ns = event, time_ns
        elif "prompt_progress" not in event:
            generation.pieces.append(_text(event.get("content")))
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


def parse_chat(chunks: Chunks) -> Generation:
    """The stream of /v1/chat/completions. An event may hold several tokens, so the server's counts are used."""
    generation, arrivals = Generation(), []
    final = generation.final
    for time_ns, event in _events(chunks):
        final |= {key: event[key] for key in ("usage", "timings") if event.get(key)}
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            calls = [(call.get("function") or {}) for call in delta.get("tool_calls") or []]
            said = _text(delta.get("content")) + "".join(
                _text(call.get("name")) + _text(call.get("arguments")) for call in calls
            )
            if piece := _text(delta.get("reasoning_content") or delta.get("reasoning")) + said:
                generation.pieces.append(piece)
                generation.answer.append(said)
                arrivals.append(time_ns)
            if choice.get("finish_reason"):
                final["finish_reason"], generation.ended_ns = choice["finish_reason"], time_ns
        so_far = (event.get("timings") or {}).get("predicted_n", 0)
        if so_far != -1:  # ik_llama.cpp's "not asked for"
            generation.add(count_of(so_far), time_ns)
    if "finish_reason" not in final:
        raise CellError(f"the stream broke off after {len(arrivals)} events, without a `finish_reason`")
    if len(generation.counts) < len(arrivals) / 2:  # the server counts only at the end
        total = reported_tokens(generation) or len(arrivals)
        # The token that ends an answer is counted, and never sent.
        unsent = final["finish_reason"] != "length" and total > len(arrivals)
        _spread(generation, arrivals, total - unsent)
    return generation


def reported_tokens(generation: Generation) -> int:
    """How many the server says that a chat generated; 0 if it does not say."""
    final = generation.final
    return count_of(
        final.get("usage", {}).get("completion_tokens") or final.get("timings", {}).get("predicted_n", 0)
    )


def count_of(value: object) -> int:
    if type(value) is not int or not 0 <= value <= _MOST_TOKENS:
        raise CellError(f"the server gave {value!a:.40} as a token or a count of tokens")
    return value


def _spread(generation: Generation, arrivals: list[int], total: int) -> None:
    """Shares the tokens evenly among events that do not say how many they hold."""
    generation.counts, generation.times_ns = [], []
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
