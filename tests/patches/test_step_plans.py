"""The planner of fused steps needs no GPU: these tests give it the graphs of real architectures."""

import os
import re
import subprocess

import pytest

from forkctl.models import synth

pytestmark = pytest.mark.slow

DENSE = "products attention products products products "
EXPERTS = "products attention products router products products "
SHARED = "products router products products products "
LAYERS = {
    "8b": 2 * DENSE,
    "qwen3-8b": 2 * DENSE,
    "gemma3-4b": 2 * DENSE,
    "qwen3-30b-a3b": 2 * EXPERTS,
    "gpt-oss-20b": 2 * EXPERTS,
    "qwen35-9b": f"products delta-net products products products {DENSE}",
    "qwen36-35b-a3b": f"products delta-net {SHARED}products attention {SHARED}",
    "gemma4-26b-a4b": 2 * "products attention products products router products products products norms ",
}


@pytest.fixture(scope="module")
def launches(plan_harness):
    """What would be launched for batches of these sizes, one after another."""

    def run(model, cache, *batches, **env):
        command, env = [plan_harness, model, cache, *map(str, batches)], os.environ | env
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, env=env).splitlines()

    return run


@pytest.mark.parametrize("name", LAYERS)
def test_a_token_leaves_no_node_of_a_layer_to_upstream(launches, shrunk, name):
    _, step = launches(shrunk(name), "f16", 3, 1)
    assert LAYERS[name] in step and "copy" not in step


@pytest.mark.parametrize("name", LAYERS)
def test_a_quantised_cache_costs_one_more_launch(launches, shrunk, name):
    _, step = launches(shrunk(name), "q8_0", 3, 1)
    assert LAYERS[name].replace("attention", "qkv attention") in step and "copy" not in step


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_a_draft_is_stored_before_it_is_attended_to(launches, shrunk, name, cache):
    _, step = launches(shrunk(name), cache, 3, 4)
    assert step.count("qkv attention") == step.count("attention") == LAYERS[name].count("attention")


@pytest.mark.parametrize("name", ["gpt-oss-20b", "qwen36-35b-a3b", "gemma4-26b-a4b", "glm47-flash"])
def test_the_router_and_the_experts_take_several_tokens(launches, shrunk, name):
    for step in launches(shrunk(name), "f16", 2, 4, 16):
        assert "router products products" in step and not re.search("ARGSORT|MUL_MAT_ID", step)


def test_latent_attention_takes_streams_while_that_pays_but_no_long_draft(launches, shrunk):
    streams, *others = launches(shrunk("glm47-flash"), "f16", "1@0123456", "1@012345678", "5@0", APART="1")
    assert "heads latent heads" in streams and not re.search("FLASH_ATTN_EXT|stale", streams)
    assert len(others) == 2
    assert all(
        "ROPE CONCAT SET_ROWS" in step and not re.search("latent|heads|stale", step) for step in others
    )


def test_a_verification_is_fused_like_one_token(launches, shrunk):
    _, step = launches(shrunk("qwen35-9b"), "f16", 3, 4, SNAPSHOTS="3")
    assert "products delta-net products products products products qkv attention products " in step
    assert "copy" not in step


@pytest.mark.parametrize("name", ["qwen35-9b", "qwen36-35b-a3b"])
@pytest.mark.parametrize("snapshots", ["0", "3"])
def test_a_delta_net_takes_several_tokens_of_sequences_that_come_and_go(launches, shrunk, name, snapshots):
    batches = ["2@0", "1@0", "8@0", "3@1234", "1@0123456", "1@50", "4@613"]
    steps = launches(shrunk(name), "f16", *batches, SNAPSHOTS=snapshots)
    assert [step.count("delta-net") for step in steps] == [1] * len(batches)
    assert [step.count("gather") for step in steps] == [1, 0, 0, 1, 1, 1, 1]
    assert re.findall(r"FILL|CONCAT|CPY|SET_ROWS|copy|stale:\S*", " ".join(steps)) == []


@pytest.mark.parametrize("name", ["qwen35-9b", "qwen36-35b-a3b"])
def test_snapshots_stay_folded_only_for_the_fused_delta_net(launches, shrunk, name):
    def folding(*batches, **env):
        steps = launches(shrunk(name), "f16", *batches, SNAPSHOTS="3", **env)
        return [" ".join(re.findall(r"\b(?:folded|unfold)\b", step)) for step in steps]

    assert folding("4@0", "1@0", "8@0", "3@012", "1@20", FOLDS="1") == 5 * ["folded"]
    assert folding("9@0", "40@01", FOLDS="1") == 2 * ["unfold"]
    assert folding(4, FOLDS="1", GGML_CUDA_DELTA_NET="0") == ["unfold"]
    assert folding(4, 9) == ["", ""]


@pytest.mark.parametrize(("tokens", "env"), [(9, {}), (1, {"GGML_CUDA_DELTA_NET": "0"})])
def test_a_delta_net_that_is_left_to_upstream_keeps_all_its_nodes(launches, shrunk, tokens, env):
    (step,) = launches(shrunk("qwen35-9b"), "f16", f"{tokens}@01", **env)
    expected = ["FILL", "CPY", "FILL", "GATED_DELTA_NET", "CPY"]
    assert re.findall(r"FILL|CPY|GATED_DELTA_NET|gather|delta-net|stale", step) == expected


@pytest.mark.parametrize("name", [*LAYERS, "sliding_model", "recurrent_model"])
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_nothing_is_read_after_its_memory_was_reused(launches, shrunk, request, name, cache):
    model = shrunk(name) if name in synth.SHAPES else request.getfixturevalue(name)
    steps = launches(model, cache, 1, 2, 1, 4, 5, 40, 1)
    assert len(steps) == 7 and all("products" in step for step in steps)
    assert re.findall(r"stale:\S*", " ".join(steps)) == []


@pytest.mark.parametrize("name", ["qwen3-8b", "gpt-oss-20b"])
def test_a_graph_is_planned_once_even_if_it_is_built_anew(launches, shrunk, name):
    _, one, again, draft, one_more, draft_more, longer, padded = launches(
        shrunk(name), "f16", 3, 1, 1, 4, 1, 4, 250, 1
    )
    assert (again, one_more, draft_more) == (f"kept {one}", f"kept {one}", f"kept {draft}")
    assert not any(step.startswith("kept") for step in (one, draft, longer, padded))
