"""The last look at what a driver made of a child's output, before it counts as a measurement."""

import contextlib
import logging
import math
from collections.abc import Iterator

import numpy as np

from forkctl.measure.child import MALFORMED, CellError
from forkctl.runs.metrics import METRICS
from forkctl.runs.record import Sample, Settings

log = logging.getLogger(__name__)

_FASTEST = {"generation": 1e7, "prompt": 1e9}
"""Tokens a second: about a thousand times what real hardware makes of a small model."""
_CLOCK_SLACK_SECONDS = 60


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Output that has another shape than its reader expects fails the cell, whichever driver read it."""
    try:
        yield
    except MALFORMED as error:
        log.debug("The output cannot be read:", exc_info=True)
        raise CellError(f"its output cannot be read: {error!a:.200}") from None


def vetted(sample: Sample, settings: Settings, seconds: float) -> Sample:
    """`seconds` is how long the session took. Raises CellError for figures that cannot be true."""
    tokens = {"generation": settings.generate - 1, "prompt": settings.prompt}
    for name, most in _FASTEST.items():
        rate = sample.metrics.get(name)
        # With real prompts an answer may end early, so only filler has a known number of tokens.
        least = max(1, 0 if settings.prompts else tokens[name]) / (2 * seconds + _CLOCK_SLACK_SECONDS)
        if rate is not None and not least <= rate <= most:
            metric = METRICS[name]
            raise CellError(f"it reported an impossible {metric.title} of {rate:.3g} {metric.unit}")
    # A service may count hidden reasoning on top of the limit.
    most_tokens = 2 * settings.generate + 64 if settings.clock == "program" else math.inf
    for stream in sample.streams:
        counts, times = stream.counts, stream.times_us
        if counts.shape != times.shape or (np.diff(times) < 0).any() or (np.diff(counts) < 0).any():
            raise CellError("its tokens and their times are out of order")
        # Another server may overshoot a little, or send more pieces of text than tokens.
        if len(counts) and not 0 <= counts[0] <= counts[-1] <= most_tokens:
            raise CellError(f"its stream counts {counts[-1]} tokens, and {settings.generate} were asked for")
    # What cannot be stored and read back would end the run, or be missing from its report.
    Sample.model_validate_json(sample.model_dump_json())
    return sample
