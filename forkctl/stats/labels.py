"""Short names for cells and workloads: only what tells them apart."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath

from forkctl.measure.variables import GRAPHS
from forkctl.runs.record import ANY_MODEL, Manifest, Settings, Workload
from forkctl.text import printable


def build_label(manifest: Manifest, build: str) -> str:
    facts = manifest.builds.get(build)
    return given_names(manifest).get(build) or (facts.label if facts else build)


def given_names(manifest: Manifest) -> dict[str, str]:
    """What the user calls a build or a model."""
    return {value: name for name, value in manifest.matrix.get("names", {}).items()}


def cell_labels(manifest: Manifest) -> dict[str, str]:
    """By cell id, and unique within a workload. They leave out what all of the run's cells share."""
    everything = [cell.settings for cell in manifest.cells]
    names = dict.fromkeys(name for settings in everything for name in settings.env)
    variables = [name for name in names if len({settings.env.get(name) for settings in everything}) > 1]
    builds = {settings.build: build_label(manifest, settings.build) for settings in everything}
    if len(set(builds.values())) < len(builds):
        builds = {name: name for name in builds}
    several_args = len({settings.args for settings in everything}) > 1
    fields = dict.fromkeys(name for settings in everything for name in settings.request)
    varied = [
        name for name in fields if len({repr(settings.request.get(name)) for settings in everything}) > 1
    ]
    models = model_names(manifest)
    named_alone = len(manifest.cells) == 1 and builds.keys() <= given_names(manifest).keys()
    labels = {}
    seen: Counter[tuple[Workload, str]] = Counter()
    for cell in manifest.cells:
        settings = cell.settings
        parts = [models[settings.model]] if settings.compare_models else []
        parts += [builds[settings.build]] if len(builds) > 1 or named_alone else []
        chosen = assignments({name: settings.env.get(name) for name in variables})
        parts += ["graphs=off" if text == f"{GRAPHS}=1" else text for text in chosen]
        parts += [shlex.join(settings.args)] if several_args and settings.args else []
        parts += request_fields({name: settings.request.get(name) for name in varied})
        label = " ".join(parts) or "defaults"
        seen[settings.workload, label] += 1
        repeat = seen[settings.workload, label]
        labels[cell.id] = printable(label if repeat == 1 else f"{label} (copy {repeat})")
    return labels


def assignments(env: dict[str, str | None]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items() if value is not None]


def request_fields(request: Mapping[str, object]) -> list[str]:
    return [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in request.items()
        if value is not None
    ]


def shared_settings(everything: list[Settings]) -> str:
    """The variables and flags that every cell has, and that the labels therefore leave out."""
    if not everything:
        return ""
    first = everything[0]
    env = {
        name: value for name, value in first.env.items() if all(s.env.get(name) == value for s in everything)
    }
    args = [shlex.join(first.args)] if first.args and all(s.args == first.args for s in everything) else []
    request = {
        name: value
        for name, value in first.request.items()
        if all(s.request.get(name) == value for s in everything)
    }
    return " ".join(assignments(env) + args + request_fields(request))


def model_names(manifest: Manifest) -> dict[str, str]:
    """A file's name stands for its path, unless two models share it."""
    models = {cell.settings.model for cell in manifest.cells}
    short = {model: PurePath(model).name if model.startswith("/") else model for model in models}
    names = short if len(set(short.values())) == len(short) else {model: model for model in models}
    names |= {model: name for model, name in given_names(manifest).items() if model in models}
    return names | {ANY_MODEL: f"{len(models)} models"}


def arrivals(rate: float | str) -> str:
    return "at the recorded times" if isinstance(rate, str) else f"{rate:g} requests/s"


def workload_title(workload: Workload, model: str, with_depth: bool = True) -> str:
    parts = [workload.driver, model]
    parts += [f"{PurePath(workload.prompts).name} prompts"] if workload.prompts else []
    parts += [f"depth {workload.depth}"] if with_depth else []
    parts += [f"generate {workload.generate}"]
    parts += [f"prompt {workload.prompt}"] if workload.prompt else []
    parts += [f"{workload.concurrency} streams"] if workload.concurrency > 1 else []
    parts += [f"{workload.turns} turns"] if workload.turns > 1 else []
    parts += [arrivals(workload.rate)] if workload.rate else []
    return printable(", ".join(parts))
