"""Gemma 3, and the two kinds of Gemma 4: one with experts, and a small one with an embedding for each layer."""

from forkctl.models.synth.families import llama
from forkctl.models.synth.families.parts import Settings, Sizes, attention, ends, feed_forward, norms, without
from forkctl.models.synth.shapes import Shape


def gemma3_settings(shape: Shape) -> Settings:
    return {"attention.sliding_window_pattern": shape.layers} if shape.layers < shape.period else {}


def gemma3_layer(shape: Shape, index: int) -> Sizes:
    return llama.qwen3_layer(shape, index) | norms(shape.width, "post_attention_norm", "post_ffw_norm")


def gemma4_settings(shape: Shape) -> Settings:
    settings: Settings = {
        "attention.shared_kv_layers": shape.layers - _layers_with_a_cache(shape),
        "attention.sliding_window_pattern": [not full for full in shape.full_attention],
        "attention.head_count_kv": [_heads(shape, full)[0] for full in shape.full_attention],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings[key], settings[f"{key}_swa"] = _heads(shape, True)[1], shape.head_size
    return settings


def gemma4_outside(shape: Shape) -> Sizes:
    sizes = ends(shape) | {"rope_freqs": (_heads(shape, True)[1] // 2,)}
    if own := shape.settings["embedding_length_per_layer_input"]:
        sizes["per_layer_token_embd"] = (own * shape.layers, shape.vocabulary)
        sizes["per_layer_model_proj"] = (shape.width, own * shape.layers)
        sizes["per_layer_proj_norm"] = (own,)
    return sizes


def gemma4_layer(shape: Shape, index: int) -> Sizes:
    full = shape.full_attention[index]
    kv_heads, head_size = _heads(shape, full)
    sizes = attention(shape, kv_heads, head_size) | norms(head_size, "attn_q_norm", "attn_k_norm")
    if index >= _layers_with_a_cache(shape):
        sizes = without(sizes, "attn_k", "attn_v", "attn_k_norm")
    elif full and shape.experts:
        del sizes["attn_v"]  # the keys' projection serves as the values' too
    sizes |= norms(shape.width, "post_attention_norm", "ffn_norm", "post_ffw_norm")
    if shape.experts:
        sizes |= norms(shape.width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    sizes |= feed_forward(shape.width, shape.feed_forward)
    if shape.experts:
        sizes |= {
            "ffn_gate_inp": (shape.width, shape.experts),
            "ffn_gate_inp.scale": (shape.width,),
            "ffn_gate_up_exps": (shape.width, 2 * shape.expert_width, shape.experts),
            "ffn_down_exps": (shape.expert_width, shape.width, shape.experts),
            "ffn_down_exps.scale": (shape.experts,),
        }
    if own := shape.settings["embedding_length_per_layer_input"]:
        sizes |= {"inp_gate": (shape.width, own), "proj": (own, shape.width), "post_norm": (shape.width,)}
    return sizes | {"layer_output_scale": (1,)}


def _heads(shape: Shape, full: bool) -> tuple[int, int]:
    """The KV heads and their size. A global layer's are twice as large, and with experts a quarter as many."""
    if not full:
        return shape.kv_heads, shape.head_size
    return max(1, shape.kv_heads // 4) if shape.experts else shape.kv_heads, 2 * shape.head_size


def _layers_with_a_cache(shape: Shape) -> int:
    """The later ones read the caches of the last two of these, so a whole period must end here."""
    if shape.experts or shape.layers <= shape.period:
        return shape.layers
    return shape.period * round(shape.layers * 4 / 7 / shape.period)
