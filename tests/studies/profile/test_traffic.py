"""The expected figures are worked out here from each model's published sizes, not from its tensors."""

from dataclasses import replace

import pytest

from forkctl.models import synth
from forkctl.models.header import Header, Tensor
from forkctl.runs.record import Sample, Settings
from forkctl.studies.profile.traffic import bytes_a_step, bytes_moved

Q4, Q5, Q6, Q8, IQ4, MX = 4.5 / 8, 5.5 / 8, 6.5625 / 8, 8.5 / 8, 4.25 / 8, 4.25 / 8
MIXED = (Q4 + Q6) / 2  # V and FFN-down have Q6_K in half of the layers


def step(model, depth=0, generate=0, **more):
    header = synth.header_of(model) if isinstance(model, str) else model
    settings = Settings(driver="server", model="m", build="b", depth=depth, generate=generate, **more)
    return bytes_a_step(header, settings)


def qwen35(width, layers, kv_heads, with_q6):
    """Its attention and delta nets. `with_q6` counts the delta nets and the attention layers that get Q6_K."""
    delta = width * (8192 + 4096 + 64 + 4096) * Q4 + 4 * 8192 * 4
    attention = width * (8192 + 2 * kv_heads * 256 + 4096) * Q4
    more_bits = width * (with_q6[0] * 8192 + with_q6[1] * kv_heads * 256) * (Q6 - Q4)
    state = 2 * 4 * (32 * 128 * 128 + 3 * 8192)
    return layers // 4 * (3 * (delta + state) + attention) + more_bits + 248_320 * width * Q6


WEIGHTS = {
    "8b": (32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336) + 128_256 * 4096) * Q4,
    "small": (28 * 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072) + 151_936 * 1024) * Q8,
    "llama-1b": 16 * 2048 * ((4096 + 512 + 16_384) * Q4 + (512 + 8192) * MIXED) + 128_256 * 2048 * Q6,
    "qwen2-1.5b": 1536 * 9 * (2 * 1536 + 512 + 3 * 8960) * (IQ4 + Q5 + Q6)
    + 1536 * ((1536 + 2 * 8960) * IQ4 + (1536 + 256) * Q5 + (256 + 8960) * Q6)
    + 151_936 * 1536 * Q6,
    "qwen3-8b": 36 * 4096 * ((8192 + 1024 + 24_576) * Q4 + (1024 + 12_288) * MIXED) + 151_936 * 4096 * Q6,
    "gemma3-4b": 2560 * (34 * (4096 + 2048 + 30_720) * Q4 + 17 * 11_264 * (Q6 - Q4)) + 262_144 * 2560 * Q6,
    "qwen35-9b": qwen35(4096, 32, 4, (12, 4)) + 32 * 4096 * 12_288 * (2 * Q4 + MIXED),
    "qwen3-30b-a3b": 48 * 2048 * (8704 * Q4 + 512 * MIXED + 128 * 4 + 8 * 768 * (2 * Q4 + MIXED))
    + 151_936 * 2048 * Q6,
    "qwen36-35b-a3b": qwen35(2048, 40, 2, (14, 6)) + 40 * 2048 * (256 * 4 + 9 * 512 * (2 * Q4 + MIXED)),
    "gpt-oss-20b": 24 * 2880 * ((8192 + 1024) * Q8 + 32 * 4 + 4 * 3 * (2880 * MX + 4)) + 201_088 * 2880 * Q8,
    "gemma4-26b-a4b": 2816 * (25 * (8192 + 4096) + 5 * (16_384 + 1024) + 30 * 3 * (2112 + 8 * 704)) * Q4
    + 2816 * (30 * 128 * 4 + 262_144 * Q6),
}
# F16 keys and values at depth 8,192: layers, tokens, KV heads and head size.
CACHES = {
    "8b": 32 * 8192 * 8 * 128,
    "small": 28 * 8192 * 8 * 128,
    "llama-1b": 16 * 8192 * 8 * 64,
    "qwen2-1.5b": 28 * 8192 * 2 * 128,
    "qwen3-8b": 36 * 8192 * 8 * 128,
    "gemma3-4b": (5 * 8192 + 29 * 1024) * 4 * 256,
    "qwen35-9b": 8 * 8192 * 4 * 256,
    "qwen3-30b-a3b": 48 * 8192 * 4 * 128,
    "qwen36-35b-a3b": 10 * 8192 * 2 * 256,
    "gpt-oss-20b": (12 * 8192 + 12 * 128) * 8 * 64,
    "gemma4-26b-a4b": 5 * 8192 * 2 * 512 + 25 * 1024 * 8 * 256,
}


