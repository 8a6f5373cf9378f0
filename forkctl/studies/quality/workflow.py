"""Scores the cells of a matrix, or those of a run that exists."""

from pathlib import Path

from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.measure.plan import preview
from forkctl.runs.folder import RunFolder
from forkctl.runs.quality import Divergence
from forkctl.stats.quality import Quality
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.quality import check, perplexity
from forkctl.studies.quality.sample import TextSample
from forkctl.text import printable


def dry_run(order: Order, sample: TextSample) -> Answer:
    plan, _ = order.experiment().plan()
    check.require_program(plan.targets)
    groups = check.grouped(plan.cells, plan.job)
    cases = {case.cell.id: (case, check.chunks_for(group, sample)) for group in groups for case in group}
    lines = []
    for cell in plan.cells:
        lines.append(f"{cell.id}  ({preview.role(cell)})")
        for flags in () if cell.skipped else check.PASSES.values():
            case, chunks = cases[cell.id]
            command = perplexity.command(case.job, chunks, Path("TEXT"), Path("LOGITS"), flags)
            lines.append(f"    {case.job.in_shell(command)}")
    return Answer("".join(f"{printable(line)}\n" for line in lines))


def quality(order: Order, sample: TextSample, format: str) -> Answer:
    def create(path: Path) -> RunFolder:
        experiment = order.experiment()
        check.require_program(experiment.plan()[0].targets)
        return experiment.create(path, order.command)

    found: dict[str, Divergence] = {}
    run = fill(
        order,
        name=f"{order.name}-quality",
        create=create,
        work=lambda folder, lanes: found.update(check.check(folder, lanes[0], sample)),
        resume="quality",
    )
    problems = [_problem(Quality(new), run.divergences[name] != new) for name, new in sorted(found.items())]
    return Answer(pages.render(summarize(run), format), list(filter(None, problems)))


def _problem(quality: Quality, kept_earlier: bool) -> str | None:
    cell = quality.found.cell
    if quality.fault:
        return f"Cell {cell} is worse: {quality.fault}."
    if not quality.gap:
        return None
    text = f"Cell {cell} {'was not scored' if quality.found.failure else 'has no verdict'}: {quality.gap}."
    return f"{text} Its earlier result is kept." if kept_earlier else text
