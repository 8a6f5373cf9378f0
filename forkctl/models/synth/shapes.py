"""The sizes and settings of each synthetic model. All but the first three are those of a published model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    """The width of the dense feed-forward network, or of the shared expert."""
    vocabulary: int
    type: str
    """A mix of tensor types, from `mixes.MIXES`."""
    architecture: str = "llama"
    head_size: int = 128
    tied: bool = False
    """Whether the token embedding is also the output matrix."""
    experts: int = 0
    experts_used: int = 0
    expert_width: int = 0
    period: int = 1
    """One layer in so many attends to the whole context. The others have a window, or are recurrent."""
    mtp: bool = False
    """Whether a block for multi-token prediction follows the layers. llama.cpp loads it only to draft."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """More metadata, without the architecture's prefix."""
    plain: bool = True
    """Whether every matrix has the one type, and every norm weight is 1."""

    @property
    def blocks(self) -> int:
        return self.layers + self.mtp

    @property
    def full_attention(self) -> list[bool]:
        """For each layer. A model that is cut shorter than its period still ends with such a layer."""
        period = min(self.period, self.layers)
        return [(layer + 1) % period == 0 for layer in range(self.layers)]


def _real(architecture: str, context: int, rope_base: float, *sizes: Any, **more: Any) -> Shape:
    settings = {
        "context_length": context,
        "rope.freq_base": rope_base,
        "attention.layer_norm_rms_epsilon": 1e-5 if architecture in ("llama", "gpt-oss") else 1e-6,
    }
    more["settings"] = settings | more.get("settings", {})
    return Shape(*sizes, architecture=architecture, plain=False, **more)  # type: ignore[misc]


_DELTA_NET = {
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
_GEMMA3 = {
    "attention.sliding_window": 1024,
    "rope.freq_base_swa": 1e4,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0,
}
_GEMMA4 = {
    "attention.sliding_window": 1024,
    "attention.shared_kv_layers": 0,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "rope.freq_base_swa": 1e4,
}
_GPT_OSS = {
    "attention.sliding_window": 128,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}

# fmt: off
SHAPES = {
    # The sizes are: layers, width, heads, KV heads, feed-forward width and vocabulary.
    "tiny": Shape(2, 256, 2, 1, 512, 4096, "Q8_0"),
    "small": Shape(28, 1024, 16, 8, 3072, 151_936, "Q8_0"),
    "8b": Shape(32, 4096, 32, 8, 14_336, 128_256, "Q4_0"),
    "llama-1b": _real(
        "llama", 131_072, 5e5, 16, 2048, 32, 8, 8192, 128_256, "Q4_K_M", head_size=64, tied=True
    ),
    "qwen2-1.5b": _real("qwen2", 32_768, 1e6, 28, 1536, 12, 2, 8960, 151_936, "ROTATING", tied=True),
    "qwen3-8b": _real("qwen3", 40_960, 1e6, 36, 4096, 32, 8, 12_288, 151_936, "Q4_K_M"),
    "gemma3-4b": _real(
        "gemma3", 131_072, 1e6, 34, 2560, 8, 4, 10_240, 262_144, "Q4_K_M",
        head_size=256, tied=True, period=6, settings=_GEMMA3,
    ),
    "qwen35-9b": _real(
        "qwen35", 262_144, 1e7, 32, 4096, 16, 4, 12_288, 248_320, "Q4_K_M",
        head_size=256, period=4, mtp=True, settings=_DELTA_NET,
    ),
    "qwen36-27b": _real(
        "qwen35", 262_144, 1e7, 64, 5120, 24, 4, 17_408, 248_320, "Q4_K_M", head_size=256, period=4, mtp=True,
        settings=_DELTA_NET | {"ssm.time_step_rank": 48, "ssm.inner_size": 6144},
    ),
    "qwen3-30b-a3b": _real(
        "qwen3moe", 40_960, 1e6, 48, 2048, 32, 4, 6144, 151_936, "Q4_K_M",
        experts=128, experts_used=8, expert_width=768,
    ),
    "qwen36-35b-a3b": _real(
        "qwen35moe", 262_144, 1e7, 40, 2048, 16, 2, 512, 248_320, "Q4_K_M",
        head_size=256, experts=256, experts_used=8, expert_width=512, period=4, mtp=True, settings=_DELTA_NET,
    ),
    "gpt-oss-20b": _real(
        "gpt-oss", 131_072, 1.5e5, 24, 2880, 64, 8, 2880, 201_088, "MXFP4_MOE",
        head_size=64, experts=32, experts_used=4, expert_width=2880, period=2, settings=_GPT_OSS,
    ),
    "gemma4-26b-a4b": _real(
        "gemma4", 262_144, 1e6, 30, 2816, 16, 8, 2112, 262_144, "Q4_0",
        head_size=256, tied=True, experts=128, experts_used=8, expert_width=704, period=6, settings=_GEMMA4,
    ),
}
# fmt: on
