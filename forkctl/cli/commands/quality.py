from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import matrices

if TYPE_CHECKING:
    from forkctl.measure.plan.cells import Plan
    from forkctl.studies.quality.sample import TextSample


@click.command("quality", short_help="Say whether each cell computes what its baseline does.")
@matrices.matrix_options
@click.option(
    "--text",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Plain text in UTF-8 to score. Default: a bundled one.",
)
@click.option(
    "--context", metavar="N", type=click.IntRange(16, 1 << 20), help="Tokens in a chunk. Default: 512."
)
@click.option(
    "--chunks", metavar="N", type=click.IntRange(1, 10_000), help="The most chunks to score. Default: 2."
)
@click.option("--rounds", "--budget", "--margin", expose_value=False, help="Ignored, since nothing is timed.")
@click.option(
    "--format", type=click.Choice(["table", "md", "json", "csv"]), default="table", show_default=True
)
def command(
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    text: Path | None,
    context: int | None,
    chunks: int | None,
    format: str,
    **choices: Any,
) -> None:
    """Compare the probabilities of each cell of MATRIX with its baseline's, through llama-perplexity.

    The text is scored one token at a time, as in a generation, and in batches. A cell is `identical`,
    `equivalent` if it is about as far from the baseline as harmless changes take the baseline itself, or `worse`.
    The exit status is 1 if any is worse. MATRIX and the options are those of `run`. MATRIX may also be a run's
    folder, which then gains the result.

    \b
    Examples:
      forkctl quality --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --build cuda:stock,cuda
      forkctl quality --model model.gguf --args= --args='-ctk q8_0 -ctv q8_0' --text wiki.txt --chunks 8
      forkctl quality results/20270104-093000-speed
    """
    from forkctl.errors import ForkctlError
    from forkctl.measure.execute import lanes, resuming
    from forkctl.report import formats
    from forkctl.runs.folder import MANIFEST
    from forkctl.stats.summary import summarize
    from forkctl.studies.quality import check, sample

    chosen = sample.TextSample.read(text, context or sample.CONTEXT, chunks or sample.CHUNKS)
    if matrix and (Path(matrix) / MANIFEST).is_file():
        if output or dry_run or any(choices[key] for key in choices.keys() - {"cuda_arch", "jobs"}):
            raise click.UsageError("A run is checked as it was measured; leave the matrix's options out.")
        folder = resuming.reopen(Path(matrix))
    else:
        planned, name = matrices.experiment_from(matrix, slurm=False, **choices)
        plan, _ = planned.plan()
        check.require_program(plan.targets)
        if dry_run:
            _show_plan(plan, chosen)
            return
        path = matrices.run_path(output, planned.fork, f"{name}-quality")
        folder = planned.create(path, matrices.own_command())
    lane = lanes.choose(folder.manifest, matrices.gpu_list(gpus))[0]
    click.echo(f"The run is in {folder.path}", err=True)
    with resuming.filling(folder, "quality"):
        check.check(folder, lane, chosen)
    summary = summarize(folder.read())
    click.echo(formats.render(summary, format).rstrip("\n"))
    problems = [
        f"Cell {cell.cell.id} is worse: {quality.fault}."
        if quality.fault
        else f"Cell {cell.cell.id} was not scored: {quality.found.failure}."
        for cell in summary.cells
        if (quality := cell.quality) and quality.verdict in ("worse", None)
    ]
    if problems:
        raise ForkctlError("\n".join(problems))


def _show_plan(plan: "Plan", sample: "TextSample") -> None:
    from forkctl.studies.quality import check, perplexity

    for cell in plan.cells:
        role = f"against {cell.baseline}" if cell.baseline else "baseline"
        click.echo(f"{cell.id}  ({f'skipped: {cell.skipped}' if cell.skipped else role})")
        for flags in () if cell.skipped else check.PASSES.values():
            job, _ = perplexity.without_serving(plan.job(cell))
            click.echo(
                f"    {job.in_shell(perplexity.command(job, sample, Path('TEXT'), Path('LOGITS'), flags))}"
            )
