"""The metadata and tensors that llama.cpp expects of each architecture, as published GGUF files have them."""

import math
from collections.abc import Callable
from typing import Any

import gguf

from forkctl.models.header import SYNTHETIC, Header, Tensor
from forkctl.models.synth import mixes, weights
from forkctl.models.synth.shapes import Shape

NAME_PREFIX = SYNTHETIC

Sizes = dict[str, tuple[int, ...]]
"""Tensors by name, each with its row length first. A name without a suffix gets `.weight`."""


def describe(name: str, shape: Shape) -> Header:
    general: dict[str, Any] = {
        "general.architecture": shape.architecture,
        "general.name": NAME_PREFIX + name,
        "tokenizer.ggml.model": "llama",
    }
    if not shape.plain:
        general |= {
            "general.file_type": int(mixes.MIXES[shape.type].file_type),
            weights.VERSION_KEY: weights.VERSION,
        }
    settings = {f"{shape.architecture}.{key}": value for key, value in _settings(shape).items()}
    slots = _slots(None, _outside_layers(shape))
    for layer, full in enumerate(shape.full_attention):
        slots += _slots(layer, _LAYERS[shape.architecture](shape, full))
    if shape.mtp:
        slots += _slots(shape.layers, _LAYERS[shape.architecture](shape, True) | _mtp(shape))
    return Header(general | settings, tuple(map(_tensor, slots, mixes.types_of(shape, slots))))


