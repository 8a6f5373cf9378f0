"""Random quantised blocks. Every bit is random but for each block's scale, so nothing has to be quantised."""

from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class _Format:
    offset: int
    """Of the scale, in bytes."""
    spread: float
    """The root mean square of a block's weights when its scale is 1 and all else is random."""
    mean_quant: float = 0.0
    """Of a type with unsigned quants. Its second scale, for the minimums, takes this mean away.

    It is negative where the minimums are added, and not subtracted.
    """


_FORMATS = {
    "Q8_0": _Format(0, 73.9),
    "Q4_0": _Format(0, 4.64),
    "Q4_K": _Format(0, 258.3, 7.5),
    "Q5_K": _Format(0, 526.9, 15.5),
    "Q6_K": _Format(208, 1365.0),
    "Q5_0": _Format(0, 9.248),
    "Q5_1": _Format(0, 9.235, -15.5),
    "Q2_K": _Format(80, 13.88, 1.5),
    "Q3_K": _Format(108, 43.32),
    "IQ1_S": _Format(0, 7.225),
    "IQ1_M": _Format(48, 7.202),
    "IQ2_XXS": _Format(0, 53.41),
    "IQ2_XS": _Format(0, 55.83),
    "IQ2_S": _Format(0, 56.38),
    "IQ3_XXS": _Format(0, 142.4),
    "IQ3_S": _Format(0, 140.1),
    "IQ4_NL": _Format(0, 67.46),
    "IQ4_XS": _Format(0, 1246.0),
    "MXFP4": _Format(0, 2.93),
}
# A block's first random byte chooses one of these. They differ, so that reading the wrong block's scale shows.
_FACTORS = np.linspace(0.6, 1.35, 256)


def set_scales(blocks: NDArray[np.uint8], kind: str, deviation: float) -> None:
    """Makes rows of random bytes into blocks whose weights have mean 0 and this standard deviation."""
    if kind in ("F16", "BF16"):
        halves = blocks.view("<u2")
        halves[:] = _halves(kind, deviation).take(halves)
        return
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
    chosen, column = table.take(blocks[:, layout.offset]), layout.offset // table.itemsize
    if kind == "IQ1_M":  # its scale lies in the top four bits of four words
        words = blocks.view("<u2")[:, column:]
        words[:] = words & 0x0FFF | chosen.astype("<u2")[:, None] >> np.arange(0, 16, 4, dtype="<u2") << 12
    else:
        blocks.view(table.dtype)[:, column] = chosen


@cache
def _halves(kind: str, deviation: float) -> NDArray[np.uint16]:
    """A weight for each value of two random bytes."""
    weights = np.linspace(-1, 1, 1 << 16, dtype="<f4") * np.float32(deviation * 3**0.5)
    return np.asarray(gguf.quantize(weights, gguf.GGMLQuantizationType[kind]).view("<u2"))
