"""Reads the need, as the user types it."""

import re
from collections.abc import Sequence

from forkctl.errors import InputError, suggest
from forkctl.runs.metrics import METRICS, Metric
from forkctl.studies.tune.record import REQUEST, Limit, Need, metric_of

_NAMES = [REQUEST.name, *METRICS]
_ALIASES = {"vram": "peak_vram", "ram": "peak_ram"}
# Cards and memory are sold in GB that are GiB.
_UNITS: dict[str, dict[str, float]] = {
    "MiB": {"m": 1, "mb": 1, "mib": 1, "g": 1024, "gb": 1024, "gib": 1024},
    "ms": {"s": 1000},
    "s": {"ms": 0.001},
    "tokens/s": {"t/s": 1},
    "J/token": {"j": 1},
    "": {"%": 0.01},
}
_LEAST_BARE_MIB = 256
_LIMIT = re.compile(r"\s*(\w+)\s*(<=?|>=?|[=:])\s*(\d+(?:\.\d+)?|\.\d+)\s*([a-z/%]*)\s*", re.ASCII)


def read(objective: str, limits: Sequence[str], allow_loss: bool) -> Need:
    metric = _metric(objective)
    if not metric.unit:
        raise InputError(
            f"The {metric.title} is a means, and not every setting has it.", "Optimise a speed or a time."
        )
    return Need(objective=metric.name, limits=tuple(map(_limit, limits)), allow_loss=allow_loss)


def _metric(typed: str) -> Metric:
    name = typed.strip().lower()
    if (name := _ALIASES.get(name, name)) not in _NAMES:
        raise InputError(f"There is no metric `{typed}`.", suggest(name, _NAMES))
    return metric_of(name)


def _limit(text: str) -> Limit:
    typed = _LIMIT.fullmatch(text.lower())
    if not typed or not float(typed[3]):
        raise InputError(
            f"`{text}` is not a limit.",
            "Write one metric and a number above 0, such as peak_vram=11.5GiB or ttft=200ms.",
        )
    metric, sign, figure, unit = _metric(typed[1]), typed[2][0], float(typed[3]), typed[4]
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
            f"`{text}` asks for a worse {metric.title}.", "Write `=`, which gives the worst value allowed."
        )
    if not metric.accepts(bound := figure * units[unit]):
        raise InputError(f"`{text}`: {figure:g} is no {metric.title}.", "Give a share as 0.6 or 60%.")
    return Limit(metric=metric.name, bound=bound)
