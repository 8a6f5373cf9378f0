"""The NVIDIA GPUs that this process may use, as the driver's NVML reports them."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Device:
    index: int
    """As `nvidia-smi` numbers it."""
    uuid: str
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    bandwidth: float | None
    """Peak bytes a second."""
    handle: Any


def ask(query: Callable[..., Any], *args: object) -> Any:
    """The answer, or None: what NVML supports varies with the card, the driver and the container."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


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
    """Those that CUDA_VISIBLE_DEVICES leaves, in its order."""
    count = ask(pynvml.nvmlDeviceGetCount) if _has_driver() else 0
    found = [device for index in range(count or 0) if (device := _describe(index))]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or "MIG-" in visible:
        return found
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [d for name in names for d in found if name == str(d.index) or d.uuid.startswith(name)]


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
        memory.total if memory else 0,
        2e6 * clock_mhz * bus_bits / 8 if clock_mhz and bus_bits else None,  # two transfers a clock
        handle,
    )
