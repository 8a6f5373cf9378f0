"""The NVIDIA GPUs that this process may use, as the driver's NVML reports them."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class Device:
    """A card, or a MIG slice of one."""

    index: int
    """The card's, as `nvidia-smi` numbers it."""
    uuid: str
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    bandwidth: float | None
    """Peak bytes a second."""
    handle: Any
    old_name: str | None = None
    """A slice's other spelling in CUDA_VISIBLE_DEVICES."""

    def free_memory(self) -> int:
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        return int(memory.free) if memory else psutil.virtual_memory().available

    def temperature(self) -> int | None:
        return _ask_either("TemperatureV", "Temperature", self.handle, pynvml.NVML_TEMPERATURE_GPU)

    def throttle_reasons(self) -> int:
        return _ask_either("CurrentClocksEventReasons", "CurrentClocksThrottleReasons", self.handle) or 0

    def runs(self, architectures: Sequence[str]) -> bool:
        """Whether a build for these of CMake's CUDA architectures has code for this card. True if unknown."""
        parsed = [re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", name) for name in architectures]
        return not parsed or any(match is None or self._runs(*match.groups()) for match in parsed)

    def _runs(self, major: str, minor: str, variant: str, form: str | None) -> bool:
        built = (int(major), int(minor))
        if variant == "a" or (built[0] == 12 and not variant):  # ggml's CMake turns 120 into 120a
            return built == self.capability
        # Machine code serves the later cards of its generation, and plain PTX every later card.
        one_generation = form == "-real" or variant == "f"
        return built <= self.capability and (built[0] == self.capability[0] or not one_generation)


def ask(query: Callable[..., Any], *args: object) -> Any:
    """The answer, or None: what NVML supports varies with the card, the driver and the container."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _ask_either(new: str, old: str, *args: object) -> int | None:
    """Older drivers have only the old call, which goes in CUDA 14."""
    queries = [getattr(pynvml, f"nvmlDeviceGet{name}", None) for name in (new, old)]
    answers = (ask(query, *args) for query in queries if query)
    return next((answer for answer in answers if answer is not None), None)


@functools.cache
def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def driver_version() -> str | None:
    return ask(pynvml.nvmlSystemGetDriverVersion) if _has_driver() else None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    number = ask(pynvml.nvmlSystemGetCudaDriverVersion) if _has_driver() else None
    return (number // 1000, number % 1000 // 10) if number else None


def devices() -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES leaves, in its order. Its numbers are taken to be nvidia-smi's."""
    count = ask(pynvml.nvmlDeviceGetCount) if _has_driver() else 0
    cards = [card for index in range(count or 0) if (card := _describe(index))]
    found = [device for card in cards for device in _slices(card)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return found
    chosen: list[Device] = []
    for name in map(str.strip, visible.split(",")):
        # The name of a card that is divided stands for its first slice.
        named = [card.index for card in cards if name == str(card.index) or _abbreviates(name, card)]
        matches = [d for d in found if d.index in named][:1] if len(named) == 1 else []
        matches = matches or [d for d in found if _abbreviates(name, d) or name == d.old_name]
        if len(matches) != 1:  # CUDA reads the list only as far as this
            break
        chosen += [] if matches[0] in chosen else matches
    return chosen


def _abbreviates(name: str, device: Device) -> bool:
    return name.startswith(("GPU-", "MIG-")) and device.uuid.startswith(name)


def environment(architectures: Sequence[str]) -> dict[str, str]:
    """Variables with which a program sees the cards that `devices` lists, but for those it has no code for.

    By itself CUDA numbers the fastest card first, and nvidia-smi goes by their places on the bus.
    """
    visible = devices()
    usable = [device for device in visible if device.runs(architectures)]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    env = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
    if usable and (chosen or usable != visible):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid for device in usable)
    return env


def _describe(index: int) -> Device | None:
    handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) if handle is not None else None
    if capability is None:
        return None
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    clock_mhz = ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    bus_bits = ask(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    return Device(
        index,
        ask(pynvml.nvmlDeviceGetUUID, handle) or str(index),
        ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        (capability[0], capability[1]),
        memory.total if memory else psutil.virtual_memory().total,  # GB10 and Jetson share the system's
        2e6 * clock_mhz * bus_bits / 8 if clock_mhz and bus_bits else None,  # two transfers a clock
        handle,
    )


def _slices(card: Device) -> list[Device]:
    """The card itself, unless MIG divides it. A slice has its own memory, and no peak bandwidth that NVML tells."""
    mode = ask(pynvml.nvmlDeviceGetMigMode, card.handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    slices = []
    for place in range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card.handle) or 0):
        handle = ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card.handle, place)
        if handle is not None and (uuid := ask(pynvml.nvmlDeviceGetUUID, handle)):
            memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            instance = ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            slices.append(
                replace(
                    card,
                    uuid=uuid,
                    name=f"{ask(pynvml.nvmlDeviceGetName, handle) or card.name}, slice {place}",
                    memory_bytes=memory.total if memory else 0,
                    bandwidth=None,
                    handle=handle,
                    old_name=f"MIG-{card.uuid}/{instance}/{ask(pynvml.nvmlDeviceGetComputeInstanceId, handle)}",
                )
            )
    return slices
