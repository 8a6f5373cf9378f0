from types import SimpleNamespace

import pynvml
import pytest

from forkctl.measure.execute.meter import Meter
from forkctl.runs.record import Window

MIB = 1 << 20


@pytest.fixture
def card(monkeypatch):
    state = SimpleNamespace(handle=None, used=500 * MIB, millijoules=7_000)

    def energy(_handle):
        if state.millijoules is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return state.millijoules

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _handle: state)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", energy)
    return state


def test_memory_counts_from_before_the_child_and_energy_only_between_the_marks(card):
    with (meter := Meter([card])).watching():
        card.used, card.millijoules = 1300 * MIB, 50_000  # loading
        meter.mark()
        card.used, card.millijoules = 1400 * MIB, 250_000
        meter.mark()
        card.used, card.millijoules = 500 * MIB, 900_000
    assert meter.metrics(Window(began=0, ended=2, tokens=400)) == {"peak_vram": 900, "energy": 0.5}
    assert meter.metrics(Window(began=0, ended=0.1, tokens=400)) == {"peak_vram": 900}


def test_a_card_with_no_energy_counter_has_no_energy(card):
    card.millijoules = None
    with (meter := Meter([card])).watching():
        meter.mark()
        meter.mark()
    assert "energy" not in meter.metrics(Window(began=0, ended=2, tokens=400))
