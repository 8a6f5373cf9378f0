"""forkctl is killed at seeded random moments of a run on the real server."""

import json
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

from forkctl.runs.folder import RunFolder, load_run

pytestmark = pytest.mark.slow

KILLS = 15
ROUNDS = 36


def survivors(model):
    return [p for p in psutil.process_iter(["cmdline"]) if str(model) in (p.info["cmdline"] or ())]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def let_run(run, seconds, most):
    """However fast the machine, the run must not finish before the last kill."""
    folder, end = RunFolder.open(run), time.monotonic() + seconds
    until(lambda: time.monotonic() > end or folder.count_measurements() >= most)


@pytest.mark.timeout(600)
def test_nothing_measured_is_lost_and_no_server_is_left(forkctl, cpu_build, small_gguf, tmp_path):
    run, draw, kept = tmp_path / "run", random.Random(1), {}
    model = tmp_path / "own.gguf"
    model.hardlink_to(small_gguf)
    start = ["--build", cpu_build.bin_dir, "--model", model, "--generate", 64, "--prompt", 0, "--args=-t 1"]
    start += ["--env", "REPLICA=a,b", "--rounds", ROUNDS, "-o", run]

    for kill in range(KILLS):
        words = map(str, ["--resume", run] if kill else start)
        number = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT][kill % 3]
        command = [sys.executable, "-m", "forkctl", "run", *words]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            assert any("Measuring" in line for line in process.stderr)
            let_run(run, draw.uniform(0, 0.3), most=len(kept) + 3)
            process.send_signal(number)
            message = process.stderr.read()
        assert process.returncode == (-number if number == signal.SIGKILL else 130), message
        assert number == signal.SIGKILL or ("--resume" in message and "Traceback" not in message)
        until(lambda: not survivors(model))

        now = {(m.round, m.cell): m.started for m in load_run(run).measurements}
        assert kept.items() <= now.items()
        kept = now
        if kill % 5 == 0:
            cells = json.loads(forkctl("report", run, "--format", "json").stdout)["cells"]
            assert sum(len(cell["samples"]) for cell in cells) == len(kept)

    forkctl("run", "--resume", run, cwd=tmp_path)
    measurements = load_run(run).measurements
    assert [(m.round, m.cell) for m in measurements] == [
        (r, cell) for r in range(ROUNDS) for cell in ("c1", "c2")
    ]
    assert all(m.sample for m in measurements)
    assert kept.items() <= {(m.round, m.cell): m.started for m in measurements}.items()
