"""The steps for runs of small nodes, latent attention and Mamba-2: their plans here, and their kernels on a GPU."""

import functools
import os
import shutil
import subprocess

import pytest

from tests.patches.serving import FORCED, PLACEMENT, fast_paths, on_gpu, operations_passed
from tests.real import greedy, serve

pytestmark = pytest.mark.slow

SMALL = {
    "attention.q_lora_rank": 256,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}
SANITIZER = ("compute-sanitizer", "--error-exitcode", "1")


@pytest.fixture(scope="module")
def family(shrunk):
    return functools.partial(shrunk, layers=3, small=SMALL)


@pytest.fixture(scope="module")
def launches(plan_harness, family):
    """What would be launched for a step that follows a prompt."""

    def run(name, tokens=1, cache="f16", **env):
        command = [plan_harness, family(name), cache, "9", str(tokens)]
        plans = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, env=os.environ | env)
        assert "stale" not in plans
        return plans.splitlines()[1]

    return run


def test_row_programs_compute_what_their_nodes_do(compile_harness):
    harness = compile_harness(
        "rows_harness", "-w", "-Itests", "-Iggml/src", "-Iggml/src/ggml-cuda", "-lggml-cpu"
    )
    *wrong, counts = subprocess.check_output([harness, "2000"], text=True).splitlines()
    nodes, launches = map(int, counts.split())
    assert wrong == [] and launches < nodes / 3


def test_no_small_node_of_gemmas_inputs_for_each_layer_is_left(launches):
    small = {"RMS_NORM", "MUL", "ADD", "SCALE", "TANH", "ROPE", "copy"}
    assert small & set(launches("gemma4-e4b").split()) == set()
    assert "RMS_NORM MUL ADD" in launches("gemma4-e4b", GGML_CUDA_STREAM_ROWS="0")


def test_gemmas_steps_are_prepared_and_each_layer_still_sees_the_token(builds, family, tmp_path):
    def talk(env):
        with serve(builds[0], family("gemma4-e4b"), tmp_path, "-c", 1024, *PLACEMENT, env=env) as (
            client,
            server,
        ):
            return greedy(client, "Once", 60, temperature=2.0, seed=3), dict(fast_paths(server.log))

    (prepared, said), (plain, _) = talk(FORCED), talk({"LLAMA_SERVER_PREPARE": "0"})
    assert prepared == plain and len(set(plain)) > 10
    assert (said["prepare-ahead"], said["run-ahead"]) == (
        "on",
        "off (the host looks up an embedding for each layer)",
    )


def test_row_programs_leave_the_nodes_around_products_of_many_tokens_alone(launches):
    assert "rows" in launches("gemma4-e4b", 4) and "rows" not in launches("gemma4-e4b", 8)


@pytest.mark.parametrize("tokens", [1, 3])
def test_latent_attention_is_three_launches(launches, tokens):
    assert launches("glm47-flash", tokens).count("products products heads latent heads products") == 3


def test_a_quantised_latent_cache_keeps_the_products_of_the_heads(launches):
    step = launches("glm47-flash", cache="q8_0")
    assert "latent" not in step and step.count("heads") == 6


def test_mamba_is_one_launch_for_one_token(launches):
    assert launches("nemotron-30b-a3b").count("products mamba products") == 1
    assert launches("nemotron-30b-a3b", 2).count("SSM_SCAN") == 1


@on_gpu
@pytest.mark.parametrize(
    "env", [{}, {"GGML_CUDA_STREAM_PORTABLE": "1", "GGML_CUDA_STREAM_SMS": "20"}], ids=["default", "portable"]
)
def test_the_kernels_agree_with_the_cpu_and_stay_in_their_memory(builds, env):
    prefix = SANITIZER if shutil.which(SANITIZER[0]) else ()
    assert (
        operations_passed(builds[0], "STEP_ROWS,STEP_LATENT,STEP_MAMBA", "-j", "4", prefix=prefix, env=env)
        > 150
    )


@on_gpu
@pytest.mark.parametrize(
    ("name", "path"), [("glm47-flash", "decode-attention"), ("nemotron-30b-a3b", "fused-mamba")]
)
def test_a_seed_repeats_at_any_padding_and_the_log_names_the_path(builds, family, tmp_path, name, path):
    texts = []
    for env in ({}, {"LLAMA_KV_PAD_MIN": "1024", "GGML_CUDA_PDL": "0"}):
        with serve(builds[0], family(name), tmp_path, "-c", 4096, *PLACEMENT, env=env) as (client, server):
            texts.append(greedy(client, "Once", 700, temperature=0.8, seed=3))
            assert dict(fast_paths(server.log))[path] == "on"
    assert texts[0] == texts[1] and len(set(texts[0])) > 100