def _slots(layer: int | None, sizes: Sizes) -> list[mixes.Slot]:
    return [
        mixes.Slot(layer, name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight", size)
        for name, size in sizes.items()
    ]


def _tensor(slot: mixes.Slot, kind: str) -> Tensor:
    block, block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    prefix = "" if slot.layer is None else f"blk.{slot.layer}."
    return Tensor(prefix + slot.name, slot.size, kind, math.prod(slot.size) // block * block_size)


def _settings(shape: Shape) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "context_length": 131_072,
        "block_count": shape.blocks,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size,
        "rope.freq_base": 500_000.0,
        **shape.settings,
    }
    if shape.mtp:
        settings["nextn_predict_layers"] = 1
    if shape.experts:
        settings["expert_count"] = shape.experts
        settings["expert_used_count"] = shape.experts_used
        settings["expert_feed_forward_length"] = shape.expert_width
    if shape.architecture == "qwen35moe":
        settings["expert_shared_feed_forward_length"] = settings.pop("feed_forward_length")
    if shape.architecture in ("qwen35", "qwen35moe"):
        settings["full_attention_interval"] = min(shape.period, shape.layers)
    elif shape.architecture == "gemma4":
        settings["attention.sliding_window_pattern"] = [not full for full in shape.full_attention]
        settings["attention.head_count_kv"] = [_gemma4_heads(shape, full)[0] for full in shape.full_attention]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings[key], settings[f"{key}_swa"] = _gemma4_heads(shape, True)[1], shape.head_size
    elif shape.layers < shape.period:
        settings["attention.sliding_window_pattern"] = shape.layers
    return settings


def _outside_layers(shape: Shape) -> Sizes:
    sizes: Sizes = {"token_embd": (shape.width, shape.vocabulary), "output_norm": (shape.width,)}
    if not shape.tied:
        sizes["output"] = sizes["token_embd"]
    if shape.architecture == "llama" and not shape.plain:
        sizes["rope_freqs"] = (shape.head_size // 2,)
    elif shape.architecture == "gemma4":
        sizes["rope_freqs"] = (_gemma4_heads(shape, True)[1] // 2,)
    return sizes


def _norms(size: int, *names: str) -> Sizes:
    return dict.fromkeys(names, (size,))


def _biases(sizes: Sizes, *names: str) -> Sizes:
    return {f"{name}.bias": sizes[name][1:] for name in names}


def _attention(shape: Shape, kv_heads: int = 0, head_size: int = 0) -> Sizes:
    head_size = head_size or shape.head_size
    query, key = shape.heads * head_size, (kv_heads or shape.kv_heads) * head_size
    return {
        "attn_norm": (shape.width,),
        "attn_q": (shape.width, query),
        "attn_k": (shape.width, key),
        "attn_v": (shape.width, key),
        "attn_output": (query, shape.width),
    }


def _feed_forward(width: int, inner: int, suffix: str = "", *count: int) -> Sizes:
    return {
        f"ffn_gate{suffix}": (width, inner, *count),
        f"ffn_up{suffix}": (width, inner, *count),
        f"ffn_down{suffix}": (inner, width, *count),
    }


def _dense_or_experts(shape: Shape) -> Sizes:
    if not shape.experts:
        return _feed_forward(shape.width, shape.feed_forward)
    experts = _feed_forward(shape.width, shape.expert_width, "_exps", shape.experts)
    return {"ffn_gate_inp": (shape.width, shape.experts), **experts}


def _llama(shape: Shape, _full: bool) -> Sizes:
    return _attention(shape) | _norms(shape.width, "ffn_norm") | _dense_or_experts(shape)


def _qwen2(shape: Shape, full: bool) -> Sizes:
    sizes = _llama(shape, full)
    return sizes | _biases(sizes, "attn_q", "attn_k", "attn_v")


def _qwen3(shape: Shape, full: bool) -> Sizes:
    return _llama(shape, full) | _norms(shape.head_size, "attn_q_norm", "attn_k_norm")


def _gemma3(shape: Shape, full: bool) -> Sizes:
    return _qwen3(shape, full) | _norms(shape.width, "post_attention_norm", "post_ffw_norm")


def _qwen35(shape: Shape, full: bool) -> Sizes:
    if full:
        sizes = _attention(shape) | _norms(shape.head_size, "attn_q_norm", "attn_k_norm")
        sizes["attn_q"] = (shape.width, 2 * shape.heads * shape.head_size)  # each head's query, then its gate
    else:
        sizes = _delta_net(shape)
    sizes |= _norms(shape.width, "post_attention_norm") | _dense_or_experts(shape)
    if shape.experts:
        sizes["ffn_gate_inp_shexp"] = (shape.width,)
        sizes |= _feed_forward(shape.width, shape.feed_forward, "_shexp")
    return sizes


def _mtp(shape: Shape) -> Sizes:
    """What joins a token's embedding to the last hidden state, before a layer of full attention."""
    norms = _norms(shape.width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return {"nextn.eh_proj": (2 * shape.width, shape.width), **norms}


def _delta_net(shape: Shape) -> Sizes:
    head_size, value_heads = shape.settings["ssm.state_size"], shape.settings["ssm.time_step_rank"]
    values = shape.settings["ssm.inner_size"]
    channels = 2 * shape.settings["ssm.group_count"] * head_size + values
    return {
        "attn_norm": (shape.width,),
        "attn_qkv": (shape.width, channels),
        "attn_gate": (shape.width, values),
        "ssm_conv1d": (shape.settings["ssm.conv_kernel"], channels),
        "ssm_dt.bias": (value_heads,),
        "ssm_a": (value_heads,),
        "ssm_beta": (shape.width, value_heads),
        "ssm_alpha": (shape.width, value_heads),
        "ssm_norm": (head_size,),
        "ssm_out": (values, shape.width),
    }


def _gpt_oss(shape: Shape, _full: bool) -> Sizes:
    sizes = _attention(shape) | _norms(shape.width, "post_attention_norm") | _dense_or_experts(shape)
    matrices = [name for name, size in sizes.items() if len(size) > 1]
    return sizes | _biases(sizes, *matrices) | {"attn_sinks": (shape.heads,)}


def _gemma4_heads(shape: Shape, full: bool) -> tuple[int, int]:
    """The KV heads and their size: a global layer has a quarter as many, of twice the size."""
    return (max(1, shape.kv_heads // 4), 2 * shape.head_size) if full else (shape.kv_heads, shape.head_size)


def _gemma4(shape: Shape, full: bool) -> Sizes:
    kv_heads, head_size = _gemma4_heads(shape, full)
    sizes = _attention(shape, kv_heads, head_size) | _norms(head_size, "attn_q_norm", "attn_k_norm")
    if full:
        del sizes["attn_v"]  # the keys' projection serves as the values' too
    sizes |= _norms(shape.width, "post_attention_norm", "ffn_norm", "post_ffw_norm")
    sizes |= _norms(shape.width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    return sizes | {
        **_feed_forward(shape.width, shape.feed_forward),
        "ffn_gate_inp": (shape.width, shape.experts),
        "ffn_gate_inp.scale": (shape.width,),
        "ffn_gate_up_exps": (shape.width, 2 * shape.expert_width, shape.experts),
        "ffn_down_exps": (shape.expert_width, shape.width, shape.experts),
        "ffn_down_exps.scale": (shape.experts,),
        "layer_output_scale": (1,),
    }


_LAYERS: dict[str, Callable[[Shape, bool], Sizes]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
