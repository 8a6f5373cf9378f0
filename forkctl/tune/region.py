"""The part of a space that is still open, given what the trials have shown."""

import math
from collections.abc import Iterator

from forkctl.bench import arguments
from forkctl.runs.tuning import Point, Tuning

_BATCH, _MICRO_BATCH = ("-b", "--batch-size"), ("-ub", "--ubatch-size")
_DEFAULT_BATCH = 2048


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
        """The points that differ from it in one dimension."""
        for dimension, choices in enumerate(self.open):
            others = (changed(point, dimension, choice) for choice in choices if choice != point[dimension])
            yield from filter(self.holds, others)

    def _fitted(self) -> tuple[Point, Point | None]:
        """Bisects for the least offload with which the defaults run within the limit on VRAM."""
        fits = self._fits(self.defaults)
        ladder = next((i for i, each in enumerate(self._tuning.space) if each.role == "offload"), None)
        if fits or fits is None or ladder is None:
            return self.defaults, self.defaults if fits is None else None
        low, high = 0, len(self._tuning.space[ladder].choices) - 1
        while high - low > 1:
            middle = changed(self.defaults, ladder, (low + high) // 2)
            if (fits := self._fits(middle)) is None:
                return self.defaults, middle
            low, high = (low, middle[ladder]) if fits else (middle[ladder], high)
        start = changed(self.defaults, ladder, high)
        return start, start if self._fits(start) is None else None

    def _fits(self, point: Point) -> bool | None:
        """By its first trial alone, so that later ones never move the start. None if it has had none."""
        first = next((trial for trial in self._tuning.trials if trial.point == point), None)
        limits = [limit for limit in self._tuning.need.limits if limit.metric == "peak_vram"]
        if first is None:
            return None
        if first.failure:
            return first.too_slow
        return all(limit.excess(first.values) <= 0 for limit in limits)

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
