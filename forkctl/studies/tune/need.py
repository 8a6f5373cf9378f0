"""What a search aims at, within which limits, and how the user types that."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence

from forkctl.errors import InputError, suggest
from forkctl.runs.metrics import METRICS, Metric
from forkctl.runs.record import Record, Sample, Settings

REQUEST = Metric("request", "s", "lower", ".3g", "time of a whole request")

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


def metric_of(name: str) -> Metric:
    return REQUEST if name == REQUEST.name else METRICS[name]


def values_of(sample: Sample, settings: Settings) -> dict[str, float]:
    """Its metrics, and the time of a request with an answer of `generate` tokens.

    Real answers differ in length, and a setting must not win by ending them sooner.
    """
    streams = [stream for stream in sample.streams if stream.counts.size]
    tokens = sum(int(stream.counts[-1] - stream.counts[0]) for stream in streams)
    if not tokens:
        return dict(sample.metrics)
    a_token = sum(int(stream.times_us[-1] - stream.times_us[0]) for stream in streams) / tokens
    seconds = (
        statistics.fmean(int(s.times_us[0]) for s in streams) + (settings.generate - 1) * a_token
    ) / 1e6
    if (
        settings.turns == 1 and sample.prompt_tokens_per_second
    ):  # later turns have read `prompt` tokens already
        seconds += settings.prompt / sample.prompt_tokens_per_second
    return sample.metrics | {REQUEST.name: seconds}


class Limit(Record):
    metric: str
    bound: float
    """The worst value that is allowed."""

    def excess(self, values: Mapping[str, float]) -> float:
        """As the logarithm of a ratio, and at most 0 if the limit is kept. Only a share may be unmeasured."""
        metric = metric_of(self.metric)
        if self.metric not in values:
            return 1 if metric.unit else 0
        ratio = math.log(max(values[self.metric], 1e-9) / self.bound)
        return ratio if metric.better == "lower" else -ratio

    def __str__(self) -> str:
        metric = metric_of(self.metric)
        return f"{metric.title} of at {'most' if metric.better == 'lower' else 'least'} {metric.show(self.bound)}"


class Need(Record):
    objective: str = REQUEST.name
    limits: tuple[Limit, ...] = ()
    context: int = 0
    """Tokens that must fit, for each stream. 0 if the user's own flags set the context."""
    allow_loss: bool = False

    def excess(self, values: Mapping[str, float]) -> float:
        return sum(max(0, limit.excess(values)) for limit in self.limits)

    def merit(self, values: Mapping[str, float]) -> float:
        """The objective, turned so that more is better."""
        value = values[self.objective]
        return value if metric_of(self.objective).better == "higher" else 1 / value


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
