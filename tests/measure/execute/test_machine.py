import time
from types import SimpleNamespace

import pynvml
import pytest

from forkctl.host import gpu
from forkctl.measure.execute import machine

CARD = gpu.Device(0, "GPU-0", "card", (9, 0), 0, None, None)


@pytest.mark.parametrize(
    ("throttle", "processes", "disturbances"),
    [
        (0x4, 0, ()),
        (0x40, 0, ("the GPU was throttled (heat)",)),
        (0, 1, ("another process was on the GPU",)),
    ],
)
def test_a_disturbed_gpu_is_flagged(monkeypatch, throttle, processes, disturbances):
    answers = {
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons: throttle,
        pynvml.nvmlDeviceGetComputeRunningProcesses: [object()] * processes,
        pynvml.nvmlDeviceGetUtilizationRates: SimpleNamespace(gpu=90),
        pynvml.nvmlDeviceGetClockInfo: 1980,
    }
    monkeypatch.setattr(gpu, "ask", lambda query, *_: answers.get(query))
    monkeypatch.setattr(machine, "_INTERVAL", 0.001)
    monkeypatch.setattr(machine, "_cpu_seconds_of_others", lambda: 0.0)
    with (monitor := machine.Monitor([CARD])).watching():
        while monitor.conditions().sm_clock_mhz is None:
            time.sleep(0.005)
    conditions = monitor.conditions()
    assert (conditions.disturbances, conditions.sm_clock_mhz) == (disturbances, (1980, 1980))
    assert conditions.temperature_c is None, "what cannot be read is not 0"
