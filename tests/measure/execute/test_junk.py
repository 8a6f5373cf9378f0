"""Whatever a child prints or answers, it costs that cell and no more."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from forkctl.errors import InputError
from forkctl.measure import child
from forkctl.measure.execute import lanes, schedule
from forkctl.measure.fill import new_folder
from forkctl.measure.order import Order
from forkctl.runs import outcome
from forkctl.runs.folder import load_run
from forkctl.stats.summary import summarize
from forkctl.studies import pages

BELL = "\x1b]0;title\x07"


@pytest.fixture
def words(faulty_build, small_gguf):
    return ["run", "--build", faulty_build, "--model", small_gguf, "--generate", 8, "--prompt", 0]


@pytest.mark.parametrize(
    ("part", "content"),
    [
        ("EVENT", {"tokens_predicted": 10**20}),
        ("EVENT", {"tokens_predicted": 10**6}),
        ("EVENT", {"tokens": 5}),
        ("EVENT", {"error": {"message": f"half \ud83d {BELL}"}}),
        ("TIMINGS", {"predicted_ms": float("nan")}),
        ("TIMINGS", {"predicted_ms": 1e-300}),
        ("TIMINGS", {"predicted_ms": 1e300}),
        ("TIMINGS", {"predicted_ms": 10**400}),
        ("TIMINGS", {"predicted_ms": -8}),
        ("TIMINGS", {"draft_n": 1, "draft_n_accepted": 9}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_an_impossible_answer_is_no_measurement(faulty_run, part, content):
    folder = faulty_run(env={part: [None, json.dumps(content)]})
    schedule.measure(folder, [lanes.Lane()])
    good, bad = folder.read().measurements
    assert good.sample and not bad.sample and bad.failure.isprintable()
    assert outcome.failures(folder.read())[0].startswith("These cells failed: c2.")
    assert json.loads(pages.render(summarize(folder.read()), "json"))["cells"][1]["status"] == "failed"


def test_junk_in_the_output_check_fails_its_cell(faulty_run):
    answers = [None, "[]", '{"tokens": [1], "content": "\\ud83d"}', '{"tokens": {}, "content": 1}']
    folder = faulty_run(env={"ANSWER": answers}, check_output="yes")
    schedule.measure(folder, [lanes.Lane()])
    schedule.check_outputs(folder, lanes.Lane())
    assert [output.failed for output in folder.read().outputs.values()] == [False, True, True, True]
    assert "c2 (in the output check)" in outcome.failures(folder.read())[0]


def test_a_help_text_without_end_is_cut_off():
    assert child.answer([shutil.which("yes"), "--", "--model"], {}, timeout=60) == ""
    assert child.answer(["/bin/sh", "-c", "echo usage; exit 1"], {}, timeout=60) == "usage\n"


@pytest.mark.slow
@pytest.mark.parametrize(("rounds", "gate"), [(2, []), (6, ["--fail-if-slower", 3])])
def test_a_cell_that_worked_once_and_then_crashed_fails_the_run(forkctl, words, tmp_path, rounds, gate):
    env = ["--env", "FAULT=null,once", "--env", f"MARK={tmp_path / 'mark'}"]
    result = forkctl(*words, *env, "--rounds", rounds, *gate, cwd=tmp_path, status=1)
    assert f"c2 ({min(rounds, 3) - 1} of {min(rounds, 3)} times)" in result.stderr
    assert "could still show a gain" not in result.stdout


@pytest.mark.slow
def test_no_control_character_reaches_the_terminal(forkctl, words, tmp_path):
    results = [
        forkctl(*words, "--env", f"NOTE=a,{BELL}", "--dry-run", cwd=tmp_path),
        forkctl(*words, "--env", f"NOTE=a,{BELL}", "--rounds", 1, "-o", f"run{BELL}", cwd=tmp_path),
        forkctl("report", f"run{BELL}", "--format", "llama-bench", cwd=tmp_path),
        forkctl(*words, "--model", f"{BELL}.gguf", cwd=tmp_path, status=2),
    ]
    for result in results:
        assert "\x07" not in result.stdout + result.stderr and "\\x07" in result.stdout + result.stderr


@pytest.mark.slow
def test_a_measurement_is_taken_again_after_a_pause(words, tmp_path):
    mark, run = tmp_path / "mark", tmp_path / "run"
    # The server's second start fails, which shows both that there was one and that the first is not kept.
    more = ["--env", "FAULT=once", "--env", f"MARK={mark}", "--env", "PAUSE=0.2", "--rounds", 1, "-o", run]
    command = [sys.executable, "-m", "forkctl", *map(str, [*words, *more])]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while not mark.exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
    assert ["GGML_ASSERT(first)" in m.failure for m in load_run(run).measurements] == [True]


def test_a_path_that_is_not_utf8_is_refused(faulty_run, small_gguf, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    shutil.copy(small_gguf, folder)
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(InputError, match="is not UTF-8"):
        faulty_run(model=str(tmp_path / "link" / small_gguf.name))


def test_runs_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "noon")
    with new_folder(Order(), "run") as first, new_folder(Order(), "run") as second:
        assert [first.name, second.name] == ["noon-run", "noon-run-1"]


@pytest.mark.slow
def test_a_refused_run_leaves_no_folder(forkctl, words, tmp_path):
    forkctl(*words, "--env", "LLAMA_NONE=1", cwd=tmp_path, status=2)
    assert not (tmp_path / "results").exists()
