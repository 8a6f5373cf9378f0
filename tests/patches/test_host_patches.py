"""The host patches: when each applies, what the log says of it, and that a wasted step leaves no trace."""

import functools
import os
import subprocess
import sys

import pytest

from tests.patches.serving import FORCED, GPU_BUILDS, PLACEMENT, Talk, fast_paths, on_gpu, text_of
from tests.real import ROOT, serve

pytestmark = pytest.mark.slow

SWITCHES = {
    "sampling-shortlist": "LLAMA_SAMPLING_SHORTLIST",
    "server-overlap": "LLAMA_SERVER_OVERLAP",
    "queue-inputs": "GGML_SCHED_QUEUE_INPUTS",
    "prepare-ahead": "LLAMA_SERVER_PREPARE",
    "run-ahead": "LLAMA_SERVER_RUN_AHEAD",
    "draft-ahead": "LLAMA_SERVER_DRAFT_AHEAD",
}
ALL_OFF = dict.fromkeys(SWITCHES.values(), "0")


def test_the_shortlist_samples_as_the_whole_vocabulary_would(compile_harness, tiny_model):
    taken, with_dry, longest, settled, deviation = subprocess.check_output(
        [compile_harness("shortlist_harness"), tiny_model]
    ).split()
    assert int(taken) > 400 and int(with_dry) > 150 and int(longest) < 600
    assert 150 < int(settled) < int(taken)
    assert float(deviation) < 4


@pytest.mark.parametrize(
    ("step", "steps_between", "idle", "state_copy", "launched"),
    [
        (1500, 200, 0, 0, True),
        (1500, 5, 0, 0, False),
        (1500, 5, 9000, 0, True),  # the wasted step is over before anybody waits for it
        (500, 10, 0, 0, True),
        (8000, 40, 0, 0, False),
        (20_000, 5000, 0, 0, False),
        (3000, 200, 0, 40, True),
        (3000, 200, 0, 95, False),
        (6000, 5000, 9000, 130, False),
    ],
)
def test_steps_run_ahead_only_while_that_pays(
    compile_harness, step, steps_between, idle, state_copy, launched
):
    command = [compile_harness("balance_harness"), *map(str, (step, steps_between, idle, state_copy))]
    assert int(subprocess.check_output(command)) == pytest.approx(100 * launched, abs=2)


@pytest.mark.parametrize(("model", "caches"), [("tiny_model", 1), ("sliding_model", 2)])
def test_a_discarded_step_leaves_every_slots_place_in_the_cache(compile_harness, request, model, caches):
    command = [compile_harness("heads_harness", "-fno-access-control"), request.getfixturevalue(model)]
    before, after = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()
    assert after == before and before.split()[1::2] == ["31"] * caches


def mixed_conversation(talk):
    first = talk.all(n_predict=300, temperature=0)
    options = [{}, {"presence_penalty": 1.5, "repeat_last_n": 512}, {"logit_bias": [[4000, 7.0]]}]
    return [first, talk.all(stop=[text_of(first[20:23])], temperature=0), *(talk.all(**o) for o in options)]


@pytest.fixture(scope="module")
def without_host_patches(builds, tmp_path_factory):
    """Holds a conversation with stock. On a GPU the fork's kernels round otherwise, so there it is the fork."""

    @functools.cache
    def hold(model, conversation, *args):
        build, folder = builds[0 if GPU_BUILDS else 1], tmp_path_factory.mktemp("reference")
        with serve(build, model, folder, *PLACEMENT, *args, env=ALL_OFF) as (_, server):
            return conversation(Talk(server))

    return hold


@pytest.mark.parametrize("off", [None, *SWITCHES])
def test_the_defaults_and_each_off_switch(builds, without_host_patches, tiny_model, tmp_path, off):
    env = FORCED | {SWITCHES[off]: "0"} if off else {}
    with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, env=env) as (_, server):
        assert mixed_conversation(Talk(server)) == without_host_patches(
            tiny_model, mixed_conversation, "-c", 512
        )
        said = fast_paths(server.log)[: len(SWITCHES)]  # the kernels follow
    assert [name for name, _ in said] == list(SWITCHES)
    if GPU_BUILDS and not off:
        assert {state for _, state in said} == {"on"}
    elif not off:
        assert dict(said)["server-overlap"] == "off (there is no GPU)"
    elif GPU_BUILDS or off != "queue-inputs":
        assert dict(said)[off] == f"off ({SWITCHES[off]}=0)"


