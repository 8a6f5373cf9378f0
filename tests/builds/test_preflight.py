import shutil
from types import SimpleNamespace

import pytest

from forkctl.builds import builder, buildlog
from forkctl.builds.toolchain import compilers, cuda
from forkctl.errors import ForkctlError, InputError
from forkctl.host import gpu, resources
from forkctl.host.resources import GIB


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "1000000"}),
        (
            "4:memory:/a\n3:cpu,cpuacct:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000000",
            },
        ),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "self": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "self")
    assert resources.usable_cpus() == 1
    assert resources.usable_memory() == 1_000_000


def test_jobs_are_capped_by_cores_and_memory():
    assert [resources.compile_jobs(True, 64, memory * GIB) for memory in (1, 12, 999)] == [1, 4, 64]
    assert resources.compile_jobs(False, 64, 12 * GIB) == 8


def test_too_little_disk(make_fork, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB // 10))
    with pytest.raises(ForkctlError, match=r"0\.1 GiB is free.\n.*forkctl clean"):
        builder.plan(make_fork(), "cpu")


def test_missing_headers(tmp_path):
    crippled = script(tmp_path / "c++", f'exec {compilers.find_cxx().path} -nostdinc++ "$@"')
    with pytest.raises(ForkctlError, match=r"optional.*\nInstall the C and C\+\+ headers"):
        compilers.check_cxx(compilers.describe(str(crippled)))


def test_architectures_as_people_write_them(monkeypatch):
    assert cuda.architectures(["8.9, sm_90;120a", "75-virtual"]) == (
        "89-real",
        "90-real",
        "120a-real",
        "75-virtual",
    )
    with pytest.raises(InputError, match="not a CUDA architecture"):
        cuda.architectures(["hopper"])
    monkeypatch.setattr(gpu, "devices", list)
    with pytest.raises(InputError, match="--cuda-arch"):
        cuda.architectures(["native"])


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (
            "x.c:1: warning: error: is a word\n"
            "FAILED: b.o\ncc -Werror b.c\nb.c:2:1: error: one\n  ^\nb.c:3:1: error: two",
            "b.c:2:1: error: one\n  ^",
        ),
        (
            'FAILED: k.o\nnvcc k.cu\nk.cu(7): error: identifier "x" is undefined\nninja: build stopped',
            'k.cu(7): error: identifier "x" is undefined',
        ),
        (
            "-- ok\nCMake Error at a.txt:3:\n  no toolkit\n-- Configuring incomplete",
            "CMake Error at a.txt:3:\n  no toolkit",
        ),
    ],
)
def test_the_first_error_of_a_log(log, first):
    assert buildlog.first_error(log) == first
