"""The statistics, on plain arrays of log ratios. scripts/simulate_verdicts.py measures their error rates."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Verdict = Literal["faster", "slower", "same", "undecided"]

# Of the 5% of runs that may hold a wrong interval, a tenth is kept back for noise that is not normal.
ERROR_RATE = 0.045
FIRST_LOOK = 4
# With few pairs the noise is poorly known, and sibling cells help. With many, outliers are the trouble.
BORROW_BELOW = 10
TRIM_FROM = 14
# The narrower of a cell's own and its borrowed interval counts, so they split its error rate.
_OWN_SHARE, _BORROWED_SHARE = 0.2, 0.8
_WIDEST = 20.0  # keeps exp() finite


def looks(cap: int) -> list[int]:
    """The numbers of pairs at which `rounds: auto` may stop a cell: 4, 6, 9, 14, ... and the cap."""
    found, pairs = [], FIRST_LOOK
    while pairs < cap:
        found.append(pairs)
        pairs = math.ceil(pairs * 1.5)
    return [*found, cap]


def error_rate(comparisons: int, times_looked: int = 1) -> float:
    """One interval's part of the run's error rate, by Bonferroni's inequality."""
    return ERROR_RATE / (max(comparisons, 1) * times_looked)


def t_critical(freedom: ArrayLike, alpha: float | Floats) -> Floats:
    from scipy.special import stdtrit

    return np.asarray(-stdtrit(freedom, alpha / 2), dtype=np.float64)


def estimate(log_ratios: Floats, alpha: float) -> tuple[Floats, Floats]:
    """The centre and half-width of each row's interval.

    The last two axes are the cells that share a baseline and their two or more pairs. A row of NaN is absent.
    """
    pairs = log_ratios.shape[-1]
    trimmed = pairs // 10 if pairs >= TRIM_FROM else 0
    kept = pairs - 2 * trimmed
    middle = np.sort(log_ratios, axis=-1)[..., trimmed : pairs - trimmed]
    winsorized = np.clip(log_ratios, middle[..., :1], middle[..., -1:])
    # Yuen's variance of a trimmed mean. With nothing trimmed it is that of the mean.
    variance = winsorized.var(axis=-1) * pairs / (kept * (kept - 1))
    # Its usual degrees of freedom are too many in the far tail that a large run reaches.
    width = t_critical(kept - 1 - trimmed, alpha) * np.sqrt(variance)
    if pairs < BORROW_BELOW:
        siblings = np.maximum(np.isfinite(variance).sum(axis=-1, keepdims=True), 1)
        pooled = np.nansum(variance, axis=-1, keepdims=True) / siblings
        # Satterthwaite's degrees of freedom for variances of differences that share one term.
        freedom = (pairs - 1) * 4 * siblings / (siblings + 3)
        borrowed = t_critical(freedom, alpha * _BORROWED_SHARE) * np.sqrt(np.maximum(variance, pooled))
        own = t_critical(pairs - 1, alpha * _OWN_SHARE) * np.sqrt(variance)
        # However quiet its siblings, a cell can use up no more than the error rate of them all.
        least = t_critical(pairs - 1, alpha * _BORROWED_SHARE * siblings) * np.sqrt(variance)
        width = np.where(siblings > 1, np.clip(borrowed, least, own), width)
    return middle.mean(axis=-1), np.minimum(width, _WIDEST)


def unpaired_width(parts: Sequence[tuple[float, float]], alpha: float) -> float:
    """Welch's half-width for a sum of independent errors: each a variance, and its degrees of freedom."""
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0.0
    inverse_freedom = sum((variance / total) ** 2 / freedom for variance, freedom in parts)
    return min(float(t_critical(1 / max(inverse_freedom, 1e-9), alpha)) * math.sqrt(total), _WIDEST)


def verdicts(centre: ArrayLike, width: ArrayLike, margin: float) -> NDArray[np.str_]:
    """An interval within the margin is `same`, even if it leaves out 1."""
    low, high = np.exp(np.subtract(centre, width)), np.exp(np.add(centre, width))
    cases = [(low >= 1 - margin) & (high <= 1 + margin), low > 1, high < 1]
    return np.select(cases, ["same", "faster", "slower"], "undecided")
