"""`doctor MODEL`, on real llama.cpp and on builds with a fault that one switch turns off."""

import json
import platform
import random
import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forkctl.fork import Fork
from forkctl.host import gpu
from forkctl.measure.drivers.server import fast_paths
from forkctl.measure.target import Target
from forkctl.runs.record import FastPath
from forkctl.studies.doctor import exam, page, settings, switches, workflow
from forkctl.studies.doctor.workflow import doctor
from forkctl.studies.serve.workflow import Request, dry_run, prepare
from tests.real import ROOT
from tests.studies.serve.test_command import H200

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


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("GGML_CUDA_BATCH=0", "Unset GGML_CUDA_BATCH."),
        ("GGML_CUDA_BATCH=1 tries these", "with GGML_CUDA_BATCH=1"),
        ("GGML_CUDA_DISABLE_FUSION or GGML_CUDA_GRAPH_OPT is set", "Go without GGML_CUDA_DISABLE_FUSION or"),
        ("--backend-sampling is set", "Go without --backend-sampling"),
        ("from Ampere on, and GGML_CUDA_FA_DECODE must not be 0", "Unset GGML_CUDA_FA_DECODE"),
        ("and LLAMA_KV_PAD_MIN unset or above 256", "Unset LLAMA_KV_PAD_MIN"),
        ("this build has GGML_CUDA_FORCE_CUBLAS", "Build without GGML_CUDA_FORCE_CUBLAS"),
        ("they need a build with CUDA 12.4 or later", "later toolkit"),
        ("they need an NVIDIA GPU from Ampere on", "Ampere"),
        ("flash attention is off", "-fa on"),
        ("it needs a cache in f16, q8_0 or q4_0", "-ctk"),
        ("it needs prepare-ahead", "that on first"),
        ("a draft model works between the steps", "--spec-type none"),
        ("not all layers are on one GPU", "one GPU"),
        ("no product so far had a type, a shape", "Q4_K_M"),
        ("a recurrent state needs device-checkpoints", "that on first"),
        ("it needs fused-delta-net, and each state on one GPU", "one GPU"),
        ("too little of the GPU's memory is free", "smaller -c"),
        ("a checkpoint holds more than a recurrent state", "No flag"),
        ("the GPU reads its inputs in host memory", "No flag"),
    ],
)
def test_each_reason_that_the_patches_log_has_its_remedy(reason, remedy):
    assert any(reason.encode() in file.read_bytes() for file in ROOT.glob("patches/**/*.*") if file.is_file())
    assert remedy in page.remedy(FastPath(name="path", on=False, reason=reason))


def test_the_streams_fill_the_slots():
    assert [[work.streams for work in exam.works_for(n)] for n in (None, 1, 16)] == [
        [1, 1, 4],
        [1, 1],
        [1, 1, 16],
    ]


@pytest.mark.slow
def test_it_examines_what_variables_and_config_ini_set(cpu_build, small_gguf, tmp_path, monkeypatch):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\nctk = q4_1\nkv-offload = false\napi-key = sesame\n")
    given = {"XDG_CONFIG_HOME": str(tmp_path), "LLAMA_API_KEY": "sesame", "LLAMA_ARG_PORT": "1"}
    given |= {"LLAMA_ARG_N_PARALLEL": "2", "LLAMA_ARG_NO_REPACK": "1", "LLAMA_GRAPH_REUSE_DISABLE": "1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    typed = ["-t", "1", "-lv", "1", "--hf_token", "sesame"]
    server = prepare(Request(str(small_gguf), typed, build=str(cpu_build.bin_dir)), with_ui=False)

    flags = settings.flags(server, Target(cpu_build), typed)
    assert shlex.join(flags) == "-ctk q4_1 --no-kv-offload -np 2 --no-repack -t 1"
    assert settings.variables(server, Target(cpu_build), DECLARED) == {"LLAMA_GRAPH_REUSE_DISABLE": "1"}


@pytest.mark.parametrize(
    ("free", "typed", "added"),
    [
        ([1e9], "", ""),
        ([1e9], "-c 200000", "--fit on"),
        ([1e3], "", "--fit on"),
        ([1e3], "-ngl 1", ""),
        ([1e9, 1e9], "", "-sm layer"),
        ([1e9, 1e9], "-dev CUDA1", ""),
        ([], "", "--device none"),
    ],
)
def test_it_places_the_model_as_a_server_would(faulty_build, small_gguf, monkeypatch, free, typed, added):
    server = prepare(Request(str(small_gguf), ("-t", "1"), build=str(faulty_build)), with_ui=False)
    target = Target(replace(server.build, record=SimpleNamespace(toolchain={"cuda": "13.0"}, foreign=False)))
    monkeypatch.setattr(gpu, "devices", lambda: [replace(H200, memory_bytes=size) for size in free])
    monkeypatch.setattr(gpu.Device, "free_memory", lambda card: card.memory_bytes)
    assert settings.flags(server, target, typed.split()) == f"{typed} {added}".split()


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
    assert [row["name"] for row in report["metrics"]] == [work.name for work in exam.works_for(None)]
    assert ran.returncode == bool(report["cure"])  # a busy machine may make it slower
    for private in ("acme", "sesame", str(tmp_path), str(cpu_build.bin_dir), f" {platform.node()}"):
        assert private not in report["markdown"]
    assert "Flags: -t 1 --reverse-prompt ..." in report["markdown"].replace("\\", "")
    assert [file.name for file in tmp_path.iterdir()] == ["acme-internal.gguf"]


@pytest.mark.slow
def test_a_wrong_kernel_is_found_and_serve_turns_it_off(cpu_build, small_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "works_for", lambda _: exam.works_for(1)[1:])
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
def test_a_slow_kernel_is_timed_again_before_it_is_turned_off(faulty_build, small_gguf, tmp_path):
    build = wrap(tmp_path / "bin", "llama-server", faulty_build / "llama-server", "export MS=1.25")
    wrap(tmp_path / "bin", "llama-perplexity", "false", "true")
    report = json.loads(doctor(Request(str(small_gguf), ("-np", "1"), build=build), "json").text)
    assert (
        report["cure"] == {"GGML_CUDA_STREAM": "0"}
        and "slower here for one stream (-20.0%)" in report["conclusion"]
    )


@pytest.mark.slow
def test_a_model_that_loads_slowly_gets_one_round(faulty_build, small_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(exam, "_FIRST_SECONDS", 0.001)
    build = wrap(tmp_path / "bin", "llama-server", faulty_build / "llama-server", "export MS=0.5")
    wrap(tmp_path / "bin", "llama-perplexity", "false", "true")
    report = json.loads(doctor(Request(str(small_gguf), ("-np", "1"), build=build), "json").text)
    assert "in 1 round it was faster for one stream (+100.0%)" in report["conclusion"]
    assert [row["low"] for row in report["metrics"]] == [None, None]
