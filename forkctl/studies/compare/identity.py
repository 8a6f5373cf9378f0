"""Decides which rows of llama-bench's files are about the same model.

The label in `model_type` cannot decide that. It changes between versions and forks for one file, and two
quantisations of different sizes often share it.
"""

import re
from collections import Counter
from dataclasses import replace

from forkctl.studies.compare.results import Amount, Model, Side

_GUESSED = "(guessed)"
_TYPE = re.compile(r"\b(?:[IT]?Q\d\w*|B?F\d+\w*|(?:MX|NV)FP\d)(?: - (?:Small|Medium|Large))?")


def aligned(old: Side, new: Side, same_model: bool) -> tuple[Side, Side]:
    """Renames the tests, so that two have one name only if they have one model.

    `same_model` is the user's word that the sides' only models, or else those of one label, are the same.
    """
    by_side = [dict.fromkeys(r.model for r in side.results if r.model) for side in (old, new)]
    models = list(by_side[0] | by_side[1])
    if not same_model:
        groups = _groups(models)
    elif all(len(found) == 1 for found in by_side):
        groups = [models]
    else:
        groups = [[m for m in models if m.label == label] for label in dict.fromkeys(m.label for m in models)]
    firsts = [min(group, key=models.index) for group in groups]
    names = {model: name for group, name in zip(groups, _names(firsts), strict=True) for model in group}

    def renamed(side: Side) -> Side:
        results = (
            replace(r, test=f"{names[r.model]}, {r.test.rpartition(', ')[2]}".removeprefix(", "))
            if r.model
            else r
            for r in side.results
        )
        return replace(side, results=tuple(results))

    return renamed(old), renamed(new)


def _groups(models: list[Model]) -> list[list[Model]]:
    """The best described come first. A vague description that fits two models is taken for neither."""
    groups: list[list[Model]] = []
    for model in sorted(
        models, key=lambda m: (not m.size, m.size and m.size.error, m.ik, not m.file, str(m))
    ):
        fitting = [group for group in groups if all(_same(model, other) for other in group)]
        if len(fitting) == 1:
            fitting[0].append(model)
        else:
            groups.append([model])
    return groups


def _same(one: Model, other: Model) -> bool:
    if one.driver != other.driver:
        return False
    labels = [" ".join(model.label.replace(_GUESSED, "").split()) for model in (one, other)]
    if not one.size or not other.size:
        return labels[0] == labels[1] and _agree(one.parameters, other.parameters)
    same_file = bool(one.file) and one.file == other.file
    same_type = _type(labels[0]) == _type(labels[1])
    same_kind = same_type and labels[0].split()[:1] == labels[1].split()[:1]
    if _agree(one.size, other.size) and _agree(one.parameters, other.parameters):
        # Q4_0 and IQ4_NL are of one size, so the type counts wherever both builds were sure of it.
        sure = all(_TYPE.search(m.label) and _GUESSED not in m.label for m in (one, other))
        return same_kind or (same_file and (same_type or not sure))
    # ik_llama.cpp counts the tensors that it made, such as the copy of a tied embedding, and not the file's.
    return same_file and same_kind and one.ik != other.ik


def _type(label: str) -> str:
    found = _TYPE.search(label)
    return found[0] if found else label


def _agree(one: Amount | None, other: Amount | None) -> bool:
    return not one or not other or abs(one.value - other.value) <= one.error + other.error


def _names(models: list[Model]) -> list[str]:
    """The labels, with as much more as it takes to tell them apart."""
    names = [model.label for model in models]
    for detail in (_size, _parameters, lambda model: model.file, _bytes):
        shared = Counter(names)
        names = [
            f"{name}, {detail(model)}" if shared[name] > 1 and detail(model) else name
            for name, model in zip(names, models, strict=True)
        ]
    return [name if name not in names[:i] else f"{name} (model {i + 1})" for i, name in enumerate(names)]


def _size(model: Model) -> str:
    return f"{model.size.value / 2**30:.2f} GiB" if model.size else ""


def _parameters(model: Model) -> str:
    return f"{model.parameters.value / 1e9:.2f} B parameters" if model.parameters else ""


def _bytes(model: Model) -> str:
    return f"{model.size.value:.0f} bytes" if model.size and model.size.error < 1 else ""
