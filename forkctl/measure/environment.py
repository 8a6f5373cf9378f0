"""The environment of a measured process: nothing is inherited that could change the result or hold a secret."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from forkctl import storage
from forkctl.measure import variables

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

_INHERITED = re.compile(
    r"PATH|LANG|LC_\w+|TMPDIR|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION|VK_(ICD_FILENAMES|DRIVER_FILES)"
)
_TUNING = ("OMP_", "GOMP_", "KMP_", "LD_PRELOAD", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING")


def controlled(library_path: str, chosen: Mapping[str, str | None]) -> dict[str, str]:
    """The child adds an empty HOME, which hides the user's llama.cpp configuration."""
    base = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | {
        "LD_LIBRARY_PATH": library_path,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts
        "CUDA_CACHE_PATH": str(storage.cache_dir() / "cuda-jit"),
    }
    return {name: value for name, value in {**base, **chosen}.items() if value is not None}


def left_out() -> list[str]:
    """What the user has set up for llama.cpp and a cell does not get. Names only."""
    names = sorted(name for name in os.environ if variables.is_llama(name) or name.startswith(_TUNING))
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "llama.cpp" / "config.ini"
    return names + ["your llama.cpp/config.ini"] * config.exists()
