"""Which CUDA kernels a lean build keeps."""

from collections.abc import Iterable
from typing import Self

import pydantic

from forkctl.errors import InputError, suggest

KV_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "F8_E4M3")


class Kernels(pydantic.BaseModel, frozen=True):
    types: tuple[str, ...]
    """Of the matrices, named as in ggml without GGML_TYPE_."""
    head_sizes: tuple[int, ...]
    kv_types: tuple[str, ...]

    def cover(self, other: "Kernels") -> bool:
        return all(set(needed) <= set(getattr(self, name)) for name, needed in other)

    @classmethod
    def of(cls, types: Iterable[str], head_sizes: Iterable[int], kv_types: Iterable[str] = ()) -> Self:
        # F32 and F16 matrices appear in any model's graph, and the KV cache is one too without flash attention.
        kv = {"F32", "F16", *(name.upper() for name in kv_types)}
        for name in kv.difference(KV_TYPES):
            raise InputError(
                f"`{name.lower()}` is not a KV cache type.", suggest(name, map(str.lower, KV_TYPES))
            )
        return cls(
            types=tuple(sorted({*types, *kv})),
            head_sizes=tuple(sorted(set(head_sizes))),
            kv_types=tuple(sorted(kv)),
        )
