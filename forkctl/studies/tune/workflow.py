"""Starts a search or goes on with one, and shows what it found."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.builds import disk
from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure.execute.lanes import Lane, select
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.report.writers import text
from forkctl.runs.folder import RunFolder, load_run
from forkctl.runs.metrics import METRICS
from forkctl.runs.served import LEAST_FOR_TAIL
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.tune import configs, confirmed, page, record, session, space
from forkctl.studies.tune.lab import MachineLab
from forkctl.studies.tune.need import Need
from forkctl.studies.tune.outcome import outcome_of
from forkctl.studies.tune.plan import Request
from forkctl.studies.tune.record import Tuning


@dataclass(frozen=True)
class Question:
    need: Need
    context: int | None
    only: Sequence[str]
    without: Sequence[str]


def dry_run(order: Order, question: Question, format: str) -> Answer:
    planned = request(order, question).plan()
    if format == "json":
        return Answer(
            planned.model_dump_json(indent=2, include={"need", "space", "notes", "budget_seconds"}) + "\n"
        )
    return Answer(text.write(page.space(planned)))


def tune(
    order: Order, question: Question, budget: float | None, format: str, interrupted: Callable[[str], None]
) -> Answer:
    """`budget` is a new one for a search that goes on. At an interrupt, `interrupted` gets the report so far."""
    if len(select(order.gpus, gpu.devices())) > 1:
        raise InputError("A search is for one GPU.", "To split the model, give --args='-sm layer'.")
    if order.run and _stored(order.run, budget).stage == "done":
        return _answer(order.run, format)

    def work(folder: RunFolder, lanes: list[Lane]) -> None:
        tuning = _stored(folder.path, budget)
        try:
            session.tune(tuning, MachineLab(folder, tuning, lanes[0]))
        except KeyboardInterrupt:
            interrupted(_answer(folder.path, "table" if format in configs.FORMATS else format).text)
            raise

    run = fill(
        order,
        name="tune",
        create=lambda path: request(order, question).create(path, order.command),
        work=work,
        resume="tune --resume",
    )
    confirmed.hand_over(outcome_of(summarize(run), _stored(run.path, None)), run)
    return _answer(run.path, format)


def request(order: Order, question: Question) -> Request:
    need, keys = question.need, dict[str, object](generate=[512 if gpu.devices() else 128])
    keys["limits"] = [f"{limit.metric}={limit.bound:f}{METRICS[limit.metric].unit}" for limit in need.limits]
    if METRICS[need.objective].tail_of and not order.keys.keys() & {"rate", "limits"}:
        keys["requests"] = LEAST_FOR_TAIL
    experiment = order.with_defaults(**keys).experiment()
    experiment = replace(experiment, kv_types=space.CACHE_TYPES)
    return Request(experiment, question.need, question.context, question.only, question.without)


def _stored(path: Path, budget: float | None) -> Tuning:
    RunFolder.open(path)  # says so if it is no run at all
    tuning = record.load(path)
    if tuning is None:
        raise InputError(f"{path} holds no search.", "`forkctl run --resume` goes on with a matrix.")
    if budget and tuning.finalists:
        raise InputError(
            "The finalists and their rounds are fixed, and more rounds would make the interval wrong.",
            "Leave --budget out, or start a new search.",
        )
    return tuning.model_copy(update={"budget_seconds": budget, "stage": "searching"}) if budget else tuning


def _answer(path: Path, format: str) -> Answer:
    summary = summarize(load_run(path))
    outcome, shown = outcome_of(summary, _stored(path, None)), ""
    if format not in configs.FORMATS:
        shown = pages.render(summary, format)
    elif outcome.winner:
        server = configs.Server.of(outcome.winner.pick, summary.manifest)
        shown = configs.FORMATS[format](server)
        words = [*server.command, *server.env.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
        disk.keep(Path(word) for word in words if word.startswith("/"))
    if outcome.winner or outcome.tuning.stage != "done":
        return Answer(shown)
    fix = (
        f"Relax the need, or use: {outcome.pick.usage}"
        if outcome.pick
        else f"Read the logs in {path}/search/logs."
    )
    return Answer(shown, [page.unmet(outcome)], fix)
