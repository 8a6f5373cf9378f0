import errno
import json
import shutil
import socket
import threading

import psutil
import pytest

from forkctl import storage
from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure import environment
from forkctl.measure.child import Cancelled
from forkctl.measure.drivers._client import Client
from forkctl.measure.execute import lanes, resuming, schedule
from forkctl.measure.fill import fill
from forkctl.measure.order import Order

CPU = [lanes.Lane()]


def measured(folder, chosen=CPU, **options):
    schedule.measure(folder, chosen, **options)
    return folder.read().measurements


@pytest.fixture
def new_children():
    """Without those of the tests that this process happened to run before."""
    earlier = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - earlier


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "crashed (Segmentation fault): ggml.c:1: GGML_ASSERT(n > 0) failed"),
        ("killed", "when memory runs out"),
        ("no-memory", "status 1: cudaMalloc failed: out of memory"),
        ("flood", "over 32 MB of log"),
        ("error-in-200", "mid-stream: decode failed"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("hang", "time limit of 4 s"),
                ("never-ready", "time limit of 4 s"),
                ("broken-stream", "broke off after 3 tokens"),
                ("http-error", "HTTP 500: no slot"),
                ("junk", "no event"),
                ("endless", "did not end"),
                ("short", "31 of 32 tokens"),
                ("cached", "processed 0 of the prompt's 1"),
            ]
        ),
    ],
)
def test_a_fault_fails_its_own_cell_with_the_cause(faulty_run, new_children, fault, cause):
    folder = faulty_run(env={"FAULT": [fault, None]}, timeout="4s" if "limit" in cause else "60s")
    bad, good = measured(folder)
    assert cause in bad.failure and bad.sample is None
    assert 0 < (folder.path / bad.log).stat().st_size < 3 << 20
    assert good.sample.tokens_per_second == pytest.approx(1000 * 7 / 8)
    assert not new_children()


@pytest.mark.slow
def test_a_server_that_ignores_sigterm_is_killed(faulty_run, new_children):
    assert measured(faulty_run(env={"FAULT": "deaf"}))[0].sample
    assert not new_children()


@pytest.mark.parametrize("late_attempts", [2, 3])
def test_streams_that_miss_each_other_fail_only_the_third_time(faulty_run, monkeypatch, late_attempts):
    stream, attempts = Client.stream, []

    def by_a_made_up_clock(client, body):
        delay = 0
        if body["id_slot"]:
            attempts.append(body)
            delay = 10**9 * (len(attempts) <= late_attempts)
        lines = b"".join(chunk for _, chunk in stream(client, body)[1]).splitlines(keepends=True)
        return 0, [(delay + 10**6 * number, line) for number, line in enumerate(lines, 1)]

    monkeypatch.setattr(Client, "stream", by_a_made_up_clock)
    (found,) = measured(faulty_run(concurrency=2, requests=2))
    assert len(attempts) == 3
    if late_attempts == 3:
        assert "never ran at the same time" in found.failure
    else:
        assert found.sample.tokens_per_second == pytest.approx(2 * 500)


def test_a_cell_that_fails_the_same_way_twice_is_left(faulty_run):
    folder = faulty_run(env={"FAULT": [None, "no-memory"]}, rounds=4)
    measured(folder)
    assert [m.cell for m in measured(folder)].count("c2") == 2  # also on resuming
    assert folder.count_measurements() == 6


@pytest.mark.slow
def test_the_command_shows_the_failure_and_exits_1(forkctl, faulty_build, small_gguf, tmp_path):
    words = [
        "--build",
        faulty_build,
        "--model",
        small_gguf,
        "--generate",
        8,
        "--rounds",
        1,
        "--no-check-output",
    ]
    result = forkctl(
        "run", *words, "--env", "FAULT=null,crash", "-o", tmp_path / "run", cwd=tmp_path, status=1
    )
    assert "GGML_ASSERT" in result.stdout and "0000-c2.log" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("slower", "status"), [("1.2", 1), ("1.02", 0)])
def test_fail_if_slower(forkctl, faulty_build, small_gguf, tmp_path, slower, status):
    words = [
        "--build",
        faulty_build,
        "--model",
        small_gguf,
        "--generate",
        8,
        "--rounds",
        5,
        "--no-check-output",
    ]
    result = forkctl(
        "run", *words, "--env", f"MS=1,{slower}", "--fail-if-slower", 5, cwd=tmp_path, status=status
    )
    assert ("slower" in result.stderr) == bool(status)


