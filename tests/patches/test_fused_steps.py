"""The fused CUDA kernels against the CPU back end. `make gpu-test` runs these."""

import shutil

import gguf
import numpy as np
import pytest

from tests.patches.serving import PLACEMENT, STORY, fast_paths, on_gpu, operations_passed
from tests.real import greedy, serve

pytestmark = [pytest.mark.slow, on_gpu]

OPERATIONS = "STEP_PRODUCTS,STEP_ATTENTION,STEP_EXPERTS,STEP_NORMS,STEP_DELTA_NET"
PORTABLE = {"GGML_CUDA_STREAM_PORTABLE": "1"}
UPSTREAMS_KERNELS = {"GGML_CUDA_STREAM": "0", "GGML_CUDA_FA_DECODE": "0", "GGML_CUDA_BATCH": "0"}
ON_THE_CPU = ("--device", "none")


@pytest.mark.parametrize("env", [{}, PORTABLE], ids=["default", "portable"])
def test_every_pattern_and_type(builds, env):
    assert operations_passed(builds[0], OPERATIONS, "-j", "4", env=env) > 180


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("env", [{}, PORTABLE], ids=["default", "portable"])
def test_no_kernel_leaves_its_memory(builds, env):
    assert (
        operations_passed(
            builds[0], OPERATIONS, "-j", "4", prefix=("compute-sanitizer", "--error-exitcode", "1"), env=env
        )
        > 180
    )


def walk(build, model, folder, *args, env=None, stride=1):
    """The log-probabilities of 24 steps of `stride` tokens. They cross a window of 48, and one is taken back."""
    tokens = np.random.default_rng(5).integers(300, 4000, 38 + 22 * stride).tolist()
    prompts = [tokens[:length] for length in range(38, len(tokens) + 1, stride)]
    prompts[15:15] = [prompts[14] + [299] * stride]
    # Without --swa-full, the server works through a prompt again until it is longer than the window.
    with serve(build, model, folder, "-c", 1024, "-fa", "on", "--swa-full", *args, env=env) as (client, _):
        request = {"n_predict": 1, "n_probs": 40, "temperature": 0}
        answers = [client.post("/completion", request | {"prompt": prompt}) for prompt in prompts]
    assert sum(answer["timings"]["prompt_n"] == stride for answer in answers) > 20
    tops = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
    return [{top["id"]: top["logprob"] for top in step} for step in tops]


def errors(steps, reference):
    return [
        np.mean([abs(mine[token] - theirs[token]) for token in mine.keys() & theirs.keys()])
        for mine, theirs in zip(steps, reference, strict=True)
    ]


@pytest.fixture
def as_close_as_upstream(builds, tmp_path):
    """Requires the fused kernels to stay about as near to the CPU as upstream's do."""

    def check(model, *args, stride=1):
        reference = walk(builds[0], model, tmp_path, *args, *ON_THE_CPU, stride=stride)
        fused, upstream = (
            errors(walk(builds[0], model, tmp_path, *PLACEMENT, *args, env=env, stride=stride), reference)
            for env in ({}, UPSTREAMS_KERNELS)
        )
        # Rounding can change the choice of an expert, and with it a step or two.
        assert fused != upstream and np.quantile(fused, 0.85) < 2 * np.quantile(upstream, 0.85)

    return check


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-8b",
        "gemma3-4b",
        "qwen35-9b",
        "qwen3-30b-a3b",
        "qwen36-35b-a3b",
        "gpt-oss-20b",
        "gemma4-26b-a4b",
    ],
)
def test_each_architecture_token_by_token(as_close_as_upstream, shrunk, name):
    as_close_as_upstream(shrunk(name))


@pytest.mark.parametrize("name", ["qwen3-8b", "gemma3-4b", "gpt-oss-20b"])
@pytest.mark.parametrize("args", [(), ("-np", 2), ("-ctk", "q8_0", "-ctv", "q8_0")])
def test_steps_as_long_as_a_draft(as_close_as_upstream, shrunk, name, args):
    as_close_as_upstream(shrunk(name), *args, stride=4)


@pytest.mark.parametrize("args", [("-ngl", 2), ("-ncmoe", 1), ("-ctk", "q8_0", "-ctv", "q8_0"), ("-nkvo",)])
def test_other_placements_and_caches(as_close_as_upstream, shrunk, args):
    as_close_as_upstream(shrunk("qwen3-30b-a3b"), *args)


def write_gguf(path, architecture, metadata, shapes):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(1)
    for key, value in metadata.items():
        (writer.add_string if isinstance(value, str) else writer.add_float32)(key, value)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_lora_adapter(as_close_as_upstream, shrunk, tmp_path):
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    shapes = {
        f"blk.1.{matrix}.weight.lora_{half}": shape
        for matrix in ("attn_q", "ffn_up", "ffn_down")
        for half, shape in (("a", (8, 256)), ("b", (256, 8)))
    }
    adapter = write_gguf(tmp_path / "lora.gguf", "qwen3", metadata, shapes)
    as_close_as_upstream(shrunk("qwen3-8b"), "--lora", adapter)


def test_a_control_vector(as_close_as_upstream, shrunk, tmp_path):
    vector = write_gguf(tmp_path / "vector.gguf", "controlvector", {}, {"direction.1": (256,)})
    as_close_as_upstream(shrunk("qwen3-8b"), "--control-vector", vector)


@pytest.mark.parametrize(
    ("env", "state"), [({}, "on"), (PORTABLE, "on"), ({"GGML_CUDA_STREAM": "0"}, "off (GGML_CUDA_STREAM=0)")]
)
def test_a_seed_repeats_and_the_log_names_the_path(builds, tiny_model, tmp_path, env, state):
    texts = []
    for _ in range(2):
        with serve(builds[0], tiny_model, tmp_path, "-c", 4096, *PLACEMENT, env=env) as (client, server):
            texts.append(greedy(client, STORY, 1500, temperature=0.8, seed=3))
            assert dict(fast_paths(server.log))["fused-steps"] == state
    assert texts[0] == texts[1] and len(set(texts[0])) > 100


@pytest.mark.parametrize(
    ("args", "attention"),
    [
        ((), "on"),
        (("-fa", "off"), "off (flash attention is off)"),
        (("-ctk", "bf16", "-ctv", "bf16"), "off (it needs a cache in f16, q8_0 or q4_0)"),
    ],
)
def test_the_log_follows_the_model_and_the_flags(builds, shrunk, tmp_path, args, attention):
    with serve(builds[0], shrunk("qwen36-35b-a3b"), tmp_path, "-c", 512, *PLACEMENT, *args) as (
        client,
        server,
    ):
        greedy(client, STORY, 8)
        said = dict(fast_paths(server.log))
    assert (said["fused-experts"], said["fused-delta-net"], said["decode-attention"]) == (
        "on",
        "on",
        attention,
    )
