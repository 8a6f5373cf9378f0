"""Llama, and the architectures that only add norms or biases to its layer."""

from forkctl.models.synth.families.parts import Sizes, attention, dense_or_experts, ends, norms
from forkctl.models.synth.shapes import Shape


def outside(shape: Shape) -> Sizes:
    return ends(shape) if shape.plain else ends(shape) | {"rope_freqs": (shape.head_size // 2,)}


def layer(shape: Shape, _index: int) -> Sizes:
    return attention(shape) | norms(shape.width, "ffn_norm") | dense_or_experts(shape)


def qwen2_layer(shape: Shape, index: int) -> Sizes:
    sizes = layer(shape, index)
    return sizes | _biases(sizes, "attn_q", "attn_k", "attn_v")


def qwen3_layer(shape: Shape, index: int) -> Sizes:
    return layer(shape, index) | norms(shape.head_size, "attn_q_norm", "attn_k_norm")


def gpt_oss_layer(shape: Shape, _index: int) -> Sizes:
    sizes = attention(shape) | norms(shape.width, "post_attention_norm") | dense_or_experts(shape)
    matrices = [name for name, size in sizes.items() if len(size) > 1]
    return sizes | _biases(sizes, *matrices) | {"attn_sinks": (shape.heads,)}


def _biases(sizes: Sizes, *names: str) -> Sizes:
    return {f"{name}.bias": sizes[name][1:] for name in names}
