"""Finds the values that llama.cpp would read only in part: to it `-c 8k` is 8, and `--temp 0,7` is 0."""

import contextlib
import re

from forkctl.measure.drivers import Problem
from forkctl.measure.plan.options import Option
from forkctl.typed import parse_count

# What the help calls a value that is a number. `N` stands for whole numbers and fractions alike.
_NUMBER = re.compile(r"N|INDEX|PORT|SECONDS|SEED|<(n|i|MiB|0\|1|0\.\.\.\w+|-1\|[\d|]+)>")
_FRACTION = re.compile(r"F|P|L|SIMILARITY")
_TAKES_FRACTIONS = re.compile(
    r"--(temp|top-p|min-p|top-n|xtc-|typical|\w+-penalty$|dry-(multiplier|base)|adaptive-|dynatemp-"
    r"|mirostat-(lr|ent)|rope-|yarn-(ext|attn|beta)|video-fps|.*-thold$|.*-p-(min|split)$)"
)
_LISTS = {"N0,N1,N2,...": False, "P0,P1,...": False, "MiB0,MiB1,MiB2,...": True}
_WHOLE = r"[-+]?\d+"
_ANY = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf"
_WORDS = ("auto", "all")
_SWITCHES = ("on", "enabled", "true", "1", "off", "disabled", "false", "0")
# Those of upstream's other variables that it reads with atoi. A fork declares the kinds of its own.
_COUNTED = re.compile(
    r"\w+_DEBUG|LLAMA_(TRACE|GRAPH_REUSE_DISABLE|ATTN_ROT_DISABLE|SET_ROWS)|GGML_OP_OFFLOAD_MIN_BATCH"
    r"|GGML_CUDA_(GRAPH_OPT|GRAPH_CHUNK_SIZE|PDL|DEVICES|DISABLE_FUSION)"
)


def is_number(option: Option) -> bool:
    return bool(_NUMBER.fullmatch(option.value or "") or _FRACTION.fullmatch(option.value or ""))


def is_whole(option: Option) -> bool:
    return bool(_NUMBER.fullmatch(option.value or "")) and not any(
        map(_TAKES_FRACTIONS.match, option.spellings)
    )


def of_option(name: str, value: str, option: Option, sweeps: bool = False) -> Problem | None:
    """`name` is the flag or the variable. `sweeps` is for llama-bench, which makes several tests of a list."""
    shown = f"{name} {value}" if name.startswith("-") else f"{name}={value}"
    if sweeps and ("," in value or (is_number(option) and re.match(r"\d+-\d", value))):
        return Problem(
            f"With `{shown}` llama-bench would run several tests in one cell.",
            f"Make it an axis, as with `--flag {name.lstrip('-')}=A,B`.",
        )
    if option.value == "" and value not in _SWITCHES:
        return Problem(f"llama.cpp takes `{shown}` for neither on nor off.", "Write 1 or 0.")
    if option.value in _LISTS:
        parts, whole = re.split("[,/]+", value), _LISTS[option.value]
    elif is_number(option) and not (value in _WORDS and any("gpu-layers" in s for s in option.spellings)):
        parts, whole = [value], is_whole(option)
    else:
        return None
    if all(re.fullmatch(_WHOLE if whole else _ANY, part.strip(), re.ASCII | re.IGNORECASE) for part in parts):
        return None
    return _misread(shown, value, whole, option.value == "<0|1>")


def of_variable(name: str, value: str) -> Problem | None:
    """For a variable that belongs to no option."""
    if name.startswith(("LLAMA_", "GGML_")) and _COUNTED.fullmatch(name) and not re.fullmatch(_WHOLE, value):
        return _misread(f"{name}={value}", value, whole=True, switch=False)
    return None


def _misread(shown: str, value: str, whole: bool, switch: bool) -> Problem:
    fix = "Write 0 or 1." if switch else "Write a whole number." if whole else "Write a number, such as 0.5."
    with contextlib.suppress(ValueError):
        fix = f"Write {parse_count(value)}."
    return Problem(
        f"`{shown}` is not a {'whole ' if whole else ''}number to llama.cpp, which stops at the first "
        "character that does not belong to one.",
        fix,
    )
