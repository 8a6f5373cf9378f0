"""Scores the cells of a matrix, or those of a run that exists."""

from pathlib import Path

from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.measure.plan import preview
from forkctl.runs.folder import RunFolder
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.quality import check, perplexity
from forkctl.studies.quality.sample import TextSample
from forkctl.text import printable


def dry_run(order: Order, sample: TextSample) -> Answer:
    plan, _ = order.experiment().plan()
    check.require_program(plan.targets)
    lines = []
    for cell in plan.cells:
        lines.append(f"{cell.id}  ({preview.role(cell)})")
        for flags in () if cell.skipped else check.PASSES.values():
            job, _ = perplexity.without_serving(plan.job(cell))
            command = perplexity.command(job, sample, Path("TEXT"), Path("LOGITS"), flags)
            lines.append(f"    {job.in_shell(command)}")
    return Answer("".join(f"{printable(line)}\n" for line in lines))


def quality(order: Order, sample: TextSample, format: str) -> Answer:
    def create(path: Path) -> RunFolder:
        experiment = order.experiment()
        check.require_program(experiment.plan()[0].targets)
        return experiment.create(path, order.command)

    run = fill(
        order,
        name=f"{order.name}-quality",
        create=create,
        work=lambda folder, lanes: check.check(folder, lanes[0], sample),
        resume="quality",
    )
    summary = summarize(run)
    problems = [
        f"Cell {cell.cell.id} is worse: {found.fault}."
        if found.fault
        else f"Cell {cell.cell.id} was not scored: {found.found.failure}."
        for cell in summary.cells
        if (found := cell.quality) and found.verdict in ("worse", None)
    ]
    return Answer(pages.render(summary, format), problems)
