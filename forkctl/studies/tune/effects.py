"""Estimates what each choice does from all trials at once, which one noisy trial of a setting cannot show."""

from collections.abc import Sequence

import numpy as np

from forkctl.stats.intervals import Floats
from forkctl.studies.tune.record import Point

# What is assumed before the trials say otherwise, as variances of a logarithm, and how many trials it is worth.
_EFFECT, _NOISE, _INTERPLAY = 0.02**2, 0.02**2, 0.1
_WEIGHT = 0.5
_LARGE = 0.08**2
_STEPS = 6
_OUTLIER = 3


class Effects:
    """A Gaussian process: a value is the sum of its choices' effects, those of their pairs, its round's, and noise.

    The size of each part is fitted to the trials (MacKay's updates), so a dimension that does nothing fades out.
    """

    def __init__(self, points: Sequence[Point], rounds: Sequence[int], values: Sequence[float]) -> None:
        self._points = np.array(points)
        self._centre = float(np.mean(values))
        y = np.array(values) - self._centre
        same = self._same(self._points, self._points)
        same_round = np.equal.outer(rounds, rounds).astype(float)
        self._sizes: Floats = np.full(len(same), max(float(y.var()) / len(same), _EFFECT))
        self._interplay, drift, noise = _INTERPLAY, _NOISE, _NOISE
        distrust = np.ones(y.size)
        for step in range(_STEPS + 1):
            self._inverse = np.linalg.inv(self._kernel(same) + drift * same_round + np.diag(noise * distrust))
            self._weights = self._inverse @ y
            if step == _STEPS:
                break
            self._interplay = min(self._refitted(self._interplay, self._pairs(same), _INTERPLAY), 1)
            self._sizes = np.array(
                [self._refitted(*part, _EFFECT) for part in zip(self._sizes, same, strict=True)]
            )
            drift = self._refitted(drift, same_round, _NOISE)
            noise = self._refitted(noise, np.diag(distrust), _NOISE)
            # Other work on the machine only ever slows a trial down.
            surprise = -self._weights / np.sqrt(np.diag(self._inverse))
            distrust = np.where((surprise > _OUTLIER) & (step > 2), distrust * surprise**2, distrust)

    def mean(self, points: Sequence[Point]) -> Floats:
        cross = self._kernel(self._same(np.array(points), self._points))
        return np.asarray(self._centre + cross @ self._weights)

    def covariance(self, points: Sequence[Point]) -> Floats:
        own = np.array(points)
        cross = self._kernel(self._same(own, self._points))
        return self._kernel(self._same(own, own)) - cross @ self._inverse @ cross.T

    def gains(self, point: Point, others: Sequence[Point]) -> tuple[Floats, Floats]:
        """How much `point` is above each of the others, and the standard deviations of that."""
        mean, covariance = self.mean([point, *others]), self.covariance([point, *others])
        variance = covariance[0, 0] + np.diag(covariance)[1:] - 2 * covariance[0, 1:]
        return mean[0] - mean[1:], np.sqrt(np.maximum(variance, 0))

    def _refitted(self, size: float, part: Floats, assumed: float) -> float:
        explained = size**2 * self._weights @ part @ self._weights
        return float((explained + _WEIGHT * assumed) / (size * np.vdot(self._inverse, part) + _WEIGHT))

    @staticmethod
    def _same(one: Floats, other: Floats) -> Floats:
        return np.asarray(one.T[:, :, None] == other.T[:, None, :], dtype=np.float64)

    def _pairs(self, same: Floats) -> Floats:
        """Dimensions with large effects are the ones that act on each other, up to a point."""
        sizes = np.minimum(self._sizes, _LARGE)
        return (np.tensordot(np.sqrt(sizes), same, 1) ** 2 - np.tensordot(sizes, same, 1)) / 2

    def _kernel(self, same: Floats) -> Floats:
        return 1 + np.tensordot(self._sizes, same, 1) + self._interplay * self._pairs(same)
