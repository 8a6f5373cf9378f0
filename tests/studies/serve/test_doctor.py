"""`doctor MODEL`, on real llama.cpp and on builds with a fault that one switch turns off."""

import json
import platform
import random
import re
import shlex
import shutil

import pytest

from forkctl.fork import Fork
from forkctl.measure.drivers.server import fast_paths
from forkctl.studies.doctor import exam, switches
from forkctl.studies.doctor.workflow import doctor
from forkctl.studies.serve.workflow import Request, dry_run
from tests.real import ROOT

DECLARED = Fork.load(ROOT).variables
OFF = switches.all_off(DECLARED, DECLARED)


def wrap(folder, name, program, fault):
    """The fault is some shell, which runs unless GGML_CUDA_STREAM is 0. The names after it pass for those it reads."""
    folder.mkdir(exist_ok=True)
    script = f'#!/bin/sh\n[ "$GGML_CUDA_STREAM" = 0 ] || {fault}\nexec {program} "$@"\n'
    (folder / name).write_text(script + "\n" * 200 + "".join(f"{variable}\0" for variable in OFF))
    (folder / name).chmod(0o755)
    return str(folder)


def test_doctor_knows_every_documented_switch():
    table = (ROOT / "docs/fork.md").read_text().partition("| Off with |")[2].partition("\n\n")[0]
    documented = set(re.findall(r"`(\w+=\w+)`", table))
    assert documented and documented <= {f"{name}={value}" for name, value in OFF.items()}


def test_the_cure_is_the_fewest_switches_and_takes_few_trials():
    draw = random.Random(1)
    for _ in range(200):
        culprits, trials = set(draw.sample(list(OFF), draw.choice([1, 1, 2, 3]))), []
        found = switches.fewest(OFF, lambda trial: trials.append(trial) or culprits <= trial.keys())  # noqa: B023
        assert found == {name: OFF[name] for name in culprits}
        assert len(trials) <= 2 * len(culprits) * len(OFF).bit_length()


def test_the_last_word_of_the_log_on_each_path_counts():
    log = "1.0 I srv init: fast path run-ahead: on\nfast path fused steps: on\r\n"
    log += "2.0 I srv step: fast path run-ahead: off (a sampler (DRY) is in the way)\n"
    found = [(path.name, path.on, path.reason) for path in fast_paths(log)]
    assert found == [("run-ahead", False, "a sampler (DRY) is in the way"), ("fused steps", True, None)]


@pytest.mark.slow
def test_a_sound_fork_and_a_block_with_nothing_private(forkctl, cpu_build, small_gguf, tmp_path):
    model = shutil.copy(small_gguf, tmp_path / "acme-internal.gguf")
    flags = ["-t", "1", "--api-key", "sesame", "--port", "1", "--reverse-prompt", "acme"]
    ran = forkctl(
        "doctor",
        model,
        "--build",
        cpu_build.bin_dir,
        "--format",
        "json",
        "--",
        *flags,
        cwd=tmp_path,
        status=None,
    )
    report = json.loads(ran.stdout)

    paths = {path["name"]: path for path in report["fast_paths"]}
    assert paths["sampling-shortlist"]["on"] and "CUDA build" in paths["server-overlap"]["remedy"]
    assert (report["fault"], report["quality"]["verdict"]) == (None, "identical")
    assert [row["name"] for row in report["metrics"]] == [work.name for work in exam.WORKS]
    assert ran.returncode == bool(report["cure"])  # a busy machine may make it slower
    for private in ("acme", "sesame", str(tmp_path), str(cpu_build.bin_dir), f" {platform.node()}"):
        assert private not in report["markdown"]
    assert "Flags: -t 1 --reverse-prompt ..." in report["markdown"].replace("\\", "")
    assert [file.name for file in tmp_path.iterdir()] == ["acme-internal.gguf"]


@pytest.mark.slow
def test_a_wrong_kernel_is_found_and_serve_turns_it_off(cpu_build, small_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(exam, "WORKS", exam.WORKS[1:2])
    monkeypatch.setattr(exam, "_FIRST_ROUNDS", 1)
    monkeypatch.setattr(exam, "_CONTEXTS", (32,))
    request = Request(str(small_gguf), ("-t", "1"), build=str(tmp_path / "bin"))

    def examined(fault):
        for name in ("llama-server", "llama-perplexity"):
            wrap(tmp_path / "bin", name, cpu_build.program(name), fault)
        return doctor(request, "table")

    answer = examined('set -- "$@" --override-kv llama.attention.layer_norm_rms_epsilon=float:100')
    assert (
        "The fork is wrong here" in answer.problems[0]
        and " GGML_CUDA_STREAM=0 cures that" in answer.problems[0]
    )
    assert "GGML_CUDA_STREAM=0" in shlex.split(dry_run(request))
    monkeypatch.setattr(exam, "_SLOWER", 0)
    assert not examined("true").problems and "GGML_CUDA_STREAM" not in dry_run(request)


@pytest.mark.slow
def test_a_slow_kernel_is_timed_again_before_it_is_turned_off(
    faulty_build, small_gguf, tmp_path, monkeypatch
):
    monkeypatch.setattr(exam, "WORKS", exam.WORKS[:2])
    build = wrap(tmp_path / "bin", "llama-server", faulty_build / "llama-server", "export MS=1.25")
    wrap(tmp_path / "bin", "llama-perplexity", "false", "true")
    report = json.loads(doctor(Request(str(small_gguf), build=build), "json").text)
    assert (
        report["cure"] == {"GGML_CUDA_STREAM": "0"}
        and "slower here for one stream (-20.0%)" in report["conclusion"]
    )
