"""Looks into a cell's extra flags."""

import functools
import itertools
import re
from collections.abc import Sequence

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")

DEVICES = ("-dev", "--device", "-sm", "--split-mode", "-ts", "--tensor-split", "-mg", "--main-gpu")
GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
FIT = ("--fit", "-fit")
THREADS = ("-t", "--threads")
FLASH_ATTENTION = ("-fa", "--flash-attn")
KV_TYPES = ("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
DRAFT_KV_TYPES = (
    *("-ctkd", "--cache-type-k-draft", "--spec-draft-type-k"),
    *("-ctvd", "--cache-type-v-draft", "--spec-draft-type-v"),
)


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word.partition("=")[0]))


def flags(args: Sequence[str]) -> list[str]:
    """llama.cpp takes `_` for `-` in long flags."""
    return [word.replace("_", "-") for word in args if is_flag(word)]


def has(args: Sequence[str], names: Sequence[str]) -> bool:
    return any(flag in names for flag in flags(args))


def values(args: Sequence[str], names: Sequence[str]) -> list[str]:
    return [value for flag, value in itertools.pairwise(args) if flag.replace("_", "-") in names]


def pairs(args: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag with the word after it, which is the next flag if it has no value."""
    return [(flag.replace("_", "-"), value) for flag, value in itertools.pairwise(args) if is_flag(flag)]


def grouped(args: Sequence[str]) -> list[tuple[str, ...]]:
    """Each flag with its values."""
    starts = [index for index, word in enumerate(args) if is_flag(word)]
    return [tuple(args[start:end]) for start, end in zip(starts, [*starts[1:], len(args)], strict=False)]


def number(args: Sequence[str], names: Sequence[str]) -> int | None:
    return next((int(value) for value in reversed(values(args, names)) if value.isdecimal()), None)


def without(args: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Drops flags that take one value."""
    return tuple(
        word for i, word in enumerate(args) if word not in names and (i == 0 or args[i - 1] not in names)
    )


@functools.cache
def flags_in_help(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"(?<![\w-])" + _FLAG.pattern, text))
