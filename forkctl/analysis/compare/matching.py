"""Decides which old result goes with which new one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forkctl.analysis.compare.results import Result

# These follow from other settings or from the machine, so they never keep two results apart by themselves.
_INCIDENTAL = ("binaries", "upstream", "model file", "size", "forkctl_cell")


@dataclass(frozen=True)
class Match:
    old: Result
    new: Result
    label: str
    """The settings that tell it from the other matches of its test."""

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        old, new = self.old.settings, self.new.settings
        return {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}


def match(old: Sequence[Result], new: Sequence[Result]) -> list[Match]:
    """Within a test, results agree in each setting that has a value in common on the two sides.

    Any other setting is what changed from one side to the other, such as the build.
    """
    tests: dict[str, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, results in enumerate((old, new)):
        for result in results:
            tests[result.test][side].append(result)
    return [found for olds, news in tests.values() for found in _within_test(olds, news)]


def _within_test(olds: list[Result], news: list[Result]) -> Iterator[Match]:
    old_values, new_values = _values(olds), _values(news)
    names = dict.fromkeys([*old_values, *new_values])
    varying = [name for name in names if len(old_values[name]) > 1 or len(new_values[name]) > 1]
    telling = [name for name in varying if name not in _INCIDENTAL] or varying
    if "forkctl_cell" in varying:
        telling = ["forkctl_cell"]
    keys = [name for name in telling if old_values[name] & new_values[name]]
    by_key = defaultdict(list)
    for new in news:
        by_key[tuple(new.settings.get(name) for name in keys)].append(new)
    for old in olds:
        for new in by_key[tuple(old.settings.get(name) for name in keys)]:
            parts = []
            for name in telling:
                values = dict.fromkeys(r.settings[name] for r in (old, new) if name in r.settings)
                parts.append(f"{name}={' -> '.join(values)}".removeprefix("forkctl_cell="))
            yield Match(old, new, " ".join(parts))


def _values(results: list[Result]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for result in results:
        for name, value in result.settings.items():
            values[name].add(value)
    return values
