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


def test_a_job_asks_for_what_was_given_and_for_cpus_to_spare(forkctl, words, tmp_path):
    run = tmp_path / "it's a #run"
    given = [
        "--slurm-account",
        "lab",
        "--slurm-qos",
        "normal",
        "--slurm-mem",
        "1 GB",
        "--slurm-option",
        "comment=a b",
    ]
    # A filter of the user's own must not make the jobs look finished.
    forkctl(*words, *given, "--budget", "0.001s", "-o", run, cwd=tmp_path, env={"SQUEUE_STATES": "FAILED"})
    script = min(run.glob("slurm/*_submission.sh"))
    assert "wckey" not in script.read_text() and "--qos=normal" in script.read_text()
    job = subprocess.run(
        ["scontrol", "show", "job", script.name.partition("_")[0]], capture_output=True, text=True, check=True
    ).stdout
    assert [
        word for word in ("Account=lab", "CPUs/Task=4", "MinMemoryNode=1G", "Comment=a b") if word not in job
    ] == []
    assert len(load_run(run).outputs) == 2


def test_a_job_that_can_never_start_is_not_waited_for(forkctl, words, tmp_path):
    error = forkctl(*words, "--slurm-time", "2h", cwd=tmp_path, status=1).stderr
    # Slurm says PartitionConfig until its scheduler has looked at the job, and then PartitionTimeLimit.
    assert "its reason is PartitionConfig." in error or "its reason is PartitionTimeLimit." in error
    assert subprocess.run(["squeue", "--noheader", "--states=PENDING"], capture_output=True).stdout == b""


def test_a_refused_job_says_why(forkctl, words, tmp_path):
    assert "partition" in forkctl(*words, "--slurm-partition", "nowhere", cwd=tmp_path, status=1).stderr
