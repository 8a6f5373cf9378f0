import json
import os
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from forkctl.builds.toolchain import compilers
from forkctl.fork import Fork
from forkctl.series.source import read_file, source_tree
from tests.real import ROOT, greedy, serve

pytestmark = pytest.mark.slow

CPUS = sorted(os.sched_getaffinity(0))
FAST = CPUS[-1]
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="pinning shows only with two CPUs")


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def synthetic_12900k(with_lists=True):
    """Written from the data sheet, not recorded: 16 P-threads, four of them favoured, then 8 E-cores."""
    files = {"devices/system/cpu/online": "0-23\n"}
    if with_lists:
        files |= {"devices/cpu_core/cpus": "0-15\n", "devices/cpu_atom/cpus": "16-23\n"}
    for cpu in range(24):
        top = 3_900_000 if cpu >= 16 else 5_200_000 if 8 <= cpu < 12 else 5_100_000
        files[f"devices/system/cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = f"{top}\n"
        files[f"devices/system/cpu/cpu{cpu}/cpu_capacity"] = "1024\n"
    return files


@pytest.fixture(scope="module")
def compile_harness(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("harness"), source_tree(Fork.load(ROOT))
    ours = ["common/hot-thread.cpp", "ggml/src/ggml-affinity.cpp"]
    for name in (*ours, "common/hot-thread.h", "ggml/include/ggml-affinity.h", "ggml/include/ggml.h"):
        (folder / Path(name).name).write_bytes(read_file(source, name))

    def compile_(name, *flags):
        sources = [Path(__file__).with_name("hot_thread_harness.cpp"), *folder.glob("*.cpp")]
        strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{folder}"]
        subprocess.run(
            [compilers.find_cxx().path, *strict, *flags, *sources, "-o", folder / name], check=True
        )

        def decide(root, setting="auto", allowed="0-1023"):
            lines = subprocess.check_output([folder / name, root, setting, allowed], text=True).split("\n")
            return SimpleNamespace(
                fastest=lines[0], cpus=lines[1], warns=lines[2] == "1", why=lines[3], pin=lines[4]
            )

        return decide

    return compile_


@pytest.fixture(scope="module")
def decide(compile_harness):
    return compile_harness("linux")


@pytest.mark.parametrize("hide_lists", [False, True])
def test_every_recorded_machine(decide, shared_data, tmp_path, hide_lists):
    recordings = sorted((shared_data / "topologies").glob("*.json"))
    assert recordings
    for recording in recordings:
        machine = json.loads(recording.read_text())
        files = {
            n: c for n, c in machine["files"].items() if not (hide_lists and n.startswith("devices/cpu_"))
        }
        answer = decide(write_tree(tmp_path / recording.stem, files))
        uniform = machine["fastest_kind_cpus"] == files["devices/system/cpu/online"].strip()
        assert answer.fastest == machine["fastest_kind_cpus"], recording.name
        assert answer.cpus == ("" if uniform else answer.fastest), recording.name


@pytest.mark.parametrize(
    ("signals", "fastest"),
    [
        ({"cpu_capacity": [700, 720, 990, 1024, 700, 1010]}, "2-3,5"),
        ({"cpufreq/cpuinfo_max_freq": [3600, 3600, 4700, 4900, 4700, 3600]}, "2-4"),
        ({"cpufreq/cpuinfo_max_freq": [4500, 4500, 4800, 4500, 4800, 4500]}, "0-5"),
        (
            {
                "cpufreq/cpuinfo_max_freq": [2900] * 5 + [3100],
                "cpufreq/base_frequency": [1500] * 6,
                "acpi_cppc/highest_perf": [30] * 5 + [45],
            },
            "5",
        ),
        ({"cpu_capacity": [0, 500, 500, 500, 1024, 1024]}, "0-5"),
        ({}, "0-5"),
    ],
    ids=["interleaved ARM", "three speeds", "favoured cores", "close kinds", "a gap", "no information"],
)
def test_invented_machines(decide, tmp_path, signals, fastest):
    files = {
        f"devices/system/cpu/cpu{cpu}/{name}": f"{value}\n"
        for name, values in signals.items()
        for cpu, value in enumerate(values)
    }
    answer = decide(write_tree(tmp_path, files | {"devices/system/cpu/online": "0-5\n"}))
    assert (answer.fastest, answer.cpus) == (fastest, "" if fastest == "0-5" else fastest)


@pytest.mark.parametrize("with_lists", [True, False])
def test_offline_cpus_are_never_chosen(decide, tmp_path, with_lists):
    files = synthetic_12900k(with_lists) | {"devices/system/cpu/online": "4-9,16-19\n"}
    assert decide(write_tree(tmp_path, files)).cpus == "4-9"


@pytest.mark.parametrize("with_lists", [True, False])
def test_synthetic_12900k(decide, tmp_path, with_lists):
    assert decide(write_tree(tmp_path, synthetic_12900k(with_lists))).cpus == "0-15"


@pytest.mark.parametrize(
    ("setting", "allowed", "cpus", "warns"),
    [
        ("auto", "12-19", "12-15", False),
        ("auto", "16-23", "", False),
        ("auto", "2-3", "", False),
        ("off", "0-23", "", False),
        ("4-5", "0-23", "4-5", False),
        ("1,3,20-21", "0-20", "1,3,20", False),
        ("40", "0-23", "", True),
        *((junk, "0-23", "", True) for junk in ("yes", "5-4", "4-", "-1", "1,", "1;2", "0-99999999999")),
    ],
)
def test_settings_and_the_given_affinity(decide, tmp_path, setting, allowed, cpus, warns):
    answer = decide(write_tree(tmp_path, synthetic_12900k()), setting, allowed)
    assert (answer.cpus, answer.warns) == (cpus, warns)


def test_amds_ranking_of_identical_cores_is_no_kind(decide, tmp_path):
    ranks = {f"devices/system/cpu/cpu{cpu}/acpi_cppc/highest_perf": f"{166 + 10 * cpu}\n" for cpu in range(8)}
    assert "one kind" in decide(write_tree(tmp_path, {"devices/system/cpu/online": "0-7\n", **ranks})).why


def test_the_branch_for_other_systems_compiles_and_does_nothing(compile_harness, tmp_path):
    assert "needs Linux" in compile_harness("elsewhere", "-U__linux__")(tmp_path).pin


@pytest.fixture
def hybrid(tmp_path):
    """Makes this machine's last CPU its only performance core."""
    files = {"devices/system/cpu/online": ",".join(map(str, CPUS)), "devices/cpu_core/cpus": str(FAST)}
    return {"LLAMA_SYSFS_ROOT": str(write_tree(tmp_path / "sys", files))}


def masks(pid):
    """Of the main thread, and of each other thread."""
    found = {}
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        bits = int(re.search(r"Cpus_allowed:\s+(\S+)", status.read_text())[1].replace(",", ""), 16)
        found[int(status.parent.name)] = [cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1]
    return found.pop(pid), found


@two_cpus
def test_only_the_servers_decode_thread_is_narrowed(cpu_build, tiny_model, tmp_path, hybrid):
    with serve(cpu_build, tiny_model, tmp_path, "-c", 512, "-t", 3, "-tb", 1, "--no-warmup", env=hybrid) as (
        client,
        server,
    ):
        server.wait_for(rf"hot thread pinned to CPUs {FAST} \(the performance cores\)")
        client.tokenize("wait for the queue's helper")
        _, before = masks(server.pid)
        greedy(client, "hello", 4)
        main, others = masks(server.pid)
    assert len(others.keys() - before.keys()) >= 2, "the OpenMP workers were not created after the pin"
    assert main == [FAST]
    assert all(mask == CPUS for mask in others.values())


@two_cpus
def test_the_pin_survives_sleep(cpu_build, tiny_model, tmp_path, hybrid):
    args = ("-c", 512, "-t", 2, "--sleep-idle-seconds", 1)
    with serve(cpu_build, tiny_model, tmp_path, *args, env=hybrid) as (client, server):
        server.wait_for("entering sleeping state")
        greedy(client, "hello", 4)
        main, others = masks(server.pid)
    assert main == [FAST]
    assert all(mask == CPUS for mask in others.values())


@two_cpus
@pytest.mark.parametrize(
    ("args", "env", "reason"),
    [
        ((), {"LLAMA_PIN_HOT_THREAD": "off"}, "LLAMA_PIN_HOT_THREAD is off"),
        (("--cpu-range", f"{CPUS[0]}-{CPUS[-1]}"), {}, "threads are placed by --cpu-mask"),
        (("--numa", "distribute"), {}, "threads are placed by --numa"),
        ((), {"OMP_PROC_BIND": "true"}, "threads are placed by OpenMP"),
        ((), {"GOMP_CPU_AFFINITY": str(CPUS[0])}, "threads are placed by OpenMP"),
    ],
)
def test_the_server_yields(cpu_build, tiny_model, tmp_path, hybrid, args, env, reason):
    with serve(cpu_build, tiny_model, tmp_path, "-c", 512, *args, env=hybrid | env) as (client, server):
        greedy(client, "hello", 4)
        assert server.wait_for("hot thread not pinned: (.*)\n")[1] == reason
        assert masks(server.pid)[0] != [FAST]


@two_cpus
def test_no_thread_leaves_the_affinity_that_the_server_was_given(cpu_build, tiny_model, tmp_path, hybrid):
    confined = ("taskset", "-c", CPUS[0])
    with serve(cpu_build, tiny_model, tmp_path, "-c", 512, "-t", 2, env=hybrid, prefix=confined) as (
        client,
        server,
    ):
        greedy(client, "hello", 2)
        main, others = masks(server.pid)
    assert all(mask == [CPUS[0]] for mask in (main, *others.values()))


@two_cpus
@pytest.mark.parametrize("cpu", [CPUS[0], FAST], ids=["to a slow core", "to the pinned core"])
def test_no_later_thread_leaves_the_cpus_that_the_server_was_moved_to(
    cpu_build, tiny_model, tmp_path, hybrid, cpu
):
    args = ("-c", 512, "-t", 3, "-tb", 1, "--no-warmup", "--sleep-idle-seconds", 1)
    with serve(cpu_build, tiny_model, tmp_path, *args, env=hybrid) as (client, server):
        server.wait_for("entering sleeping state")
        subprocess.run(["taskset", "--all-tasks", "-p", "-c", str(cpu), str(server.pid)], check=True)
        _, before = masks(server.pid)
        greedy(client, "hello", 3)
        main, others = masks(server.pid)
    assert others.keys() - before.keys(), "no thread was started after the move"
    assert all(mask == [cpu] for mask in (main, *others.values()))


@two_cpus
def test_llama_bench_pins_its_decode_thread(cpu_build, tiny_model, hybrid):
    command = [
        cpu_build.program("llama-bench"),
        "-m",
        tiny_model,
        "-p",
        "0",
        "-n",
        "4096",
        "-r",
        "99",
        "-t",
        "2",
    ]
    with subprocess.Popen([*command, "--no-warmup"], env=hybrid, stderr=subprocess.PIPE, text=True) as bench:
        try:
            assert any(f"pinned to CPUs {FAST}" in line for line in bench.stderr)
            for _ in range(200):  # until the worker has joined its first graph
                main, others = masks(bench.pid)
                if others and all(mask == CPUS for mask in others.values()):
                    break
                time.sleep(0.05)
        finally:
            bench.kill()
    assert main == [FAST]
    assert others and all(mask == CPUS for mask in others.values())
