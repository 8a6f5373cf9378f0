"""On a machine with two kinds of card. Only NVML's answers are made up."""

import pynvml
import pytest

from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure.execute import lanes

CARDS = [
    gpu.Device(0, "GPU-aa01", "RTX 3060", (8, 6), 0, None, None),
    gpu.Device(1, "GPU-aa02", "RTX 5090", (12, 0), 0, None, None),
]


@pytest.fixture(autouse=True)
def mixed(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(gpu, "_has_driver", lambda: True)
    monkeypatch.setattr(gpu, "ask", lambda query, *_: 2 if query is pynvml.nvmlDeviceGetCount else None)
    monkeypatch.setattr(gpu, "_describe", CARDS.__getitem__)


@pytest.mark.parametrize(
    ("visible", "indexes"),
    [
        ("1,0", [1, 0]),
        ("GPU-aa02", [1]),
        ("GPU-aa", []),
        ("0,-1,1", [0]),
        ("5,1", []),
        ("", []),
        ("1,1", [1]),
    ],
)
def test_the_list_of_visible_cards_ends_at_the_first_that_is_none(monkeypatch, visible, indexes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [device.index for device in gpu.devices()] == indexes


@pytest.mark.parametrize(
    ("built", "indexes"),
    [
        ("80-real", [0]),
        ("89-real", []),
        ("80-virtual", [0, 1]),
        ("120a-real", [1]),
        ("100f-virtual", []),
        ("all", [0, 1]),
    ],
)
def test_which_cards_a_build_has_code_for(built, indexes):
    assert [card.index for card in CARDS if card.runs([built])] == indexes


def test_a_program_sees_the_card_that_the_build_was_made_for(monkeypatch):
    assert gpu.environment(["86-real", "120-real"]) == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert gpu.environment(["120-real"])["CUDA_VISIBLE_DEVICES"] == "GPU-aa02"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert gpu.environment(["86-real"])["CUDA_VISIBLE_DEVICES"] == "GPU-aa01"


def test_a_run_takes_a_card_that_its_builds_have_code_for(faulty_run):
    manifest = faulty_run().manifest
    update = {"backend": "cuda", "options": {"CMAKE_CUDA_ARCHITECTURES": "120-real"}}
    builds = {name: build.model_copy(update=update) for name, build in manifest.builds.items()}
    manifest = manifest.model_copy(update={"builds": builds})
    assert lanes.choose(manifest) == lanes.choose(manifest, ["all"]) == [lanes.Lane((CARDS[1],))]
    with pytest.raises(InputError, match="no code for GPU 0"):
        lanes.choose(manifest, ["0"])
