"""Nemotron-H, in which a layer is only one thing: Mamba-2 (M), experts with no gate (E) or attention (*)."""

from forkctl.models.synth.families.parts import Settings, Sizes, attention, biased_experts, without
from forkctl.models.synth.shapes import Shape

_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"


def settings(shape: Shape) -> Settings:
    """llama.cpp tells a layer's kind by which of these sizes it has."""
    return {
        "feed_forward_length": [shape.expert_width if kind == "E" else 0 for kind in _kinds(shape)],
        "attention.head_count_kv": [shape.kv_heads if kind == "*" else 0 for kind in _kinds(shape)],
        "expert_shared_feed_forward_length": shape.feed_forward,
    }


def layer(shape: Shape, index: int) -> Sizes:
    kind = _kinds(shape)[index]
    if kind == "*":
        return attention(shape)
    if kind == "M":
        return {"attn_norm": (shape.width,), **_mamba(shape)}
    experts = without(biased_experts(shape, shape.feed_forward), "ffn_gate_exps", "ffn_gate_shexp")
    return {"attn_norm": (shape.width,), **experts}


def _kinds(shape: Shape) -> str:
    kinds = _PATTERN[: shape.layers]
    return kinds if "*" in kinds else kinds[:-1] + "*"


def _mamba(shape: Shape) -> Sizes:
    inner, heads, groups = (
        shape.settings[f"ssm.{key}"] for key in ("inner_size", "time_step_rank", "group_count")
    )
    channels = inner + 2 * groups * shape.settings["ssm.state_size"]
    return {
        "ssm_in": (shape.width, inner + channels + heads),
        "ssm_conv1d": (shape.settings["ssm.conv_kernel"], channels),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (1, heads),
        "ssm_d": (1, heads),
        "ssm_norm": (inner // groups, groups),
        "ssm_out": (inner, shape.width),
    }
