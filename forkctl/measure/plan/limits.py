"""Refuses a matrix that would be too large to plan or store, from its axes alone."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from forkctl.errors import InputError

MAX_CELLS = 10_000
MAX_VALUE_BYTES = 100_000
"""Linux starts no program with an argument or a variable of over 128 KiB."""
MAX_SETTINGS = 500_000
MAX_BYTES = 50_000_000


def enforce(name: str, axes: Mapping[str, Sequence[Any]], cells: int, exclusions: int) -> None:
    """`cells` may be any number. The other limits count every cell as large as the largest."""
    if cells > MAX_CELLS:
        count = f"{cells:,}" if cells < 10**15 else "over 10^15"
        raise InputError(
            f"{name}: the matrix has {count} cells, and the limit is {MAX_CELLS:,}.",
            "Shorten its axes, or split it into several runs.",
        )
    if cells * (len(axes) + exclusions) > MAX_SETTINGS:
        raise InputError(
            f"{name}: {cells:,} cells times {len(axes) + exclusions:,} axes and exclusions is over the limit "
            f"of {MAX_SETTINGS:,}.",
            "Use fewer variables, flags or exclusions, or split it into several runs.",
        )
    cell_bytes = 0
    for axis, values in axes.items():
        try:
            size = max((len(json.dumps([axis, v], ensure_ascii=False).encode()) for v in values), default=0)
        except UnicodeEncodeError:
            raise InputError(
                f"{name}: a value of `{axis.lstrip('$')}` is not UTF-8, so it cannot be stored with the results.",
                "Type it again. If it is a path, rename the file or make a link to it.",
            ) from None
        if size > MAX_VALUE_BYTES:
            raise InputError(
                f"{name}: a value of `{axis.lstrip('$'):.40}` has {size:,} bytes, and the limit is "
                f"{MAX_VALUE_BYTES:,}.",
                "Put long text in a file, and name the file.",
            )
        cell_bytes += size
    if cells * cell_bytes > MAX_BYTES:
        raise InputError(
            f"{name}: {cells:,} cells of up to {cell_bytes:,} bytes are over the limit of "
            f"{MAX_BYTES // 10**6} MB of settings.",
            "Put long text in a file and name the file, or split the matrix into several runs.",
        )
