"""The part of a space that is still open, given what the trials have shown."""

import math
from collections.abc import Iterator

from forkctl.measure import arguments
from forkctl.runs.limits import Limit
from forkctl.studies.tune.record import Point, Trial, Tuning

_BATCH, _MICRO_BATCH = ("-b", "--batch-size"), ("-ub", "--ubatch-size")
_DEFAULT_BATCH = 2048
_PREDICTIONS = 4


def changed(point: Point, dimension: int, choice: int) -> Point:
    return (*point[:dimension], choice, *point[dimension + 1 :])


class Region:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.defaults: Point = (0,) * len(tuning.space)
        self.start, self.to_fit = self._fitted()
        """Where the search starts from. While `to_fit` names a point, that must be measured before it is known."""
        self.open = [self._open(index) for index in range(len(tuning.space))]
        """The choices of each dimension."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.open))

    @property
    def promising(self) -> Point:
        """The start, with every promising choice."""
        return tuple(
            next((index for index in choices if dimension.choices[index].promising), own)
            for dimension, choices, own in zip(self._tuning.space, self.open, self.start, strict=True)
        )

    def holds(self, point: Point) -> bool:
        """False also where llama.cpp would refuse the flags together, or quietly change one."""
        if not all(choice in choices for choice, choices in zip(point, self.open, strict=True)):
            return False
        choices = self._tuning.choices(point)
        args = [*self._tuning.base.args, *(word for choice in choices for word in choice.args)]
        without_attention = {"off", "0"}.intersection(arguments.values(args, arguments.FLASH_ATTENTION))
        quantised = any("q" in kind for kind in arguments.values(args, ("-ctv", "--cache-type-v")))
        batch = arguments.number(args, _BATCH) or _DEFAULT_BATCH
        too_large = (arguments.number(args, _MICRO_BATCH) or 0) > batch
        return point == self.start or not (too_large or (quantised and without_attention))

    def around(self, point: Point) -> Iterator[Point]:
        """The points that differ from it in one dimension, each at every step of the offload.

        A smaller cache can pay only by making room for another layer, which neither change shows by itself.
        """
        ladder = self._ladder
        steps = [point] if ladder is None else [changed(point, ladder, step) for step in self.open[ladder]]
        others = dict.fromkeys(
            changed(step, dimension, choice)
            for step in steps
            for dimension, choices in enumerate(self.open)
            for choice in choices
        )
        yield from (other for other in others if other != point and self.holds(other))

    @property
    def _ladder(self) -> int | None:
        return next((i for i, each in enumerate(self._tuning.space) if each.role == "offload"), None)

    def _fitted(self) -> tuple[Point, Point | None]:
        """The least offload with which the defaults run within the limit on VRAM.

        Each trial loads the model, so the next step is predicted where that is possible, and else found by bisection.
        """
        fits, ladder = self._fits(self.defaults), self._ladder
        if fits or fits is None or ladder is None:
            return self.defaults, self.defaults if fits is None else None
        low, high = 0, len(self._tuning.space[ladder].choices) - 1
        tried = [self.defaults]
        while high - low > 1:
            peaks = self._peaks(ladder, tried)
            step = self._predicted(ladder, peaks) if len(tried) <= _PREDICTIONS else None
            if step is not None and step >= high and high in peaks and len(peaks) > 1:
                break
            step = (low + high) // 2 if step is None else min(max(step, low + 1), high - 1)
            tried.append(middle := changed(self.defaults, ladder, step))
            if (fits := self._fits(middle)) is None:
                return self.defaults, middle
            low, high = (low, middle[ladder]) if fits else (middle[ladder], high)
        start = changed(self.defaults, ladder, high)
        return start, start if self._fits(start) is None else None

    def _peaks(self, ladder: int, tried: list[Point]) -> dict[int, float]:
        """The VRAM of each step that ran, the latest last."""
        trials = filter(None, map(self._first_trial, tried))
        return {t.point[ladder]: t.values["peak_vram"] for t in trials if "peak_vram" in t.values}

    def _predicted(self, ladder: int, peaks: dict[int, float]) -> int | None:
        """The first step within the limit. A layer's cache may move with its weights, which two peaks show."""
        frees = [choice.frees_mib for choice in self._tuning.space[ladder].choices]
        if not (peaks and any(frees) and self._vram_limits):
            return None
        *earlier, latest = peaks
        moved = frees[latest] - frees[earlier[-1]] if earlier else 0
        slope = (peaks[earlier[-1]] - peaks[latest]) / moved if moved else 1
        excess = peaks[latest] - min(limit.bound for limit in self._vram_limits)
        enough = (step for step, mib in enumerate(frees) if slope * (mib - frees[latest]) >= excess)
        return next(enough, None) if slope > 0 else None

    @property
    def _vram_limits(self) -> list[Limit]:
        return [limit for limit in self._tuning.need.limits if limit.metric == "peak_vram"]

    def _first_trial(self, point: Point) -> Trial | None:
        return next((trial for trial in self._tuning.trials if trial.point == point), None)

    def _fits(self, point: Point) -> bool | None:
        """By its first trial alone, so that later ones never move the start. None if it has had none."""
        if (first := self._first_trial(point)) is None:
            return None
        if first.failure:
            return first.too_slow
        return all(limit.excess(first.values) <= 0 for limit in self._vram_limits)

    def _open(self, index: int) -> list[int]:
        tuning = self._tuning
        dimension, start = tuning.space[index], self.start[index]
        everything = range(len(dimension.choices))
        if dimension.role != "free" and self.start == self.defaults:
            return [0]
        if (
            dimension.role == "offload"
        ):  # a smaller cache or batch makes room for more, and a larger one for less
            return [choice for choice in everything if choice - start in (-4, -2, -1, 0, 1, 2)]
        refused = {
            label
            for label, loss in tuning.losses.items()
            if loss.verdict in ("worse", "unchecked") and not tuning.need.allow_loss
        }
        return [choice for choice in everything if dimension.choices[choice].label not in refused]
