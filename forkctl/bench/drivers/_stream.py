"""Reads llama-server's event stream, after the fact: while it arrives, only bytes and times are kept."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from forkctl.bench.child import CellError


@dataclass
class Generation:
    counts: list[int] = field(default_factory=list)
    times_ns: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Without those that made no event."""
    final: dict[str, Any] = field(default_factory=dict)


def parse(chunks: Iterable[tuple[int, bytes]]) -> Generation:
    """An event has the time of the chunk that completed it."""
    generation = Generation()
    pending = b""
    for time_ns, chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            _read_line(generation, line.strip(), time_ns)
    if not generation.final:
        raise CellError(f"the stream broke off after {max(generation.counts, default=0)} tokens")
    return generation


def _read_line(generation: Generation, line: bytes, time_ns: int) -> None:
    kind, _, payload = line.partition(b":")
    if kind not in (b"data", b"error"):  # a blank line or a comment
        return
    try:
        event = json.loads(payload.decode(errors="replace"))
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise CellError(f"the stream holds something that is no event: {line[:80]!r}")
    if kind == b"error" or "error" in event:
        raise CellError(f"the server reported an error in mid-stream: {error_message(event)}")
    if event.get("stop"):
        generation.final = event
        return
    count = event.get("tokens_predicted")
    if (
        isinstance(count, int)
        and "prompt_progress" not in event
        and count > max(generation.counts[-1:], default=0)
    ):
        generation.counts.append(count)
        generation.times_ns.append(time_ns)
        generation.tokens += event.get("tokens") or []


def error_message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)[:300]
