"""Notices that forkctl itself stood still: after Ctrl-Z, in a paused container, or on a sleeping laptop.

The child may have gone on meanwhile, so the client's times are wrong and its time limit may have passed.
"""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from forkctl.measure.execute import polling

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_BEAT_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 1.5
_ATTEMPTS = 3


class _Watch:
    def __init__(self) -> None:
        self.paused, self._last = False, _clocks()

    def beat(self) -> None:
        (wall, cpu), self._last = self._last, _clocks()
        # A beat is also late while forkctl's other threads are busy, but then it uses the CPU.
        self.paused |= (self._last[0] - wall) - (self._last[1] - cpu) > _LEAST_PAUSE_SECONDS


def _clocks() -> tuple[float, float]:
    """On Linux the monotonic clock stops while the machine sleeps, and the time since booting does not."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)), time.process_time()


def unbroken(work: Callable[[], ResultT], what: str) -> tuple[ResultT, bool]:
    """Repeats `work` if a pause fell into it. Also says whether the last attempt was free of one."""
    for attempt in range(1, _ATTEMPTS + 1):
        watch = _Watch()
        with polling.every(_BEAT_SECONDS, watch.beat):
            result = work()
        watch.beat()
        if not watch.paused or attempt == _ATTEMPTS:
            break
        log.info("forkctl was paused, so %s is taken again.", what)
    return result, not watch.paused
