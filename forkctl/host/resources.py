"""What this machine, and the cgroup around this process, can give a build."""

import contextlib
import math
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from forkctl.errors import ForkctlError

GIB = 1 << 30
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups():
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def usable_memory() -> int:
    return _within_limits(psutil.virtual_memory().available)


def total_memory() -> int:
    return _within_limits(psutil.virtual_memory().total)


def _within_limits(memory: int) -> int:
    limits = [memory]
    for group in _groups():
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limits)


def compile_jobs(cuda: bool, cpus: int, memory: int) -> int:
    """One nvcc can take 3 GB, and a C++ compiler half of that."""
    return max(1, min(cpus, memory // (3 * GIB if cuda else 3 * GIB // 2)))


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    if (free := free_disk(folder)) < needed:
        raise ForkctlError(
            f"{purpose} needs about {needed / GIB:.1f} GiB in {folder}, and {free / GIB:.1f} GiB is free.",
            "Free some with `forkctl clean`, or point FORKCTL_CACHE_DIR at a larger disk.",
        )


def _groups() -> Iterator[Path]:
    """This process's cgroups and their parents, of either version: each may set a limit."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # absent, or "max"
        return []
