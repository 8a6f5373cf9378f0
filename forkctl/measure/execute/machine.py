"""The machine as a run records it, and its state during each measurement."""

import contextlib
import os
import platform
import time
from collections.abc import Sequence

import psutil
import pynvml

from forkctl.host import gpu, resources
from forkctl.measure.execute import polling
from forkctl.runs.record import Conditions, Gpu, Machine

_INTERVAL = 0.5
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_CLOCK_SPREAD = 0.10


def describe() -> Machine:
    return Machine(
        host=platform.node(),
        system=f"{platform.system()} {platform.release()}",
        cpu=resources.cpu_name(),
        cpus=resources.usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=tuple(
            Gpu(
                name=device.name,
                uuid=device.uuid,
                memory_bytes=device.memory_bytes,
                capability="{}.{}".format(*device.capability),
                bandwidth=device.bandwidth,
            )
            for device in gpu.devices()
        ),
        driver=gpu.driver_version(),
    )


class Monitor:
    def __init__(self, devices: Sequence[gpu.Device]) -> None:
        self._devices = devices
        self._clocks: list[int] = []
        self._peaks: dict[str, int] = {}
        self._throttling: set[str] = set()
        self._started, self._others_before = time.monotonic(), _cpu_seconds_of_others()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """From before a child starts until it has ended."""
        self._sample(own_processes=0)
        return polling.every(_INTERVAL, lambda: self._sample(own_processes=1))

    def conditions(self) -> Conditions:
        seconds = time.monotonic() - self._started
        load = max(0.0, _cpu_seconds_of_others() - self._others_before) / seconds
        clocks = (min(self._clocks), max(self._clocks)) if self._clocks else None
        disturbances = []
        if load > max(0.5, 0.1 * (os.cpu_count() or 1)):
            disturbances.append("other processes were using the CPU")
        if self._peaks.get("others"):
            disturbances.append("another process was on the GPU")
        # A card under full load normally sits at its power cap; that matters only if the clock moves.
        if causes := sorted(self._throttling - {"power cap"}):
            disturbances.append(f"the GPU was throttled ({', '.join(causes)})")
        if clocks and clocks[0] < (1 - _CLOCK_SPREAD) * clocks[1]:
            disturbances.append(f"the GPU's clock varied by over {_CLOCK_SPREAD:.0%}")
        return Conditions(
            sm_clock_mhz=clocks,
            memory_clock_mhz=self._peaks.get("memory_clock"),
            temperature_c=self._peaks.get("temperature"),
            vram_bytes=self._peaks.get("vram"),
            throttling=tuple(sorted(self._throttling)),
            other_gpu_processes=self._peaks.get("others"),
            other_cpu_load=round(load, 2),
            disturbances=tuple(disturbances),
        )

    def _sample(self, own_processes: int) -> None:
        for device in self._devices:
            handle = device.handle
            memory = gpu.ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            # Counted, not matched by id: in a container NVML gives the host's process ids.
            processes = gpu.ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
            readings = {
                "memory_clock": gpu.ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
                "temperature": device.temperature(),
                "vram": memory and memory.used,
                "others": None if processes is None else len(processes) - own_processes,
            }
            for name, value in readings.items():
                if value is not None:
                    self._peaks[name] = max(self._peaks.get(name, 0), value)
            use = gpu.ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
            if own_processes and use and use.gpu >= 20:  # an idle card lowers its clock, rightly
                if clock := gpu.ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM):
                    self._clocks.append(clock)
                reasons = device.throttle_reasons()
                self._throttling.update(name for bit, name in _THROTTLES.items() if reasons & bit)


def _cpu_seconds_of_others() -> float:
    system, own = psutil.cpu_times(), 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])  # its own, and its ended children's
    return system.user + system.nice + system.system - own
