"""Reads the tracer's file, and works out what the GPU did during a generation or a prompt."""

import collections
import gzip
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from forkctl import storage
from forkctl.measure import spans
from forkctl.measure.child import CellError
from forkctl.runs.record import Kernel

_TIMELINE_EVENTS = 200_000


class Event(NamedTuple):
    start: int
    end: int
    kind: str
    name: str


@dataclass(frozen=True)
class Trace:
    events: list[Event]
    """By start."""
    length_ns: int

    @classmethod
    def read(cls, file: Path, seconds: float, before_end: float = 0) -> Self:
        """So many seconds, which end `before_end` ahead of the last kernel. A measurement ends with its generation."""
        names, events, dropped = {}, [], None
        for line in file.read_text(errors="replace").splitlines() if file.exists() else ():
            match line.split(" ", 2 if line.startswith("n") else 3):
                case ["n", key, name]:
                    names[key] = name
                case ["end", count]:
                    dropped = int(count)
                case [kind, start, end, key] if key in names and 0 < int(start) <= int(end):
                    events.append(Event(int(start), int(end), kind, names[key]))
        last = max((event.end for event in events if event.kind in "kg"), default=None)
        if dropped is None or last is None:
            raise CellError("CUPTI gave no complete trace; is the toolkit's CUPTI older than the driver?")
        if dropped:
            raise CellError(f"CUPTI dropped {dropped} records, so the counts would be wrong")
        length, last = round(seconds * 1e9), last - round(before_end * 1e9)
        return cls(sorted(event for event in events if last - length <= event.start <= last), length)

    def calls(self, name: str) -> int:
        return sum(event.kind == "a" and name in event.name for event in self.events)

    def steps_with_capture(self) -> int:
        """One step may be captured as several graphs, but the host waits for the GPU between steps."""
        steps, capturing = 0, False
        for event in self.events:
            if event.kind == "a" and "BeginCapture" in event.name:
                steps, capturing = steps + (not capturing), True
            elif event.kind == "a" and "Synchronize" in event.name:
                capturing = False
        return steps

    def busy_ns(self) -> int:
        """Time in which anything ran on the GPU; overlaps count once."""
        return spans.covered((event.start, event.end) for event in self.events if event.kind != "a")

    def kernels(self, tokens: int) -> list[Kernel]:
        """Every kernel, by its name without template arguments; the costliest first."""
        calls, times = collections.Counter[str](), collections.Counter[str]()
        reached = 0
        for event in sorted((e for e in self.events if e.kind == "k"), key=lambda event: event.end):
            name = _short(event.name)
            calls[name] += 1
            # A kernel may be launched early and wait for the one before; that time is the other's.
            times[name] += event.end - max(event.start, reached)
            reached = event.end
        return [
            Kernel(name=name, calls_per_token=calls[name] / tokens, ms_per_token=time / 1e6 / tokens)
            for name, time in times.most_common()
        ]

    def write_timeline(self, file: Path) -> None:
        """In the Chrome trace format, which Perfetto opens."""
        tracks = {"a": 1, "g": 2, "k": 3, "c": 4}
        titles = ("Host: CUDA calls", "GPU: graphs", "GPU: kernels", "GPU: copies")
        entries: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": title}}
            for track, title in zip(tracks.values(), titles, strict=True)
        ]
        reached = dict.fromkeys(tracks, 0)
        for event in self.events[:_TIMELINE_EVENTS]:
            start = max(
                event.start, reached[event.kind]
            )  # Perfetto drops slices that overlap without nesting
            reached[event.kind] = end = max(event.end, start)
            timing = {"ts": (start - self.events[0].start) / 1000, "dur": (end - start) / 1000}
            entries.append(
                {"ph": "X", "pid": 1, "tid": tracks[event.kind], "name": _short(event.name), **timing}
            )
        file.parent.mkdir(exist_ok=True)
        storage.write_atomically(file, gzip.compress(json.dumps({"traceEvents": entries}).encode(), 3))


def _short(name: str) -> str:
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.sub(r"_v\d+$", "", re.split(r"[<(]", plain, maxsplit=1)[0])
