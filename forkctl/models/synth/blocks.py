"""Random quantised blocks. Every bit is random but for each block's scale, so nothing has to be quantised."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class _Format:
    offset: int
    """Of the scale, in bytes."""
    spread: float
    """The root mean square of a block's weights when its scale is 1 and all else is random."""
    mean_quant: float = 0.0
    """Of a type with unsigned quants. Its second scale, for the minimums, takes this mean away."""


_FORMATS = {
    "Q8_0": _Format(0, 73.9),
    "Q4_0": _Format(0, 4.64),
    "Q4_K": _Format(0, 258.3, 7.5),
    "Q5_K": _Format(0, 526.9, 15.5),
    "Q6_K": _Format(208, 1365.0),
    "IQ4_XS": _Format(0, 1246.0),
    "MXFP4": _Format(0, 2.93),
}
# A block's first random byte chooses one of these. They differ, so that reading the wrong block's scale shows.
_FACTORS = np.linspace(0.6, 1.35, 256)


def set_scales(blocks: NDArray[np.uint8], kind: str, deviation: float) -> None:
    """Makes rows of random bytes into blocks whose weights have mean 0 and this standard deviation."""
    layout = _FORMATS[kind]
    scales = _FACTORS * deviation / layout.spread
    table: NDArray[np.generic]
    if kind == "MXFP4":
        table = (127 + np.round(np.log2(scales))).astype(np.uint8)
    elif layout.mean_quant:
        table = np.stack([scales, scales * layout.mean_quant], axis=1).astype("<f2").view("<u4").ravel()
    else:
        # Signed quants do not quite average 0, so the scales take both signs, or every row would lean one way.
        table = (scales * np.resize([1, -1], len(scales))).astype("<f2").view("<u2")
    blocks.view(table.dtype)[:, layout.offset // table.itemsize] = table.take(blocks[:, layout.offset])