@pytest.mark.parametrize(
    ("args", "env", "reason"),
    [
        (("--backend-sampling",), {}, "--backend-sampling is set"),
        (("--embeddings",), {}, "a step puts out more than logits"),
        ((), {"LLAMA_GRAPH_REUSE_DISABLE": "1"}, "graphs are not reused"),
    ],
)
def test_the_log_says_why_steps_are_not_prepared(builds, tiny_model, tmp_path, args, env, reason):
    with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, *args, env=FORCED | env) as (
        _,
        server,
    ):
        said = dict(fast_paths(server.log))
    assert (said["prepare-ahead"], said["run-ahead"]) == (f"off ({reason})", "off (it needs prepare-ahead)")


def test_a_race_gives_a_seed_the_same_tokens_however_the_steps_run(builds, tiny_model, tmp_path):
    def texts(env):
        with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, env=env) as (_, server):
            options = [
                {"seed": 1},
                {"seed": 2},
                {"top_p": 1, "min_p": 0.01},
                {"min_p": 0, "repeat_penalty": 1.2},
            ]
            return [text_of(Talk(server).all(top_k=0, n_predict=80, **more)) for more in options]

    raced = texts(FORCED)
    assert raced == texts({"LLAMA_SERVER_OVERLAP": "0"})
    assert len({*raced, *texts({"LLAMA_SAMPLING_RACE": "0"})}) == 8


def stops_and_wrong_guesses(talk):
    """Goes around a window's ring of 256 cells, wastes a step there at a stop, and goes on with wrong guesses."""
    options = {"temperature": 0, "n_predict": 330, "n_probs": 2, "repeat_penalty": 9, "repeat_last_n": 512}
    whole = talk.all(prompt=[300, 301], **options)
    first = talk.all(prompt=[300, 301], stop=[text_of(whole[300:304])], cache_prompt=False, **options)
    tokens = [token for event in first for token in event["tokens"]]
    options |= {"n_predict": 80, "grammar": "root ::= [a-m ]{999}", "ignore_eos": False}
    return [whole, first, talk.all(prompt=[300, 301, *tokens, 302], **options)]


@pytest.mark.parametrize(
    "name", ["gemma3-4b", "gpt-oss-20b", "gemma4-26b-a4b", "qwen35-9b", "qwen36-35b-a3b"]
)
def test_windows_and_states_take_a_step_back(builds, without_host_patches, shrunk, tmp_path, name):
    model, args = shrunk(name), ("-c", 1024, "-ub", 32, "-np", 1)
    with serve(builds[0], model, tmp_path, *PLACEMENT, *args, "-lv", 5, env=FORCED) as (_, server):
        _, first, second = answers = stops_and_wrong_guesses(talk := Talk(server))
        right, wrong = (talk.debug_log().count(f"guess_is_right: {word}") for word in ("yes", "no"))
    assert answers == without_host_patches(model, stops_and_wrong_guesses, *args)
    assert first[-1]["stop_type"] == "word" and second[-1]["cache_n"] > 290
    assert right > 600 and wrong > 0


def test_latent_attention_runs_ahead_in_the_default_slots(builds, without_host_patches, shrunk, tmp_path):
    model, args = shrunk("glm47-flash"), ("-c", 1024, "-ub", 32)
    with serve(builds[0], model, tmp_path, *PLACEMENT, *args, "-lv", 5, env=FORCED) as (_, server):
        answers = stops_and_wrong_guesses(talk := Talk(server))
        assert talk.debug_log().count("guess_is_right: yes") > 600
    assert answers == without_host_patches(model, stops_and_wrong_guesses, *args)


@pytest.mark.parametrize("flags", ["", "--spec-type ngram-simple --spec-ngram-simple-size-n 2"])
def test_the_soak_passes_with_every_step_run_ahead(builds, tiny_model, flags):
    script = [
        sys.executable,
        ROOT / "scripts/soak_server.py",
        "--build",
        builds[0].program("llama-server").parent,
    ]
    script += ["--model", tiny_model, "--seconds", "6", "--slack", "200", "--", "-t", "1", *flags.split()]
    assert "stopped by limit" in subprocess.check_output(script, env=os.environ | FORCED, text=True)


@on_gpu
def test_the_gpu_guesses_what_the_samplers_pick(builds, compile_harness):
    harness, folder = compile_harness("guess_harness"), builds[0].program("llama-server").parent
    guesses, wrong = map(int, subprocess.check_output([harness, folder]).split())
    assert guesses > 500 and wrong <= 3
