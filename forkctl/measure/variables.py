"""What llama.cpp's environment variables mean, and so what a typed value should become."""

import contextlib
import re

from forkctl.declaration import UNDECLARED, Declared
from forkctl.measure import privacy
from forkctl.typed import as_list, parse_count, parse_switch, switch_of

GRAPHS = "GGML_CUDA_DISABLE_GRAPHS"
PLACING = ("LLAMA_ARG_DEVICE", "LLAMA_ARG_SPLIT_MODE", "LLAMA_ARG_TENSOR_SPLIT", "LLAMA_ARG_MAIN_GPU")
UPSTREAM_PAD = 256
CUDA_PAD = 4096
"""A context is a multiple of this, which leaves room for the pad that a fork chooses by itself."""

# Upstream tests only whether these are set, in the pinned version or in earlier ones. Leaving one unset means
# "off" in all versions, so that is the one way to write it.
_BY_PRESENCE = re.compile(
    r"LLAMA_ARG_NO_\w+|LLAMA_KV_ROWS_DISABLE|GGML_DISABLE_VULKAN|GGML_NO_BACKTRACE|GGML_VK_DISABLE_\w+"
    r"|GGML_CUDA_(DISABLE_GRAPHS|P2P|ENABLE_UNIFIED_MEMORY|NO_PINNED|REGISTER_HOST|FORCE_CUBLAS_COMPUTE_\w+)"
)
# Lists, JSON, paths and free text.
_HOLDS_COMMAS = re.compile(
    r"LLAMA_ARG_(\w+_)?(RPC|DEVICE|OVERRIDE_\w+|TENSOR_SPLIT|FIT_TARGET|ALIAS|TAGS|SHARD|HOST|TOOLS|CORS_\w+|RATES"
    r"|SPEC_TYPE|SAMPLERS|KWARGS|CONFIG|JSON|TEMPLATE|MESSAGE|PREFIX|PROMPT|PATH|FILE|DIR|URL|PRESET)"
    r"|\w+_VISIBLE_DEVICES|OMP_PLACES|OMP_PROC_BIND|\w+_AFFINITY"
)


def is_llama(name: str) -> bool:
    return name.upper().startswith(("LLAMA_", "GGML_"))


def kind_of(name: str, declared: Declared) -> str | None:
    return declared[name].kind if name in declared else None


def pad_variable(declared: Declared) -> str:
    """Empty if the fork has none."""
    return next((name for name, variable in declared.items() if variable.kind == "pad"), "")


def acts_by_presence(name: str, declared: Declared = UNDECLARED) -> bool:
    return kind_of(name, declared) == "presence" or bool(_BY_PRESENCE.fullmatch(name))


def holds_commas(name: str, declared: Declared = UNDECLARED) -> bool:
    return kind_of(name, declared) in ("cpus", "text") or bool(_HOLDS_COMMAS.fullmatch(name))


def axis(name: str, typed: object, declared: Declared = UNDECLARED) -> list[str | None]:
    """The values that the variable takes. None: not set."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"`{name}` is not the name of a variable; write `NAME: value`")
    if privacy.looks_secret(name):
        raise ValueError(f"{name} looks like a secret, and a matrix is stored with its results; remove it")
    numeric = (is_llama(name) or name in declared) and not holds_commas(name, declared)
    values = split_numbers(typed) if numeric else as_list(typed)
    if not values or not all(
        isinstance(value, str | int | None) and "\0" not in str(value) for value in values
    ):
        raise ValueError(f"{name} needs a value, or a list of values such as [null, 1]")
    return [None if value is None else _meant(name, str(value), kind_of(name, declared)) for value in values]


def split_numbers(typed: object) -> list[object]:
    """Like `as_list`, but `256,4096` is a list too. `1,024` is left for `parse_count` to question."""
    if isinstance(typed, str) and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", typed):
        return as_list(re.sub(r"[,;]", ", ", typed))
    return as_list(typed)


def _meant(name: str, text: str, kind: str | None) -> str:
    switch = switch_of(text)
    if kind == "cpus":
        return text if switch is None else "auto" if switch else "off"
    if kind == "text":
        return text
    if kind == "switch":
        return str(int(parse_switch(text)))
    if kind == "pad" or (kind == "count" and switch is not False):
        return str(parse_count(text))
    if name.startswith("LLAMA_ARG_") and text.lower() in ("yes", "no"):  # which it takes for off, or rejects
        return "true" if switch else "false"
    if switch is not None:
        # llama.cpp reads its own with atoi, to which `on` is 0. Its options and other programs take words.
        return (
            str(int(switch))
            if kind or (is_llama(name) and not name.startswith("LLAMA_ARG_"))
            else text.lower()
        )
    if is_llama(name) or name.startswith(("OMP_", "CUDA_")):
        with contextlib.suppress(ValueError):
            return str(parse_count(text))
    return text


def pad_step(value: str) -> int:
    """The step that a fork makes of a value of its `pad` variable."""
    return round_up(min(int(value), 1 << 20), UPSTREAM_PAD)


def round_up(number: int, step: int) -> int:
    return max(1, -(-number // step)) * step