def test_nothing_inherited_reaches_a_cell_or_the_run(faulty_run, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        proxy = f"http://127.0.0.1:{unused.getsockname()[1]}"
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy)
    for name in ("HF_TOKEN", "LLAMA_API_KEY", "GGML_CUDA_DISABLE_GRAPHS", "ANYTHING"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").touch()

    folder = faulty_run()
    (measurement,) = measured(folder)

    assert measurement.sample
    log = (folder.path / measurement.log).read_text()
    assert "'PATH'" in log and "home: []" in log and "XDG_CONFIG_HOME" not in log
    assert not [file for file in folder.path.rglob("*.*") if "hunter2" in file.read_text()]
    assert "GGML_CUDA_DISABLE_GRAPHS, LLAMA_API_KEY, your llama.cpp/config.ini" in folder.manifest.notes[0]


def test_a_system_configuration_is_refused(faulty_run, monkeypatch, small_gguf):
    monkeypatch.setattr(environment, "SYSTEM_CONFIG", small_gguf)
    with pytest.raises(InputError, match="would change every cell"):
        faulty_run()


def test_rounds_are_shuffled_by_the_recorded_seed(faulty_run):
    run = faulty_run(env={"REPLICA": list("abcdef")}, rounds=3, seed=7).read()
    orders = [[cell.id for cell in schedule.Schedule(run).cells(round)] for round in (0, 1, 2, 0)]
    assert run.manifest.seed == 7 and orders[0] == orders[3]
    assert len({tuple(order) for order in orders}) == 3
    assert all(sorted(order) == [f"c{i}" for i in range(1, 7)] for order in orders)


def test_auto_spends_only_on_unsettled_cells(faulty_run):
    folder = faulty_run(env={"REPLICA": list("abc")}, rounds="auto")
    done = measured(folder, unsettled=lambda run: {"c1", "c3"} if len(run.measurements) < 11 else set())
    assert [sum(m.cell == cell for m in done) for cell in ("c1", "c2", "c3")] == [4, 3, 4]


def test_the_budget_ends_a_run_after_a_whole_round(faulty_run):
    done = measured(faulty_run(env={"REPLICA": list("ab")}, rounds=50, budget="0.001s"))
    assert [m.round for m in done] == [0, 0]


def resumed(folder, work):
    return fill(Order(run=folder.path), name="run", create=None, work=work, resume="run --resume")


def test_a_full_disk_loses_only_the_measurement_in_hand(faulty_run, monkeypatch):
    folder = faulty_run(env={"REPLICA": list("ab")}, rounds=2)
    syncs = iter([None, None, None])

    def fsync(_file):
        if next(syncs, "full"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="--resume"):
        patch.setattr(storage.os, "fsync", fsync)
        resumed(folder, schedule.measure)
    before = folder.read().measurements
    after = measured(resuming.reopen(folder.path))
    assert len(before) == 3 and {m.started for m in before} < {m.started for m in after} and len(after) == 4
    assert len({m.sitting for m in after if m.round == 1}) == 2, "a pair across the gap would hide drift"


@pytest.mark.parametrize("changed", ["build", "model", "machine"])
def test_resume_refuses_a_change(faulty_run, faulty_build, small_gguf, tmp_path, changed):
    model = shutil.copy(small_gguf, tmp_path)
    folder = faulty_run(model=model)
    assert resuming.reopen(folder.path).manifest == folder.manifest
    if changed == "machine":
        manifest = json.loads((folder.path / "manifest.json").read_text())
        manifest["machine"]["cpu"] = "another"
        (folder.path / "manifest.json").write_text(json.dumps(manifest))
    else:
        with (faulty_build / "llama-server" if changed == "build" else tmp_path / "tiny.gguf").open(
            "r+b"
        ) as file:
            file.seek(-1, 2)
            file.write(b"?")
    with pytest.raises(InputError, match=f"the {changed} .*has changed"):
        resuming.reopen(folder.path)


def test_a_run_is_never_overwritten_or_filled_twice(faulty_run):
    folder = faulty_run()
    with pytest.raises(InputError, match="already holds a run"):
        faulty_run()
    with pytest.raises(InputError, match="Another forkctl"):
        resumed(folder, lambda *_: resumed(folder, schedule.measure))


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """Scheduling needs only their names."""
    monkeypatch.setattr(lanes, "LOCK_DIR", tmp_path)
    monkeypatch.setattr(gpu, "ask", lambda *_: None)
    return [gpu.Device(index, f"GPU-{index}", "card", (9, 0), 0, None, None) for index in range(2)]


def test_each_gpu_takes_whole_rounds_one_measurement_at_a_time(faulty_run, two_gpus):
    folder = faulty_run(env={"REPLICA": list("ab")}, rounds=4)
    done = measured(folder, [lanes.Lane((device,)) for device in lanes.select(["all"], two_gpus)])
    assert len(done) == 8 and len({m.device for m in done}) == 2
    assert len({(m.round, m.device, m.sitting) for m in done}) == 4
    for index in range(2):
        own = sorted((m for m in done if f"GPU {index}" in m.device), key=lambda m: m.started)
        assert all(a.started + a.seconds <= b.started for a, b in zip(own, own[1:], strict=False))  # noqa: RUF007
        assert all(f"'GPU-{index}'" in (folder.path / m.log).read_text() for m in own)


def test_a_gpu_is_held_against_other_holders(two_gpus):
    first, second = (lanes.Lane((device,)) for device in two_gpus)
    impatient = threading.Event()
    impatient.set()
    with first.held(impatient), second.held(impatient), pytest.raises(Cancelled), first.held(impatient):
        pass
    with pytest.raises(InputError, match="no GPU `2`"):
        lanes.select(["2"], two_gpus)
