"""GLM-4.7-Flash, which llama.cpp runs as DeepSeek: latent attention, and a sigmoid router with a bias."""

from forkctl.models.synth.families.parts import Settings, Sizes, biased_experts, feed_forward, norms
from forkctl.models.synth.shapes import Shape


def settings(shape: Shape) -> Settings:
    """The cache holds one head: the latent vector, and after it the part of the key that rotates."""
    latent = shape.settings["attention.kv_lora_rank"]
    return {
        "attention.key_length": latent + shape.settings["rope.dimension_count"],
        "attention.value_length": latent,
        "attention.key_length_mla": shape.head_size,
        "attention.value_length_mla": shape.head_size,
    }


def layer(shape: Shape, index: int) -> Sizes:
    query, latent = shape.settings["attention.q_lora_rank"], shape.settings["attention.kv_lora_rank"]
    rotating = shape.settings["rope.dimension_count"]
    sizes: Sizes = {
        **norms(shape.width, "attn_norm", "ffn_norm"),
        "attn_q_a": (shape.width, query),
        "attn_q_a_norm": (query,),
        "attn_q_b": (query, shape.heads * shape.head_size),
        "attn_kv_a_mqa": (shape.width, latent + rotating),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (shape.head_size - rotating, latent, shape.heads),
        "attn_v_b": (latent, shape.head_size, shape.heads),
        "attn_output": (shape.heads * shape.head_size, shape.width),
    }
    if index < shape.settings["leading_dense_block_count"]:
        return sizes | feed_forward(shape.width, shape.feed_forward)
    return sizes | biased_experts(shape, shape.expert_width)
