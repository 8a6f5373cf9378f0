"""Kinds of GPU that differ from a plain card. Only NVML's answers are made up."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest

from forkctl.host import gpu
from forkctl.measure.execute.lanes import Lane

GIB = 1 << 30


def card(uuid, capability=(8, 0), memory=40, **more):
    answers = {"UUID": uuid, "Name": "A100", "CudaComputeCapability": capability, **more}
    return answers | ({"MemoryInfo": SimpleNamespace(total=memory * GIB, free=GIB)} if memory else {})


@pytest.fixture
def machine(monkeypatch):
    def install(*cards):
        def ask(query, handle=None, place=None):
            name = query.__name__.removeprefix("nvmlDeviceGet")
            if name in ("Count", "HandleByIndex"):
                return len(cards) if handle is None else cards[handle]
            return handle["slices"][place] if name == "MigDeviceHandleByIndex" else handle.get(name)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpu, "_has_driver", lambda: True)
        monkeypatch.setattr(gpu, "ask", ask)
        return gpu.devices()

    return install


@pytest.mark.parametrize(
    ("visible", "uuid", "memory"),
    [
        ("MIG-bb", "MIG-bb02", 20),
        ("MIG-GPU-01/2/0", "MIG-bb02", 20),
        ("1", "MIG-aa01", 5),
        ("0", "GPU-00", 40),
    ],
)
def test_a_mig_slice_is_a_device_of_its_own(machine, monkeypatch, visible, uuid, memory):
    slices = [
        card("MIG-aa01", memory=5),
        None,
        card("MIG-bb02", memory=20, GpuInstanceId=2, ComputeInstanceId=0),
    ]
    found = machine(card("GPU-00"), card("GPU-01", MigMode=[1, 1], MaxMigDeviceCount=3, slices=slices))
    assert len({Lane((device,)).name for device in found}) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (device,) = gpu.devices()
    assert (device.uuid, device.handle["UUID"], device.memory_bytes) == (uuid, uuid, memory * GIB)
    assert Lane((device,)).env == {"CUDA_VISIBLE_DEVICES": uuid}


def test_gb10_has_the_systems_memory_and_needs_its_own_code(machine):
    (device,) = machine(card("GPU-00", (12, 1), memory=None))
    assert device.memory_bytes == psutil.virtual_memory().total
    built = ["120-real", "120-virtual", "120a-real", "121-real", "120f-real", "90-virtual"]
    assert [name for name in built if device.runs([name])] == built[3:]


def test_new_and_old_drivers_give_the_temperature_and_the_throttling(machine, monkeypatch):
    old, new = machine(
        card("GPU-00", Temperature=50, CurrentClocksThrottleReasons=4),
        card(
            "GPU-01",
            TemperatureV=60,
            CurrentClocksEventReasons=0,
            Temperature=1,
            CurrentClocksThrottleReasons=1,
        ),
    )
    assert (old.temperature(), old.throttle_reasons()) == (50, 4)
    assert (new.temperature(), new.throttle_reasons()) == (60, 0)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    assert (old.temperature(), new.temperature()) == (None, 60)
