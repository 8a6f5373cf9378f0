"""Notices that forkctl itself stood still: after Ctrl-Z, in a paused container, or on a sleeping laptop.

The child may have gone on meanwhile, so the client's times are wrong and its time limit may have passed.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_BEAT_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 1.5
_ATTEMPTS = 3


class _Watch:
    def __init__(self) -> None:
        self.paused = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=_clocks(), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self, wall: float, cpu: float) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(_BEAT_SECONDS)
            wall_now, cpu_now = _clocks()
            # A beat is also late while forkctl's other threads are busy, but then it uses the CPU.
            self.paused |= (wall_now - wall) - (cpu_now - cpu) > _LEAST_PAUSE_SECONDS
            wall, cpu = wall_now, cpu_now


def _clocks() -> tuple[float, float]:
    """On Linux the monotonic clock stops while the machine sleeps, and the time since booting does not."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)), time.process_time()


def unbroken(work: Callable[[], ResultT], what: str) -> tuple[ResultT, bool]:
    """Repeats `work` if a pause fell into it. Also says whether the last attempt was free of one."""
    for attempt in range(1, _ATTEMPTS + 1):
        with _Watch() as watch:
            result = work()
        if not watch.paused or attempt == _ATTEMPTS:
            break
        log.info("forkctl was paused, so %s is taken again.", what)
    return result, not watch.paused
