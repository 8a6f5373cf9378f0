"""`forkctl tune` on real llama.cpp. It asserts no speed."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.folder import load_run
from forkctl.studies.tune import record as stored
from forkctl.studies.tune.need import Need
from forkctl.studies.tune.plan import Request
from tests.real import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache")]


@pytest.fixture
def space(stock_build, tiny_model):
    def plan(need=None, context=None, only=(), without=(), **keys):
        keys = {"build": str(stock_build.bin_dir), "model": str(tiny_model), "generate": 16} | keys
        experiment = Experiment(matrix.load(None, keys, on_gpu=False), None)
        tuning = Request(experiment, need or Need(), context, only, without).plan()
        return {dimension.name: dimension.choices[1:] for dimension in tuning.space}

    return plan


def test_the_space_follows_the_workload_and_the_model(space, real_model):
    plain = space()
    assert {"micro-batch", "attention", "slots", "sampling"} <= plain.keys()
    assert not {"cache", "speculation", "offload"} & plain.keys()
    assert "speculation" not in space(prompts="chat") | space(model=str(real_model))
    assert "--spec-type ngram-mod" in [
        c.label for c in space(prompts="chat", model=str(real_model))["speculation"]
    ]
    assert all(choice.lossy for choice in space(Need(allow_loss=True))["cache"])
    assert "-ub 2048" in [choice.label for choice in space(prompt=2000)["micro-batch"]]


def test_the_user_fixes_adds_and_removes_dimensions(space):
    found = space(args="--flash-attn on", flags={"ubatch-size": [32, 64], "np": 2}, without=["bs"])
    assert not {"attention", "micro-batch", "slots", "sampling"} & found.keys()
    assert [(c.label, c.lossy) for c in found["ubatch-size"]] == [
        ("--ubatch-size 32", 0),
        ("--ubatch-size 64", 0),
    ]
    assert "attention" not in space(env={"LLAMA_ARG_FLASH_ATTN": "on"})
    assert list(space(only=["slots"])) == ["slots"]


def test_declared_variables_are_searched_as_their_declaration_says(cpu_build, tiny_model, tmp_path):
    shutil.copy(ROOT / "fork.yaml", tmp_path)
    text = (tmp_path / "fork.yaml").read_text()
    (tmp_path / "fork.yaml").write_text(
        text.replace("LLAMA_SAMPLING_RACE: {", "LLAMA_SAMPLING_RACE: {lossy: yes, ")
    )

    def lossy(need, **keys):
        keys |= {"build": str(cpu_build.bin_dir), "model": str(tiny_model), "generate": 16}
        experiment = Experiment(matrix.load(None, keys, on_gpu=False), Fork.load(tmp_path))
        return {
            each.name: each.choices[-1].lossy for each in Request(experiment, need, None, (), ()).plan().space
        }

    found = lossy(Need(allow_loss=True))
    assert (found["LLAMA_SAMPLING_RACE"], found["LLAMA_SAMPLING_SHORTLIST"]) == (True, False)
    assert "LLAMA_SERVER_RUN_AHEAD" not in found and "LLAMA_SAMPLING_RACE" not in lossy(Need())
    own = lossy(Need(allow_loss=True), env={"LLAMA_SAMPLING_RACE": [1, 0], "LLAMA_SERVER_RUN_AHEAD": [0, 1]})
    assert (own["LLAMA_SAMPLING_RACE"], own["LLAMA_SERVER_RUN_AHEAD"]) == (True, False)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"without": ["slot"]}, "no dimension `slot`"),
        ({"flags": {"fa": "off"}, "only": ["attention"]}, "Nothing is left to search"),
        ({"concurrency": [1, 2]}, "several values"),
        ({"context": 10**7}, "tokens of context"),
        ({"flags": {"rope-freq-base": [100, 200]}}, "can change the output"),
        ({"flags": {"spec-type": ["ngram-mod", "ngram-simple"]}}, "only on real text"),
        ({"need": Need(objective="energy")}, "only for a CUDA build"),
    ],
)
def test_a_search_that_cannot_work_is_refused(space, keys, said):
    with pytest.raises(InputError, match=said):
        space(**keys)


@pytest.fixture
def words(stock_build, tiny_model):
    workload = ["--generate", "8", "--prompt", "16", "--args=-t 1", "--context", "8k"]
    return ["tune", str(tiny_model), "--build", str(stock_build.bin_dir), *workload, "-o", "run"]


def test_a_killed_search_reports_resumes_and_prints_what_it_measured(forkctl, words, tmp_path):
    command = [sys.executable, "-m", "forkctl", *words, "--only", "attention,slots", "--budget", "25s"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while not ((before := stored.load(tmp_path / "run")) and before.leader):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert "unfinished" in forkctl("report", "run", cwd=tmp_path).stdout
    assert "tune --resume" in forkctl("run", "--resume", "run", cwd=tmp_path, status=2).stderr
    result = json.loads(forkctl("tune", "--resume", "run", "--format", "json", cwd=tmp_path).stdout)
    assert stored.load(tmp_path / "run").trials[: len(before.trials)] == before.trials
    assert result["confirmed"] and result["versus_baseline"]["low"] >= 1
    measured = [
        m for m in load_run(tmp_path / "run").measurements if m.cell == result["recommendations"][0]["cell"]
    ]
    assert list(measured[0].command[-len(result["args"]) :]) == result["args"] and "8192" in result["args"]
    assert "--cache-ram" in result["args"]
    assert load_run(tmp_path / "run/search").measurements
    assert "c = 8192" in forkctl("tune", "--resume", "run", "--format", "preset", cwd=tmp_path).stdout


def test_a_need_that_nothing_meets_fails_with_the_nearest_command(forkctl, words, tmp_path):
    options = ["--only", "slots", "--limit", "peak_ram=1MiB", "--budget", "6s"]
    said = forkctl(*words, *options, cwd=tmp_path, status=1).stderr
    assert "The nearest is" in said and "llama-server -m" in said
