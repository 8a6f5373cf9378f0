"""Reads the log-probabilities that llama-perplexity saves, and compares two such files.

Its own comparison prints six decimals of a sum that leaves out the unlikely tokens, so it cannot tell a file
from its copy, nor measure differences as small as rounding makes in an F16 model.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forkctl.host import resources
from forkctl.measure.child import CellError
from forkctl.runs.quality import Score

_MAGIC = b"_logits_"
_HEADER_BYTES = len(_MAGIC) + 12


def ends_before_the_text(file: Path) -> bool:
    """llama-perplexity saves the magic and the context, and then stops if the text has too few tokens."""
    return file.exists() and file.stat().st_size == len(_MAGIC) + 4


@dataclass(frozen=True)
class Dump:
    tokens: NDArray[np.int32]
    ranges: NDArray[np.float32]
    """For each scored token a step and a least value."""
    codes: NDArray[np.uint16]
    """For each scored token and each word of the vocabulary, the steps above that value."""
    answers: NDArray[np.int32]
    """The scored tokens."""

    @classmethod
    def read(cls, file: Path) -> Self:
        size = file.stat().st_size if file.exists() else 0
        if size < _HEADER_BYTES or np.fromfile(file, np.uint8, len(_MAGIC)).tobytes() != _MAGIC:
            raise CellError("llama-perplexity saved no probabilities")
        context, vocabulary, chunks = map(int, np.fromfile(file, "<u4", 3, offset=len(_MAGIC)))
        start = _HEADER_BYTES + 4 * chunks * context
        rows, width = chunks * (context - 1 - context // 2), 4 + vocabulary + vocabulary % 2
        if min(rows, vocabulary) < 1 or size != start + 2 * rows * width:
            raise CellError("llama-perplexity saved only some probabilities; is the temporary folder full?")
        data = np.asarray(np.memmap(file, "<u2", "r", start, (rows, width)))
        tokens = np.fromfile(file, "<i4", chunks * context, offset=_HEADER_BYTES)
        answers = tokens.reshape(chunks, context)[:, context // 2 + 1 :].ravel()
        return cls(tokens, data[:, :4].copy().view("<f4"), data[:, 4 : 4 + vocabulary], answers)

    @property
    def perplexity(self) -> float:
        """llama-perplexity logs it too, but on a busy machine it often exits before that line is written."""
        step, least = self.ranges.astype(np.float64).T
        return float(np.exp(-np.mean(least + step * self.codes[np.arange(len(step)), self.answers])))

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.ranges).all())

    def against(self, base: Self) -> Score:
        if self.codes.shape != base.codes.shape or not np.array_equal(self.tokens, base.tokens):
            raise CellError("its tokens are not the baseline's, so their probabilities cannot be compared")
        if not (self.finite and base.finite):
            return Score()
        with ThreadPoolExecutor(min(8, resources.usable_cpus())) as pool:
            kl, same_top, equal = np.array(
                list(pool.map(lambda row: self._row(base, row), range(len(self.codes))))
            ).T
        return Score(
            perplexity=self.perplexity,
            kl=kl.mean(),
            largest_kl=kl.max(),
            same_top=same_top.mean(),
            identical=bool(equal.all()),
        )

    def _row(self, base: Self, row: int) -> tuple[float, bool, bool]:
        own, theirs = self.codes[row], base.codes[row]
        if np.array_equal(self.ranges[row], base.ranges[row]) and np.array_equal(own, theirs):
            return 0.0, True, True
        # The file raises every logit to at least 16 below the largest. Where both did, nothing is known.
        known = np.flatnonzero(own | theirs)
        log_p, log_q = (
            codes[known] * step + least
            for codes, (step, least) in ((theirs, base.ranges[row]), (own, self.ranges[row]))
        )
        return divergence(log_p, log_q), bool(own.argmax() == theirs.argmax()), False


def divergence(log_p: NDArray[np.float32], log_q: NDArray[np.float32]) -> float:
    """KL(p || q), as the sum of p log(p/q) - p + q. No term is negative, so none cancels another's digits."""
    change = log_q - log_p
    return float((np.exp(log_p) * (np.expm1(change) - change)).sum())
