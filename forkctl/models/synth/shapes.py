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
    fewest_layers: int = 1
    """That hold one of each kind, where `period` does not say."""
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
        """For each block. A model that is cut shorter than its period still ends with such a layer."""
        period = min(self.period, self.layers)
        return [(layer + 1) % period == 0 or layer == self.layers for layer in range(self.blocks)]


def _real(architecture: str, context: int, rope_base: float, *sizes: Any, **more: Any) -> Shape:
    settings = {
        "context_length": context,
        "rope.freq_base": rope_base,
        "attention.layer_norm_rms_epsilon": 1e-6 if architecture.startswith(("qwen", "gemma")) else 1e-5,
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
_WIDE_DELTA_NET = _DELTA_NET | {"ssm.time_step_rank": 48, "ssm.inner_size": 6144}
_FLASH_NEXT = _WIDE_DELTA_NET | {
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 2,
    "ple.layer_multipliers": [3**27, 5**19, 7**16],  # any large odd numbers make a hash
}
_BIASED_ROUTER = {
    "expert_shared_count": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
}
_GLM = _BIASED_ROUTER | {
    "expert_gating_func": 2,  # a sigmoid
    "expert_weights_scale": 1.8,
    "leading_dense_block_count": 1,
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
}
_NEMOTRON = _BIASED_ROUTER | {
    "expert_weights_scale": 2.5,
    "attention.layer_norm_epsilon": 1e-5,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 8,
    "ssm.time_step_rank": 64,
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
        "qwen35", 262_144, 1e7, 64, 5120, 24, 4, 17_408, 248_320, "Q4_K_M",
        head_size=256, period=4, mtp=True, settings=_WIDE_DELTA_NET,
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
    "gemma4-e4b": _real(
        "gemma4", 131_072, 1e6, 42, 2560, 8, 2, 10_240, 262_144, "Q4_K_M", head_size=256, tied=True, period=6,
        settings=_GEMMA4 | {"attention.sliding_window": 512, "embedding_length_per_layer_input": 256},
    ),
    "glm47-flash": _real(
        "deepseek2", 202_752, 1e6, 47, 2048, 20, 1, 10_240, 154_880, "Q4_K_M",
        head_size=256, experts=64, experts_used=4, expert_width=1536, fewest_layers=2, settings=_GLM,
    ),
    "nemotron-30b-a3b": _real(
        "nemotron_h_moe", 262_144, 1e4, 52, 2688, 32, 2, 3712, 131_072, "Q4_K_M",
        experts=128, experts_used=6, expert_width=1856, fewest_layers=3, settings=_NEMOTRON,
    ),
    "qwen38-flash-next": _real(
        "qwen4exp", 262_144, 1e7, 48, 2560, 24, 2, 640, 248_320, "Q4_K_M",
        head_size=256, experts=512, experts_used=10, expert_width=640, period=4, mtp=True, settings=_FLASH_NEXT,
    ),
}
# fmt: on
