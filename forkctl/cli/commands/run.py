import re
from pathlib import Path
from typing import Any

import click

from forkctl.cli import matrices
from forkctl.cli.cluster import slurm_options, take_cluster


def _gate(text: str) -> tuple[str, float]:
    from forkctl.runs.metrics import named

    typed = re.fullmatch(r"\s*(\w+)\s*(?:[=:]\s*(\d+(?:\.\d+)?)\s*%?\s*)?", text, re.ASCII)
    if not typed:
        raise click.BadParameter(
            f"write `{text}` as one metric and a percentage, such as ttft=10 or ttft=2.5"
        )
    metric, percent = named(typed[1].lower()), float(typed[2] or 1)
    if metric.better == "higher" and percent >= 100:
        raise click.BadParameter(f"{metric.title} cannot fall by more than {percent:g}%")
    return metric.name, percent


@click.command("run", short_help="Measure a matrix, building whatever is missing.")
@matrices.matrix_options
@click.option(
    "--rounds", metavar="N|auto", help="Measurements of each cell; auto goes on until verdicts settle."
)
@click.option("--budget", metavar="TIME", help="Start no round after this much measuring. With auto: 30m.")
@click.option("--margin", metavar="PERCENT", help="Differences within this count as the same. Default: 1.")
@click.option("--check-output/--no-check-output", default=None, help="Compare greedy output. Default: on.")
@click.option("--resume", metavar="RUN", type=click.Path(path_type=Path), help="Do what is missing of a run.")
@click.option(
    "--fail-if-slower",
    metavar="PERCENT",
    type=click.FloatRange(0, 100, max_open=True),
    is_flag=False,
    flag_value=1.0,
    help="Exit 1 if a cell is shown to be slower than its baseline by more than this; alone, 1.",
)
@click.option(
    "--fail-if-worse",
    metavar="METRIC[=PERCENT]",
    multiple=True,
    callback=lambda _context, _option, typed: [_gate(text) for text in typed],
    help="The same for any metric, such as ttft=10. It can be repeated.",
)
@slurm_options
def command(
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    resume: Path | None,
    fail_if_slower: float | None,
    fail_if_worse: list[tuple[str, float]],
    slurm: bool,
    **choices: Any,
) -> None:
    """Measure every cell of MATRIX in shuffled rounds, and say what is really faster.

    MATRIX is a file, or a name in matrices/. Options replace its keys, or stand for a matrix by themselves;
    commas or a repeated option make an axis. With neither, it is the default that fork.yaml names.
    Upstream, builds and models are fetched or made as needed.

    \b
    Examples:
      forkctl run
      forkctl run --model synth:small --build cuda:stock,cuda --rounds auto
      forkctl run --resume results/20270104-093000-pad-graphs
    """
    from dataclasses import replace

    from forkctl.errors import ForkctlError, InputError
    from forkctl.host import gpu
    from forkctl.measure.execute import lanes, outcome, resuming, schedule
    from forkctl.measure.execute import slurm as cluster
    from forkctl.report import formats
    from forkctl.stats import verdicts
    from forkctl.stats.summary import summarize
    from forkctl.studies.tune import record as tuning
    from forkctl.text import printable

    if slurm and gpus:
        raise click.UsageError("--gpus is for this machine; with --slurm use --slurm-gpus.")
    job = take_cluster(choices, slurm)
    if slurm and not dry_run:
        cluster.require()
    lanes.select(matrices.gpu_list(gpus), gpu.devices())

    if resume:
        changed = [key for key, value in choices.items() if value and key not in ("cuda_arch", "jobs")]
        if matrix or output or dry_run or changed:
            raise click.UsageError("--resume takes the matrix from the run; start a new run to change it.")
        if (resume / tuning.FILE).exists():
            raise InputError(f"{resume} is a search for the best flags.", "Use `forkctl tune --resume`.")
        folder = resuming.reopen(resume, same_machine=not slurm)
        if slurm != (cluster.NOTE in folder.manifest.notes):
            raise InputError(
                f"Cannot resume {resume}: it was measured {'on this machine' if slurm else 'on Slurm'}.",
                f"Resume it {'without' if slurm else 'with'} --slurm.",
            )
    else:
        planned, name = matrices.experiment_from(matrix, slurm=slurm, **choices)
        planned = replace(planned, notes=(*planned.notes, *[cluster.NOTE] * slurm))
        if dry_run:
            matrices.show_plan(planned)
            return
        path = matrices.run_path(output, planned.fork, name)
        if slurm:
            cluster.require_usable(path)
        folder = planned.create(path, matrices.own_command())

    click.echo(printable(f"The run is in {folder.path}"), err=True)
    with resuming.filling(folder, "run --slurm --resume" if slurm else "run --resume"):
        if slurm:
            cluster.fill(folder, job, verdicts.unsettled_cells)
        else:
            chosen = lanes.choose(folder.manifest, matrices.gpu_list(gpus))
            schedule.measure(folder, chosen, verdicts.unsettled_cells)
            schedule.check_outputs(folder, chosen[0])
    summary = summarize(folder.read())
    click.echo(formats.render(summary, "table").rstrip("\n"))
    problems = [] if fail_if_slower is None else verdicts.gate(summary, fail_if_slower)
    problems += [text for name, percent in fail_if_worse for text in verdicts.gate(summary, percent, name)]
    problems += outcome.failures(summary.run)
    if problems:
        raise ForkctlError("\n".join(problems))
