"""llama-bench's settings: their names, spellings and defaults in each format, version and fork."""

import re
from pathlib import PureWindowsPath
from typing import Any

MARKDOWN_NAMES = {
    "model": "model_type",
    "size": "model_size",
    "params": "model_n_params",
    "backend": "backends",
    "ngl": "n_gpu_layers",
    "sm": "split_mode",
    "threads": "n_threads",
    "nkvo": "no_kv_offload",
    "fa": "flash_attn",
    "mmap": "use_mmap",
    "dio": "use_direct_io",
    "lm": "load_mode",
    "embd": "embeddings",
    "nopo": "no_op_offload",
    "noh": "no_host",
    "rpk": "repack",
    "dev": "devices",
    "ts": "tensor_split",
    "ot": "tensor_buft_overrides",
    "fitt": "fit_target",
    "fitc": "fit_min_ctx",
    # ik_llama.cpp's own.
    "mla": "mla_attn",
    "amb": "attn_max_batch",
    "gr": "reuse",
    "defer": "defer_experts",
    "thp": "use_thp",
    "fmoe": "fused_moe",
    "ger": "grouped_er",
    "no-fug": "no_fused_up_gate",
    "no-ooae": "no_ooae",
    "cuda": "cuda_params",
}

# Markdown omits a column that has its default, and a build from before a setting behaves as by its default.
# These are the defaults that do not depend on the build or the machine.
_OFF = """cpu_strict n_cpu_moe main_gpu no_kv_offload embeddings no_op_offload no_host fit_target fit_min_ctx
    attn_max_batch rtr mqkv muge defer_experts use_thp grouped_er no_fused_up_gate no_ooae rcache sas max_gpu"""
_DEFAULTS = dict.fromkeys(_OFF.split(), "0") | {
    "n_batch": "2048",
    "n_ubatch": "512",
    "cpu_mask": "0x0",
    "poll": "50",
    "type_k": "f16",
    "type_v": "f16",
    "split_mode": "layer",
    "devices": "auto",
    "tensor_split": "0",
    "tensor_buft_overrides": "none",
    "use_mmap": "1",
    "lazy_mode": "auto",
    "repack": "1",
    "ser": "-1,0",
    "cuda_params": "",
}
_IK_FIELDS = frozenset(("mla_attn", "fused_moe", "attn_max_batch", "rtr", "override_tensor", "test"))
# Its `repack` is another feature than upstream's.
_IK_NAMES = {"repack": "rtr", "override_tensor": "tensor_buft_overrides"}
_NOT_SETTINGS = re.compile(
    r"(avg|stddev|samples)_.s|n_(prompt|gen|depth)|model_(size|n_params)|test|test_time|build_number|"
)
_SPELLINGS = {"true": "1", "false": "0", "on": "1", "off": "0"}


def is_from_ik(fields: dict[str, Any]) -> bool:
    return not _IK_FIELDS.isdisjoint(fields)


def settings_of(fields: dict[str, Any]) -> dict[str, str]:
    """Spelt alike, whichever llama-bench wrote them and in whichever format."""
    names = _IK_NAMES if is_from_ik(fields) else {}
    settings = {}
    for field, value in fields.items():
        name, text = names.get(field, field), " ".join(str(value).split())
        if _NOT_SETTINGS.fullmatch(name) or value is None or (not text and name in _DEFAULTS):
            continue
        if name == "model_filename":
            text = PureWindowsPath(text).name
        elif name == "flash_attn" and text == "auto":
            text = "-1"
        elif name != "ser":
            text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)
        settings[name] = _SPELLINGS.get(text.lower(), text)
    return settings | {name: value for name, value in _DEFAULTS.items() if name not in settings}