@pytest.mark.parametrize("model", WEIGHTS)
def test_every_synthetic_model(model):
    assert 1 <= step(model) / WEIGHTS[model] < 1.0015  # the figures leave out the norms' weights
    assert step(model, depth=8192) - step(model) == pytest.approx(4 * CACHES[model])


def test_the_cache_grows_during_the_generation_until_the_window_is_full():
    tokens = (step("gpt-oss-20b", generate=256) - step("gpt-oss-20b")) / (12 * 8 * 64 * 4)
    assert tokens == pytest.approx(128 + (64 + 128) / 2)
    assert step("8b", depth=100, generate=50, turns=3, prompt=25) == step("8b", depth=275)


@pytest.mark.parametrize(
    ("more", "bytes_a_pair"),
    [
        ({"args": ("-ctk", "q8_0")}, Q8 + 2),
        ({"args": ("--cache-type-k", "f32", "-ctk", "q4_0", "-ctv", "q8_0")}, Q4 + Q8),
        ({"env": {"LLAMA_ARG_CACHE_TYPE_V": "q4_0"}}, 2 + Q4),
    ],
)
def test_cache_types(more, bytes_a_pair):
    assert step("8b", depth=8192, **more) - step("8b") == pytest.approx(bytes_a_pair * CACHES["8b"])


def test_streams_share_the_weights_and_only_some_experts():
    assert step("8b", depth=8192, concurrency=3) - step("8b") == pytest.approx(12 * CACHES["8b"])
    state = 24 * 2 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert step("qwen35-9b", concurrency=2) - step("qwen35-9b") == pytest.approx(state)
    # Of a second stream's 4 experts, 1 in 8 is among the first one's.
    expert = 24 * 3 * 2880 * (2880 * MX + 4)
    assert step("gpt-oss-20b", concurrency=2) - step("gpt-oss-20b") == pytest.approx(3.5 * expert)


def test_drafting_layers_and_lookup_tables_are_not_read():
    two, one = synth.header_of("tiny"), synth.header_of("tiny:1")
    table = Tensor("per_layer_token_embd.weight", (256, 4096), "F16", 2 << 20)
    drafting = Header(two.metadata | {"llama.nextn_predict_layers": 1}, (*two.tensors, table))
    assert step(drafting, depth=100) == step(one, depth=100)


def test_latent_attention_keeps_no_values():
    tiny = synth.header_of("tiny")
    latent = {"llama.attention.key_length": 576, "llama.attention.key_length_mla": 192}
    header = replace(tiny, metadata=tiny.metadata | latent)
    assert step(header, depth=10) - step(header) == 2 * 10 * 576 * 2


def test_streams_share_their_steps_and_drafts_leave_them_unknown():
    header = synth.header_of("tiny")
    settings = Settings(driver="server", model="m", build="b", depth=0, generate=100, concurrency=4)
    plain = Sample(tokens_per_second=500)
    assert bytes_moved(header, settings, plain, 400) == 100 * bytes_a_step(header, settings)
    drafted = Sample(tokens_per_second=500, speculative=True)
    assert bytes_moved(header, settings, drafted, 400) is None
