import re

import pytest

from tests.patches.serving import PLACEMENT, STORY, on_gpu
from tests.real import greedy, serve

pytestmark = pytest.mark.slow


def pad(value):
    return {} if value is None else {"LLAMA_KV_PAD_MIN": str(value)}


def shape_changes(build, model, tmp_path, value, tokens, *args):
    """llama.cpp counts the steps that reused the graph of the step before."""
    with serve(build, model, tmp_path, "-c", 8448, "--no-warmup", *args, env=pad(value)) as (client, server):
        greedy(client, [300], tokens)
        return tokens - int(server.wait_for(r"graphs reused =\s+(\d+)\n")[1])


def test_default_slots_change_shape_16_times_less_often(cpu_build, tiny_model, tmp_path):
    # The first step builds a graph at either pad, and counts as a change.
    assert shape_changes(cpu_build, tiny_model, tmp_path, 256, 4096) == 16
    assert shape_changes(cpu_build, tiny_model, tmp_path, 4096, 4096) == 1


@pytest.mark.parametrize("args", [(), ("-np", 1), ("-np", 1, "-fa", "off")])
def test_a_step_that_is_no_power_of_two_holds(cpu_build, tiny_model, tmp_path, args):
    assert shape_changes(cpu_build, tiny_model, tmp_path, 768, 1540, *args) == 3


@pytest.mark.parametrize(
    ("value", "in_force", "warns"),
    [
        (None, 256, False),
        (768, 768, False),
        (1, 256, True),
        (1000, 1024, True),
        ("junk", 256, True),
        ("512x", 256, True),
        ("", 256, True),
        (0, 256, True),
        (-4096, 256, True),
        (1 << 32, 1 << 20, True),
        ("9" * 40, 1 << 20, True),
    ],
)
def test_the_value_in_force_is_logged(cpu_build, tiny_model, tmp_path, value, in_force, warns):
    with serve(cpu_build, tiny_model, tmp_path, "-c", 512, env=pad(value)) as (client, server):
        assert len(greedy(client, "hello", 8)) == 8
        assert re.findall(r"LLAMA_KV_PAD_MIN = (\d+)", server.log) == [str(in_force)]
        assert len(re.findall(r" W .*LLAMA_KV_PAD_MIN", server.log)) == warns


def test_at_upstreams_pad_the_output_is_upstreams(cpu_build, stock_build, tiny_model, tmp_path):
    outputs = []
    for build in (cpu_build, stock_build):
        with serve(build, tiny_model, tmp_path, "-c", 1024) as (client, _):
            outputs.append(greedy(client, "once upon a time", 300))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("args", [(), ("-np", 1)])
def test_sliding_window_and_small_caches_give_the_same_probabilities(
    cpu_build, sliding_model, tmp_path, args
):
    likeliest = {}
    for value in (256, 4096):
        with serve(cpu_build, sliding_model, tmp_path, "-c", 2048, "-ub", 64, *args, env=pad(value)) as (
            client,
            server,
        ):
            request = {
                "prompt": client.filler(1500, "window"),
                "n_predict": 1,
                "n_probs": 3,
                "temperature": 0,
            }
            step = client.post("/completion", request)["completion_probabilities"][0]
            likeliest[value] = {top["id"]: top["logprob"] for top in step["top_logprobs"]}
            assert min(map(int, re.findall(r"\(\s*(\d+) cells", server.log))) < 1500, (
                "the window never wrapped"
            )
    assert likeliest[4096] == pytest.approx(likeliest[256], abs=0.05)


@on_gpu
@pytest.mark.parametrize(
    ("args", "env", "step"),
    [
        ((), {}, 4096),
        (("-fa", "off"), {}, 256),
        (("-nkvo",), {}, 256),
        ((), {"GGML_CUDA_FA_DECODE": "0"}, 256),
        (("-fa", "off"), {"LLAMA_KV_PAD_MIN": "4096"}, 4096),
    ],
)
def test_the_pad_is_wide_only_where_it_is_free(builds, tiny_model, tmp_path, args, env, step):
    with serve(builds[0], tiny_model, tmp_path, "-c", 8192, *PLACEMENT, *args, env=env) as (_, server):
        assert f"LLAMA_KV_PAD_MIN = {step} " in server.log


@on_gpu
@pytest.mark.parametrize("args", [(), ("-np", 1)])
def test_the_decode_kernel_agrees_with_stock_and_ignores_the_pad(builds, tiny_model, tmp_path, args):
    def run(build, **env):
        env["GGML_CUDA_BATCH"] = "0"  # so that a prompt takes upstream's kernels
        with serve(build, tiny_model, tmp_path, "-c", 8192, *PLACEMENT, *args, env=env) as (client, _):
            request = {"prompt": client.filler(2500, "deep"), "n_predict": 2, "n_probs": 3, "temperature": 0}
            prompt, step = client.post("/completion", request)["completion_probabilities"]
            likeliest = {top["id"]: top["logprob"] for top in step["top_logprobs"]}
            return likeliest, greedy(client, STORY, 600), prompt

    wide, stock = run(builds[0]), run(builds[1])
    assert wide == run(builds[0], LLAMA_KV_PAD_MIN="256", GGML_CUDA_FA_DECODE="1")
    assert wide[0] == pytest.approx(stock[0], abs=0.05) and wide[0] != stock[0]
    assert wide[2] == stock[2], "a prompt is padded as upstream pads it"
