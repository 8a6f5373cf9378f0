"""The flags with which a server holds the highest load.

A search for capacity is too long to be one trial. So the defaults' capacity is found first, `tune` then works on the
limit that breaks just above it, in tuning/, and its winner gets a search of its own.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.runs.folder import MANIFEST, RunFolder, load_run
from forkctl.stats import levels
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.capacity import record, search, workflow
from forkctl.studies.tune import configs
from forkctl.studies.tune import record as tuned
from forkctl.studies.tune import workflow as flags
from forkctl.studies.tune.outcome import outcome_of

_ABOVE = 1.25
_OF_LOAD = ("ttft", "ttft_p95", "request", "request_p95", "stream_speed", "token_p99")


def tune(order: Order, question: flags.Question, limits: Sequence[str], format: str, dry_run: bool) -> Answer:
    if question.context or format in configs.FORMATS:
        raise InputError(
            "With a load of `auto`, the context follows the load, and the result is a command.",
            "Leave out --context and --format.",
        )
    order = replace(order, keys={**order.keys, "limits": list(limits)})
    axis = "rate" if order.keys.get("rate") == ["auto"] else "concurrency"
    if not any(limit.metric in _OF_LOAD for limit in question.need.limits):
        raise InputError(
            "A capacity needs a limit on what users wait for.", "Add one, such as --limit ttft_p95=1s."
        )
    planned = flags.dry_run(replace(order, keys={**order.keys, axis: [2]}), question, format)
    if dry_run:
        return planned

    def create(path: Path) -> RunFolder:
        own = replace(order, keys={**order.keys, "rounds": 3, "allow_loss": question.need.allow_loss})
        return flags.request(replace(own, finds_capacity=True), question).fixed().create(path, order.command)

    def work(folder: RunFolder, lanes: list[Lane]) -> None:
        try:
            workflow.complete(folder, lanes)
            if len(record.compared(folder.manifest)) == 1 and _add_winner(folder.path, order, question, axis):
                workflow.complete(RunFolder.open(folder.path), lanes)
        except KeyboardInterrupt as error:
            error.add_note(f"To go on, the command needs `-o {shlex.quote(str(folder.path))}`.")
            raise

    begun = order.output if order.output and (order.output / MANIFEST).exists() else None
    if begun and not record.axis_of(RunFolder.open(begun).manifest):
        raise InputError(f"{begun} already holds another run.", "Choose another folder with -o.")
    filled = fill(replace(order, run=begun), name="tune", create=create, work=work, resume=None)
    summary = summarize(load_run(filled.path))
    return Answer(pages.render(summary, format), workflow.problems(summary))


def _add_winner(path: Path, order: Order, question: flags.Question, axis: str) -> bool:
    """False if nothing beat the defaults."""
    (found,) = record.capacities(summarize(load_run(path), token_times=False))
    values, limits = levels.values_of(found.held or found.alone), question.need.limits
    tightest = max(
        (limit for limit in limits if limit.metric in _OF_LOAD), key=lambda limit: limit.excess(values)
    )
    load = _ABOVE * (found.load or 0)
    loaded = {axis: [search.rounded(load) or None if axis == "rate" else max(math.ceil(load), 1)]}
    others = tuple(limit for limit in limits if limit.metric not in _OF_LOAD)
    need = question.need.model_copy(update={"objective": tightest.metric, "limits": others})
    folder = path / "tuning"
    own = replace(
        order, keys={**order.keys, **loaded}, output=folder, run=folder if tuned.load(folder) else None
    )
    flags.tune(own, replace(question, need=need), None, "json", interrupted=lambda _: None)
    tuning = tuned.load(folder)
    assert tuning
    winner = outcome_of(summarize(load_run(folder), token_times=False), tuning).winner
    if not winner or not (choices := tuning.choices(winner.pick.point)):
        return False
    stored, base = RunFolder.open(path), found.alone.cell
    args = (*base.settings.args, *(word for choice in choices for word in choice.args))
    env = base.settings.env | {name: value for choice in choices for name, value in choice.env.items()}
    settings = base.settings.model_copy(update={"args": args, "env": env})
    cell = workflow.with_usage(
        stored, base.model_copy(update={"id": "c2", "baseline": base.id, "settings": settings})
    )
    stored.rewritten(cells=(*stored.manifest.cells, cell))
    return True
