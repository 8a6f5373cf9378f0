"""Against a real Slurm, such as the one that .ci/slurm starts."""

import shutil
import subprocess
import sys
import time

import pytest

from forkctl.runs.folder import load_run

pytestmark = pytest.mark.slow


@pytest.fixture
def words(cpu_build, tiny_model, tmp_path):
    if (
        not shutil.which("sinfo")
        or subprocess.run(["timeout", "10", "sinfo"], capture_output=True).returncode
    ):
        pytest.skip("there is no Slurm here")
    matrix = ["--build", cpu_build.bin_dir, "--model", tiny_model, "--generate", 64, "--args=-t 1"]
    return [
        "run",
        *matrix,
        "--env",
        "LLAMA_KV_PAD_MIN=256,512",
        "--rounds",
        2,
        "-o",
        tmp_path / "run",
        "--slurm",
    ]


def test_a_lost_job_is_resumed(forkctl, words, tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "forkctl", *map(str, words), "--slurm-time", "10m"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while len(jobs := sorted(run.glob("slurm/*_submitted.pkl"))) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        subprocess.run(["scancel", jobs[-1].name.partition("_")[0]], check=True)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 1
    before = load_run(run).measurements
    assert len(before) == 2

    assert "with --slurm" in forkctl("run", "--resume", run, cwd=tmp_path, status=2).stderr
    result = forkctl("run", "--resume", run, "--slurm", cwd=tmp_path)

    after = load_run(run)
    assert [(m.round, m.cell) for m in after.measurements if m.sample] == [
        (r, c) for r in (0, 1) for c in ("c1", "c2")
    ]
    assert {m.started for m in before} < {m.started for m in after.measurements}
    assert len({m.sitting for m in after.measurements}) == len(after.outputs) == 2
    assert "Slurm" in result.stdout


def test_a_refused_job_says_why(forkctl, words, tmp_path):
    assert "partition" in forkctl(*words, "--slurm-partition", "nowhere", cwd=tmp_path, status=1).stderr
