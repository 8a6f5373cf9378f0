"""The metrics that only the GPU can give: its peak memory, and the energy of the timed requests."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import pynvml

from forkctl.host import gpu
from forkctl.measure.execute import polling
from forkctl.runs.record import Window

_INTERVAL = 0.25
_LEAST_SECONDS = 0.3  # NVML's energy counter moves in steps of up to 0.1 s


class Meter:
    """Both figures are of whole devices, added up."""

    def __init__(self, devices: Sequence[gpu.Device]) -> None:
        self._devices = devices
        self._used: list[int] = []
        self._millijoules: list[int] = []

    def watching(self) -> AbstractContextManager[None]:
        """From before a child starts until it has ended."""
        self._read_memory()
        return polling.every(_INTERVAL, self._read_memory)

    def mark(self) -> None:
        """The timed requests begin or end. The energy counter is read only here, so as not to disturb them."""
        readings = [gpu.ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, d.handle) for d in self._devices]
        if readings and None not in readings:
            self._millijoules.append(sum(readings))
        self._read_memory()

    def metrics(self, window: Window | None) -> dict[str, float | None]:
        """Memory counts from what was in use before, since in a container NVML cannot tell whose it is."""
        found: dict[str, float | None] = {}
        if self._used:
            found["peak_vram"] = (max(self._used) - self._used[0]) / (1 << 20)
        if window and window.tokens and len(self._millijoules) == 2:
            before, after = self._millijoules
            if window.ended - window.began >= _LEAST_SECONDS:
                found["energy"] = (after - before) / 1000 / window.tokens
        return found

    def _read_memory(self) -> None:
        readings = [gpu.ask(pynvml.nvmlDeviceGetMemoryInfo, device.handle) for device in self._devices]
        if readings and all(reading is not None for reading in readings):
            self._used.append(sum(reading.used for reading in readings))
