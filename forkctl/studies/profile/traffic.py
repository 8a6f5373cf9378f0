"""How many bytes one decode step must move through the memory bus."""

import re
from collections.abc import Sequence

from gguf import GGML_QUANT_SIZES

from forkctl.measure import arguments
from forkctl.models.header import Header
from forkctl.runs.record import Sample, Settings

# A step reads one row of these for each stream, which is too little to count.
_LOOKUP_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight")
# Where a file has a window and no pattern, llama.cpp gives the whole context to the last of so many layers.
_WINDOW_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone-moe", "exaone4", "mellum", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
}
_BYTES_A_VALUE = {kind.name: size / block for kind, (block, size) in GGML_QUANT_SIZES.items()} | {
    "F8_E4M3": 1
}


def bytes_a_step(header: Header, settings: Settings) -> float:
    """The active weights, and each stream's cache and recurrent state, on average over the last turn."""
    start = settings.depth + (settings.turns - 1) * (settings.prompt + settings.generate)
    # The layers that predict further tokens come last, and run only to draft.
    layers = _setting(header, "block_count") - _setting(header, "nextn_predict_layers")
    names = {tensor.name for tensor in header.tensors}
    a_stream = 0.0
    for layer in range(layers):
        if f"blk.{layer}.attn_output.weight" in names:
            tokens = _mean_length(start, settings.generate, _window(header, layer))
            a_stream += tokens * _cache_a_token(header, layer, settings)
        if f"blk.{layer}.ssm_conv1d.weight" in names:
            a_stream += 2 * _state(header)  # it is read, and written back whole
    return _weights(header, layers, settings.concurrency) + settings.concurrency * a_stream


def bytes_moved(header: Header, settings: Settings, sample: Sample, tokens: int) -> float | None:
    """For so many tokens of all streams. None with drafts, where a step yields any number of tokens."""
    if sample.speculative:
        return None
    return tokens / settings.concurrency * bytes_a_step(header, settings)


def _weights(header: Header, layers: int, streams: int) -> float:
    # Each stream chooses its own experts, and one that several choose is read once.
    chosen = _setting(header, "expert_used_count") / max(1, _setting(header, "expert_count"))
    experts_read = 1 - (1 - chosen) ** streams
    total = 0.0
    for tensor in header.tensors:
        in_layer = re.match(r"blk\.(\d+)\.", tensor.name)
        is_output = tensor.name == "token_embd.weight" and header.tied
        if (tensor.name in _LOOKUP_TABLES and not is_output) or (in_layer and int(in_layer[1]) >= layers):
            continue
        total += tensor.size * (experts_read if "_exps." in tensor.name else 1)
    return total


def _window(header: Header, layer: int) -> int:
    """0 for a layer that attends to the whole context."""
    default = _WINDOW_PERIODS.get(header.architecture, 1)
    pattern = header.metadata.get(f"{header.architecture}.attention.sliding_window_pattern", default)
    slides = (
        any(pattern[layer : layer + 1]) if isinstance(pattern, list) else not pattern or (layer + 1) % pattern
    )
    return _setting(header, "attention.sliding_window") if slides else 0


def _mean_length(start: int, generated: int, window: int) -> float:
    if not window or start + generated <= window:
        return start + generated / 2
    growing = max(0, window - start)
    return window - growing**2 / 2 / max(1, generated)


def _cache_a_token(header: Header, layer: int, settings: Settings) -> float:
    heads = _setting(header, "attention.head_count", layer)
    kv_heads = _setting(header, "attention.head_count_kv", layer, heads)
    key, value = (
        _setting(
            header, f"attention.{name}_length", layer, _setting(header, "embedding_length") // (heads or 1)
        )
        for name in ("key", "value")
    )
    if _window(header, layer):
        key = _setting(header, "attention.key_length_swa", layer, key)
        value = _setting(header, "attention.value_length_swa", layer, value)
    if _setting(header, "attention.key_length_mla"):
        value = 0  # with latent attention the values are a part of the keys
    return kv_heads * (
        key * _bytes_a_value(settings, ("-ctk", "--cache-type-k"), "LLAMA_ARG_CACHE_TYPE_K")
        + value * _bytes_a_value(settings, ("-ctv", "--cache-type-v"), "LLAMA_ARG_CACHE_TYPE_V")
    )


def _bytes_a_value(settings: Settings, flags: Sequence[str], variable: str) -> float:
    name = [settings.env.get(variable) or "f16", *arguments.values(settings.args, flags)][-1]
    return float(_BYTES_A_VALUE.get(name.upper(), 2))


def _state(header: Header) -> int:
    """Of a Mamba or delta-net layer, in F32: the state itself, and the last inputs of its convolution."""
    inner, size = _setting(header, "ssm.inner_size"), _setting(header, "ssm.state_size")
    channels = inner + 2 * _setting(header, "ssm.group_count") * size
    return 4 * (inner * size + max(0, _setting(header, "ssm.conv_kernel") - 1) * channels)


def _setting(header: Header, key: str, layer: int = 0, default: int = 0) -> int:
    """A file may give one value for all layers, or one for each."""
    value = header.metadata.get(f"{header.architecture}.{key}")
    if isinstance(value, list):
        value = value[layer] if layer < len(value) else None
    return value if isinstance(value, int) else default
