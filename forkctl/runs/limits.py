"""Limits on metrics, and how the user types them."""

import math
import re
from collections.abc import Mapping
from typing import Self

import pydantic

from forkctl.errors import InputError
from forkctl.runs.metrics import METRICS, named

# Cards and memory are sold in GB that are GiB.
_UNITS: dict[str, dict[str, float]] = {
    "MiB": {"m": 1, "mb": 1, "mib": 1, "g": 1024, "gb": 1024, "gib": 1024},
    "ms": {"s": 1000},
    "s": {"ms": 0.001},
    "tokens/s": {"t/s": 1},
    "requests/s": {"/s": 1},
    "J/token": {"j": 1},
    "": {"%": 0.01},
}
_LEAST_BARE_MIB = 256
_LIMIT = re.compile(r"\s*(\w+)\s*(<=?|>=?|[=:])\s*(\d+(?:\.\d+)?|\.\d+)\s*([a-z/%]*)\s*", re.ASCII)


class Limit(pydantic.BaseModel, frozen=True):
    metric: str
    bound: float
    """The worst value that is allowed."""

    @classmethod
    def read(cls, text: str) -> Self:
        typed = _LIMIT.fullmatch(text.lower())
        if not typed or not float(typed[3]):
            raise InputError(
                f"`{text}` is not a limit.",
                "Write one metric and a number above 0, such as peak_vram=11.5GiB or ttft=200ms.",
            )
        metric, sign, figure, unit = named(typed[1]), typed[2][0], float(typed[3]), typed[4]
        units = {"": 1, metric.unit.lower(): 1} | _UNITS.get(metric.unit, {})
        if unit not in units:
            raise InputError(
                f"`{text}`: `{unit}` is no unit of {metric.title}.", f"Give it in {metric.unit or '%'}."
            )
        if metric.unit == "MiB" and not unit and figure < _LEAST_BARE_MIB:
            raise InputError(
                f"`{text}` could be in MiB or in GiB.", f"Write {metric.name}={figure:g}GiB, or add MiB."
            )
        if sign == ("<" if metric.better == "higher" else ">"):
            raise InputError(
                f"`{text}` asks for a worse {metric.title}.",
                "Write `=`, which gives the worst value allowed.",
            )
        if not metric.accepts(bound := figure * units[unit]):
            raise InputError(f"`{text}`: {figure:g} is no {metric.title}.", "Give a share as 0.6 or 60%.")
        return cls(metric=metric.name, bound=bound)

    def excess(self, values: Mapping[str, float]) -> float:
        """As the logarithm of a ratio, and at most 0 if the limit is kept. Only a share may be unmeasured."""
        metric = METRICS[self.metric]
        if self.metric not in values:
            return 1 if metric.unit else 0
        ratio = math.log(max(values[self.metric], 1e-9) / self.bound)
        return ratio if metric.better == "lower" else -ratio

    def __str__(self) -> str:
        metric = METRICS[self.metric]
        return f"{metric.title} of at {'most' if metric.better == 'lower' else 'least'} {metric.show(self.bound)}"
