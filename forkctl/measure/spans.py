"""Stretches of time that may overlap."""

from collections.abc import Iterable


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The time that lies within any of these pairs of a start and an end. Overlaps count once."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
