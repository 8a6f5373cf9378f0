"""What a search aims at, within which limits, and how the user types that."""

from collections.abc import Mapping, Sequence

from forkctl.errors import InputError
from forkctl.runs.limits import Limit
from forkctl.runs.metrics import METRICS, named
from forkctl.runs.record import Record, Sample, Settings
from forkctl.stats import requests

REQUEST = METRICS["request"]


def values_of(sample: Sample, settings: Settings) -> dict[str, float]:
    """Its metrics, with the time of a request for an answer of `generate` tokens."""
    seconds = requests.seconds(sample, settings, settings.generate)
    return sample.metrics | ({REQUEST.name: seconds} if seconds else {})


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
        value = max(values[self.objective], 1e-9)
        return value if METRICS[self.objective].better == "higher" else 1 / value


def read(objective: str, limits: Sequence[str], allow_loss: bool) -> Need:
    metric = named(objective)
    if not metric.unit:
        raise InputError(
            f"The {metric.title} is a means, and not every setting has it.", "Optimise a speed or a time."
        )
    return Need(objective=metric.name, limits=tuple(map(Limit.read, limits)), allow_loss=allow_loss)
