"""A run, as one side of a comparison."""

import shlex

from forkctl.stats import labels, words
from forkctl.stats.summary import CellSummary, Summary
from forkctl.studies import pages
from forkctl.studies.compare.results import Process, Result, Side

UNSET = "(not set)"


def variables(*summaries: Summary) -> list[str]:
    return list(dict.fromkeys(name for s in summaries for cell in s.cells for name in cell.cell.settings.env))


def side_of(summary: Summary, names: list[str]) -> Side:
    """`names` are the variables of both runs: one that only the other run sets is a difference too."""
    name, facts = str(summary.run.path), summary.manifest.machine
    models = labels.model_names(summary.manifest)
    results, notes = [], [f"{name}: {note}" for note in pages.page_of(summary).notes()]
    for group in summary.groups:
        for cell in group.cells:
            settings = _settings(summary, cell, names)
            title = labels.workload_title(group.workload, models[cell.cell.settings.model])
            for test, speed in ((title, cell.speed), (f"{title}, prompt speed", cell.prompt_speed)):
                if speed.samples:
                    results.append(Result(test, settings, tuple(map(Process, speed.samples))))
    for remark, found in (
        ("wrong output from", [c for c in summary.cells if c.output.flagged]),
        ("looping output from", [c for c in summary.cells if c.speed_misleads]),
        ("disturbed measurements of", [c for c in summary.cells if c.disturbed]),
        ("failed measurements of", [c for c in summary.cells if c.failures]),
    ):
        if found:
            notes.append(f"{name} has {remark} {words.some(list(dict.fromkeys(c.label for c in found)))}.")
    machine = {
        "CPU": facts.cpu,
        "GPU": ", ".join(gpu.name for gpu in facts.gpus) or "none",
        "driver": facts.driver or "none",
        "host": facts.host,
    }
    return Side(name, tuple(results), machine, tuple(notes))


def _settings(summary: Summary, cell: CellSummary, names: list[str]) -> dict[str, str]:
    manifest, settings = summary.manifest, cell.cell.settings
    build, model = manifest.builds.get(settings.build), manifest.models.get(settings.model)
    found = {"build": settings.build, "args": shlex.join(settings.args) or UNSET}
    found |= {name: UNSET if (value := settings.env.get(name)) is None else value for name in names}
    found |= {"request": " ".join(labels.request_fields(settings.request)) or UNSET, "clock": settings.clock}
    if build:
        found |= {
            "upstream": (build.upstream_commit or words.UNKNOWN)[:9],
            "binaries": build.fingerprint[:12],
        }
    return found | ({"model file": model.fingerprint[:12]} if model else {})
