"""From a shape to the header of its file."""

import math
from typing import Any

import gguf

from forkctl.models.header import SYNTHETIC, Header, Tensor
from forkctl.models.synth import mixes, weights
from forkctl.models.synth.families import ARCHITECTURES
from forkctl.models.synth.families.parts import Settings, Sizes
from forkctl.models.synth.shapes import Shape


def describe(name: str, shape: Shape) -> Header:
    general: dict[str, Any] = {
        "general.architecture": shape.architecture,
        "general.name": SYNTHETIC + name,
        "tokenizer.ggml.model": "llama",
    }
    if not shape.plain:
        general |= {
            "general.file_type": int(mixes.MIXES[shape.type].file_type),
            weights.VERSION_KEY: weights.VERSION,
        }
    settings = {f"{shape.architecture}.{key}": value for key, value in _settings(shape).items()}
    architecture = ARCHITECTURES[shape.architecture]
    slots = _slots(None, architecture.outside(shape))
    for layer in range(shape.blocks):
        slots += _slots(layer, architecture.layer(shape, layer))
    return Header(general | settings, tuple(map(_tensor, slots, mixes.types_of(shape, slots))))


def _slots(layer: int | None, sizes: Sizes) -> list[mixes.Slot]:
    return [
        mixes.Slot(
            layer, name if name.endswith((".bias", ".scale", "ssm_a", "ssm_d")) else f"{name}.weight", size
        )
        for name, size in sizes.items()
    ]


def _tensor(slot: mixes.Slot, kind: str) -> Tensor:
    block, block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    prefix = "" if slot.layer is None else f"blk.{slot.layer}."
    return Tensor(prefix + slot.name, slot.size, kind, math.prod(slot.size) // block * block_size)


def _settings(shape: Shape) -> Settings:
    settings: Settings = {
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
    settings |= ARCHITECTURES[shape.architecture].settings(shape)
    return {key: value for key, value in settings.items() if value is not None}
