"""Decides which old result goes with which new one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forkctl.studies.compare.results import Result

# These follow from other settings or from the machine, so they never keep two results apart by themselves.
_INCIDENTAL = ("binaries", "upstream", "model file", "forkctl_cell")
# Markdown omits these when they have their default, which depends on the build or the machine.
_OPEN_DEFAULTS = ("flash_attn", "n_threads", "load_mode")
_DEFAULT = "default"

_Values = dict[str, set[str | None]]
"""The values that each setting takes. None stands for a result that does not state it."""
_Key = tuple[str | None, ...]


@dataclass(frozen=True)
class Match:
    old: Result
    new: Result
    label: str
    """The settings that tell it from the other matches of its test."""

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        old, new = self.old.settings, self.new.settings
        found = {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}
        if self.old.sparse and self.new.sparse:
            for name in _OPEN_DEFAULTS:
                if (name in old) != (name in new):
                    found[name] = (old.get(name, _DEFAULT), new.get(name, _DEFAULT))
        return found


def match(old: Sequence[Result], new: Sequence[Result]) -> list[Match]:
    """Within a test, results agree in each setting that has a value in common on the two sides.

    Any other setting is what changed from one side to the other, such as the build. A result that does not
    state a setting is paired only where a single partner is left for it.
    """
    tests: dict[str, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    models: dict[str, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, results in enumerate((old, new)):
        for result in results:
            tests[result.test][side].append(result)
            models[_model_of(result)][side].append(result)
    wider = {model: _values(*sides) for model, sides in models.items()}
    return [
        found
        for olds, news in tests.values()
        if olds and news
        for found in _within_test(olds, news, *wider[_model_of(olds[0])])
    ]


def _model_of(result: Result) -> str:
    return result.test.rpartition(", ")[0] if result.model else result.test


def _within_test(olds: list[Result], news: list[Result], all_old: _Values, all_new: _Values) -> list[Match]:
    """`all_old` and `all_new` cover every test of the model, so they show a sweep that lost some rows."""
    old_values, new_values = _values(olds, news)
    varying = [name for name in old_values if len(old_values[name]) > 1 or len(new_values[name]) > 1]
    telling = [name for name in varying if name not in _INCIDENTAL] or varying
    if "forkctl_cell" in varying:
        telling = ["forkctl_cell"]

    def is_swept(name: str) -> bool:
        return bool((old_values[name] & all_new[name] | new_values[name] & all_old[name]) - {None})

    keys = [
        name
        for name in telling
        if is_swept(name) or None in old_values[name] | new_values[name] or name == "model_filename"
    ]
    keys += [
        name
        for name in old_values
        if name not in (*varying, *_INCIDENTAL) and old_values[name] != new_values[name] and is_swept(name)
    ]
    # Where the assumed default would make two rows of one side alike, the build has another default.
    assumed = {"flash_attn": _default_attention([*olds, *news])}
    distinct = all(len(_by_key(side, keys, assumed)) == len(_by_key(side, keys, {})) for side in (olds, news))
    old_keys, new_keys = (_by_key(side, keys, assumed if distinct else {}) for side in (olds, news))
    # A setting that has one value wherever it is stated tells nothing, unless Markdown omitted a default.
    shown = [
        name
        for name in telling
        if name in _OPEN_DEFAULTS or len((old_values[name] | new_values[name]) - {None}) > 1
    ]
    partners = {key: key for key in old_keys if key in new_keys}
    partners |= _by_elimination(
        [key for key in old_keys if key not in partners],
        [key for key in new_keys if key not in partners],
        [assumed.get(name) for name in keys],
        [place for place, name in enumerate(keys) if name in shown],
    )
    return [
        Match(old, new, _label(old, new, shown))
        for key, results in old_keys.items()
        if key in partners
        for old in results
        for new in new_keys[partners[key]]
    ]


def _by_key(results: list[Result], names: list[str], assumed: dict[str, str]) -> dict[_Key, list[Result]]:
    found = defaultdict(list)
    for result in results:
        found[tuple(result.settings.get(name, assumed.get(name)) for name in names)].append(result)
    return found


def _default_attention(results: list[Result]) -> str:
    """It is auto (-1) since mid-2026 and was off before. ik_llama.cpp has it on."""
    if any(result.model and result.model.ik for result in results):
        return "1"
    return "-1" if any(result.settings.get("flash_attn") == "-1" for result in results) else "0"


def _by_elimination(
    olds: list[_Key], news: list[_Key], defaults: list[str | None], telling: list[int]
) -> dict[_Key, _Key]:
    """Pairs keys that have gaps, starting with those that agree in most of the `telling` places.

    A gap that has no default fits any value.
    """
    by_agreement = defaultdict(list)
    for old, new in _with_gaps(olds, news):
        values = zip(old, new, defaults, strict=True)
        if all(a == b or (None in (a, b) and (may is None or may in (a, b))) for a, b, may in values):
            by_agreement[sum(old[i] == new[i] and old[i] is not None for i in telling)].append((old, new))
    partners: dict[_Key, _Key] = {}
    old_claims: Counter[_Key] = Counter()
    new_claims: Counter[_Key] = Counter()
    for agreement in sorted(by_agreement, reverse=True):
        free = [(old, new) for old, new in by_agreement[agreement] if not old_claims[old] + new_claims[new]]
        old_claims.update(old for old, _ in free)
        new_claims.update(new for _, new in free)
        partners |= {old: new for old, new in free if old_claims[old] == new_claims[new] == 1}
    return partners


def _with_gaps(olds: list[_Key], news: list[_Key]) -> Iterator[tuple[_Key, _Key]]:
    """The pairs that have a gap, and that agree in the settings that every key states."""
    always = [i for i, values in enumerate(zip(*olds, *news, strict=True)) if None not in values]
    buckets = defaultdict(list)
    for new in news:
        buckets[tuple(new[i] for i in always)].append(new)
    for old in olds:
        yield from ((old, new) for new in buckets[tuple(old[i] for i in always)])


def _label(old: Result, new: Result, names: list[str]) -> str:
    parts = []
    for name in names:
        stated = (r.settings.get(name, _DEFAULT if name in _OPEN_DEFAULTS else None) for r in (old, new))
        if values := [value for value in dict.fromkeys(stated) if value is not None]:
            parts.append(f"{name}={' -> '.join(values)}".removeprefix("forkctl_cell="))
    return " ".join(parts)


def _values(olds: list[Result], news: list[Result]) -> tuple[_Values, _Values]:
    names = dict.fromkeys(name for result in (*olds, *news) for name in result.settings)
    old, new = ({name: {r.settings.get(name) for r in side} for name in names} for side in (olds, news))
    return old, new
