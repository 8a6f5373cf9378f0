"""What is really faster, among the cells of a matrix."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.measure.execute import schedule, slurm
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.measure.plan import preview
from forkctl.runs import outcome
from forkctl.runs.folder import RunFolder, load_run
from forkctl.stats import rule, verdicts
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.capacity import workflow as capacity
from forkctl.studies.capacity.record import axis_of
from forkctl.studies.tune import record as search


def dry_run(order: Order) -> Answer:
    return Answer(preview.of(replace(order, finds_capacity=True).experiment()))


def run(order: Order, gates: Sequence[verdicts.Gate], allow_loss: bool = False) -> Answer:
    if order.cluster:
        slurm.require()
    if order.run and (order.run / search.FILE).exists():
        raise InputError(f"{order.run} is a search for the best flags.", "Use `forkctl tune --resume`.")

    unsettled = functools.partial(verdicts.unsettled_cells, gates=gates)

    def create(path: Path) -> RunFolder:
        if order.cluster:
            slurm.require_usable(path)
        return replace(order, finds_capacity=True).experiment().create(path, order.command)

    def work(folder: RunFolder, lanes: list[Lane]) -> None:
        on_slurm = slurm.NOTE in folder.manifest.notes
        if on_slurm != bool(order.cluster):
            raise InputError(
                f"Cannot resume {folder.path}: it was measured {'on Slurm' if on_slurm else 'on this machine'}.",
                f"Resume it {'with' if on_slurm else 'without'} --slurm.",
            )
        if order.cluster:
            slurm.fill(folder, order.cluster, unsettled)
        elif axis_of(folder.manifest):
            capacity.complete(folder, lanes)
        else:
            schedule.complete(folder, lanes, unsettled)

    resume = "run --slurm --resume" if order.cluster else "run --resume"
    filled = fill(order, name=order.name, create=create, work=work, resume=resume)
    if axis_of(filled.manifest):  # which has gained cells
        filled = load_run(filled.path)
    summary = summarize(rule.allowing_loss(filled) if allow_loss else filled)
    problems = [text for metric, percent in gates for text in verdicts.gate(summary, percent, metric)]
    problems += capacity.problems(summary) if axis_of(summary.manifest) else outcome.failures(summary.run)
    return Answer(pages.render(summary, "table"), problems)
