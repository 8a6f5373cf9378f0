"""The table of metrics. Statistics, gates and reports know a metric only by its row."""

import math
from dataclasses import dataclass
from typing import Literal

from forkctl.errors import InputError, suggest


@dataclass(frozen=True)
class Metric:
    name: str
    """In measurements, JSON reports and gates."""
    unit: str
    """Of the stored value. Empty for a share."""
    better: Literal["higher", "lower"]
    format: str
    """A format specification for the value."""
    title: str
    """What a sentence calls it."""
    tail_of: str | None = None
    """The figure of each request whose 95th percentile this is."""
    may_be_zero: bool = False

    @property
    def worse(self) -> Literal["higher", "lower"]:
        return "lower" if self.better == "higher" else "higher"

    def show(self, value: float) -> str:
        return f"{value:{self.format}} {self.unit}".rstrip()

    def accepts(self, value: float) -> bool:
        """A share runs from 0 to 1. Most other values must be above 0."""
        if not self.unit:
            return 0 <= value <= 1
        return 0 < value < math.inf or (self.may_be_zero and value == 0)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("generation", "tokens/s", "higher", ".1f", "generation speed"),
        Metric("prompt", "tokens/s", "higher", ".0f", "prompt speed"),
        Metric("ttft", "ms", "lower", ".1f", "time to first token"),
        Metric("token_p99", "ms", "lower", ".2f", "99th percentile of the time between tokens"),
        Metric("load_time", "s", "lower", ".2f", "load time"),
        Metric("peak_ram", "MiB", "lower", ".0f", "peak RAM"),
        Metric("peak_vram", "MiB", "lower", ".0f", "peak VRAM"),
        Metric("energy", "J/token", "lower", ".3g", "energy"),
        Metric("acceptance", "", "higher", ".0%", "acceptance of drafts"),
        Metric("request", "s", "lower", ".3g", "time of a whole request"),
        Metric("request_p95", "s", "lower", ".3g", "95th percentile of a whole request", tail_of="request"),
        Metric("ttft_p95", "ms", "lower", ".1f", "95th percentile of the first token", tail_of="ttft"),
        Metric("stream_speed", "tokens/s", "higher", ".1f", "speed of one stream"),
        Metric("cached", "", "higher", ".0%", "cached share of the prompts"),
        Metric("goodput", "requests/s", "higher", ".3g", "goodput", may_be_zero=True),
        Metric("tokens_per_round", "tokens", "higher", ".2f", "yield of a round of drafts"),
    )
}


SPEEDS = ("generation", "prompt")
"""Tables put these first, and call them `faster` and `slower`."""


def named(typed: str) -> Metric:
    name = typed.strip().lower()
    if (name := {"vram": "peak_vram", "ram": "peak_ram"}.get(name, name)) not in METRICS:
        raise InputError(f"There is no metric `{typed}`.", suggest(name, METRICS))
    return METRICS[name]
