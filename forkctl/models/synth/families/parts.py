"""What several architectures have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forkctl.models.synth.shapes import Shape

Sizes = dict[str, tuple[int, ...]]
"""Tensors by name, each with its row length first. A name without a suffix gets `.weight`."""
Settings = dict[str, Any]
"""Metadata, without the architecture's prefix. None takes a key away."""


def ends(shape: Shape) -> Sizes:
    sizes: Sizes = {"token_embd": (shape.width, shape.vocabulary), "output_norm": (shape.width,)}
    if not shape.tied:
        sizes["output"] = sizes["token_embd"]
    return sizes


class Architecture(NamedTuple):
    layer: Callable[[Shape, int], Sizes]
    settings: Callable[[Shape], Settings] = lambda _: {}
    """Those that follow from the sizes, where they differ from Llama's."""
    outside: Callable[[Shape], Sizes] = ends
    """The tensors of no layer."""


def norms(size: int, *names: str) -> Sizes:
    return dict.fromkeys(names, (size,))


def attention(shape: Shape, kv_heads: int = 0, head_size: int = 0) -> Sizes:
    head_size = head_size or shape.head_size
    query, key = shape.heads * head_size, (kv_heads or shape.kv_heads) * head_size
    return {
        "attn_norm": (shape.width,),
        "attn_q": (shape.width, query),
        "attn_k": (shape.width, key),
        "attn_v": (shape.width, key),
        "attn_output": (query, shape.width),
    }


def feed_forward(width: int, inner: int, suffix: str = "", *count: int) -> Sizes:
    return {
        f"ffn_gate{suffix}": (width, inner, *count),
        f"ffn_up{suffix}": (width, inner, *count),
        f"ffn_down{suffix}": (inner, width, *count),
    }


def dense_or_experts(shape: Shape) -> Sizes:
    if not shape.experts:
        return feed_forward(shape.width, shape.feed_forward)
    experts = feed_forward(shape.width, shape.expert_width, "_exps", shape.experts)
    return {"ffn_gate_inp": (shape.width, shape.experts), **experts}


def biased_experts(shape: Shape, shared_width: int) -> Sizes:
    """Experts that are chosen with a bias, and a shared one."""
    shared = feed_forward(shape.width, shared_width, "_shexp")
    return dense_or_experts(shape) | {"exp_probs_b.bias": (shape.experts,)} | shared


def without(sizes: Sizes, *names: str) -> Sizes:
    return {name: size for name, size in sizes.items() if name not in names}
