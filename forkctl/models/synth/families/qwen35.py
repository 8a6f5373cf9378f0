"""Qwen 3.5 and later: gated delta nets, gated attention, and a block for multi-token prediction (MTP).

Flash-Next adds several residual streams, an indexer that makes attention sparse, and a table of n-grams.
"""

import itertools

from forkctl.models.synth.families.parts import (
    Settings,
    Sizes,
    attention,
    dense_or_experts,
    ends,
    feed_forward,
    norms,
    without,
)
from forkctl.models.synth.shapes import Shape

_TOKENS_IN_AN_INDEX_KEY = 4


def settings(shape: Shape) -> Settings:
    shared = {"feed_forward_length": None, "expert_shared_feed_forward_length": shape.feed_forward}
    return (shared if shape.experts else {}) | {"full_attention_interval": min(shape.period, shape.layers)}


def layer(shape: Shape, index: int) -> Sizes:
    if shape.full_attention[index]:
        sizes = attention(shape) | norms(shape.head_size, "attn_q_norm", "attn_k_norm")
        sizes["attn_q"] = (shape.width, 2 * shape.heads * shape.head_size)  # each head's query, then its gate
    else:
        sizes = _delta_net(shape)
    sizes |= norms(shape.width, "post_attention_norm") | dense_or_experts(shape)
    if shape.experts:
        sizes["ffn_gate_inp_shexp"] = (shape.width,)
        sizes |= feed_forward(shape.width, shape.feed_forward, "_shexp")
    if index == shape.layers:  # the MTP block first joins a token's embedding to the last hidden state
        sizes["nextn.eh_proj"] = (2 * shape.width, shape.width)
        sizes |= norms(shape.width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return sizes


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


def next_settings(shape: Shape) -> Settings:
    rows = _ngram_rows(shape)
    return settings(shape) | {
        "attention.compress_ratios": [
            _TOKENS_IN_AN_INDEX_KEY if full else 0 for full in shape.full_attention
        ],
        "embedding_length_per_layer_input": shape.width // len(rows),
        "ple.layers": [_ngram_layer(shape)],
        "ple.head_offsets": [0, *itertools.accumulate(rows[:-1])],
        "ple.head_vocab_sizes": rows,
    }


def next_outside(shape: Shape) -> Sizes:
    rows = _ngram_rows(shape)
    table = {"per_layer_token_embd": (shape.width // len(rows), sum(rows))}
    return without(ends(shape), "output_norm") | _mixer(shape, "output_hc") | table


def next_layer(shape: Shape, index: int) -> Sizes:
    streams = shape.settings["hyper_connection.count"]
    wide = streams * shape.width
    sizes = without(layer(shape, index), "attn_norm", "post_attention_norm", "nextn.shared_head_norm")
    for name in ("hc_attn", "hc_ffn"):
        sizes |= _mixer(shape, name) | {f"{name}_inject": (wide, streams)}
    if shape.full_attention[index]:
        heads, size = (shape.settings[f"attention.indexer.{key}"] for key in ("head_count", "key_length"))
        sizes |= {"indexer.q_proj": (shape.width, heads * size), "indexer.k_proj": (shape.width, size)}
        sizes |= norms(size, "indexer.q_norm", "indexer.k_norm")
    if index == _ngram_layer(shape):
        sizes |= {"ple_key": (shape.width, wide), "ple_value": (shape.width, shape.width)}
        sizes |= norms(wide, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
        sizes["ple_conv1d"] = (shape.settings["ple.conv_kernel"], wide)
    if index == shape.layers:
        sizes |= norms(wide, "nextn.hnorm") | _mixer(shape, "nextn.hc_head")
    return sizes


def _mixer(shape: Shape, name: str) -> Sizes:
    """What makes one vector of the residual streams, in place of a norm."""
    wide = shape.settings["hyper_connection.count"] * shape.width
    rank = shape.settings["hyper_connection.low_rank"]
    return {f"{name}_norm": (wide,), f"{name}_down": (wide, rank), f"{name}_up": (rank, wide)}


def _ngram_layer(shape: Shape) -> int:
    """It has to be a delta net."""
    return 0 if shape.full_attention[1] else 1


def _ngram_rows(shape: Shape) -> list[int]:
    """For each hash of the last tokens. The real model has 20 million, of which a step reads one."""
    hashes = (shape.settings["ple.ngram_size"] - 1) * shape.settings["ple.heads_per_ngram"]
    return [shape.vocabulary // 16 + 2 * index + 1 for index in range(hashes)]
