"""A lane is where a whole round runs: the CPU, one GPU, or the GPUs that a split model spans."""

import contextlib
import fcntl
import logging
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl.builds.profiles import architectures
from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure import arguments, variables
from forkctl.measure.child import Cancelled
from forkctl.runs.record import Manifest

log = logging.getLogger(__name__)

# Not the cache or TMPDIR: every user's forkctl on this machine must find the same file.
LOCK_DIR = Path("/tmp")


@dataclass(frozen=True)
class Lane:
    devices: tuple[gpu.Device, ...] = ()

    @property
    def name(self) -> str:
        gpus = ", ".join(f"GPU {device.index} ({device.name})" for device in self.devices)
        return f"{platform.node()}: {gpus or 'CPU'}"

    @property
    def env(self) -> dict[str, str | None]:
        return (
            {"CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in self.devices)} if self.devices else {}
        )

    @property
    def visible_devices(self) -> str:
        """The CUDA_VISIBLE_DEVICES with which a user gets these GPUs. Empty for the machine's first."""
        names = ",".join(d.uuid if d.uuid.startswith("MIG-") else str(d.index) for d in self.devices)
        return "" if names == "0" else names

    @contextlib.contextmanager
    def held(self, cancel: threading.Event) -> Iterator[None]:
        """No other forkctl process measures on its GPUs meanwhile."""
        with contextlib.ExitStack() as stack:
            for device in sorted(self.devices, key=lambda device: device.uuid):
                file = _open_lock(LOCK_DIR / f"forkctl-{device.uuid}.lock")
                stack.callback(os.close, file)
                if not _try_lock(file):
                    log.info(
                        "Waiting for GPU %d, on which another forkctl process is measuring", device.index
                    )
                    while not _try_lock(file):
                        if cancel.wait(0.05):
                            raise Cancelled
            yield


def choose(manifest: Manifest, wanted: Sequence[str] = ()) -> list[Lane]:
    """`wanted` names GPUs by nvidia-smi's numbers or by UUID, or is `all`."""
    visible = gpu.devices() if any(build.backend == "cuda" for build in manifest.builds.values()) else []
    placed = any(
        arguments.has(cell.settings.args, arguments.DEVICES)
        or any(cell.settings.env.get(name) for name in ("CUDA_VISIBLE_DEVICES", *variables.PLACING))
        for cell in manifest.cells
    )
    usable = [d for d in visible if all(d.runs(architectures(b.options)) for b in manifest.builds.values())]
    if not wanted:
        # With no usable card, the first one's own error says what is missing.
        return [Lane(tuple(visible if placed else (usable or visible)[:1]))]
    if placed:
        raise InputError(
            "--gpus gives each round one GPU, and the matrix places its own work.", "Use one of them."
        )
    chosen = select(wanted, (usable or visible) if "all" in wanted else visible)
    if lacking := [device for device in chosen if device not in usable]:
        raise InputError(
            f"--gpus: a build of this run has no code for GPU {lacking[0].index} ({lacking[0].name}).",
            "Leave that GPU out, or build for it with `--cuda-arch {}{}`.".format(*lacking[0].capability),
        )
    return [Lane((device,)) for device in chosen]


def select(wanted: Sequence[str], visible: Sequence[gpu.Device]) -> list[gpu.Device]:
    chosen: dict[str, gpu.Device] = {}
    for name in wanted:
        matches = [device for device in visible if name in ("all", str(device.index), device.uuid)]
        if not matches:
            numbers = ", ".join(str(device.index) for device in visible)
            raise InputError(
                f"--gpus: there is no GPU `{name}` for a CUDA build to use here.",
                f"Choose from {numbers}." if visible else "Leave --gpus out.",
            )
        chosen |= {device.uuid: device for device in matches}
    return list(chosen.values())


def _open_lock(path: Path) -> int:
    """Read-only, which is enough for flock and works on another user's file."""
    with contextlib.suppress(FileExistsError):
        file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(file, 0o444)
        return file
    return os.open(path, os.O_RDONLY)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
