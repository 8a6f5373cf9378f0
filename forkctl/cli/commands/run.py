from pathlib import Path
from typing import Any

import click

from forkctl.cli import matrices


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
@click.option("--slurm", is_flag=True, help="Send each round to a Slurm cluster as a job.")
@click.option("--slurm-partition", metavar="NAME", help="Default: the cluster's.")
@click.option(
    "--slurm-gpus", type=click.IntRange(0), metavar="N", help="For a job. Default: 1 for a CUDA build."
)
@click.option("--slurm-cpus", type=click.IntRange(1), metavar="N", help="For a job. Default: the cluster's.")
@click.option("--slurm-time", metavar="TIME", default="1h", help="For a job, such as 90m. Default: 1h.")
def command(
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    resume: Path | None,
    fail_if_slower: float | None,
    slurm: bool,
    slurm_partition: str | None,
    slurm_gpus: int | None,
    slurm_cpus: int | None,
    slurm_time: str,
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

    from forkctl.analysis import reports, verdicts
    from forkctl.analysis.summary import summarize
    from forkctl.bench.execute import lanes, resuming, schedule
    from forkctl.bench.execute import slurm as cluster
    from forkctl.bench.plan.matrix import parse_seconds
    from forkctl.errors import ForkctlError, InputError
    from forkctl.host import gpu

    if slurm and gpus:
        raise click.UsageError("--gpus is for this machine; with --slurm use --slurm-gpus.")
    if not slurm and (slurm_partition or slurm_gpus is not None or slurm_cpus):
        raise click.UsageError("The --slurm-* options need --slurm.")
    try:
        job = cluster.Cluster(slurm_partition, slurm_gpus, slurm_cpus, parse_seconds(slurm_time))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--slurm-time") from None
    if slurm and not dry_run:
        cluster.require()
    lanes.select(matrices.gpu_list(gpus), gpu.devices())

    if resume:
        changed = [key for key, value in choices.items() if value and key not in ("cuda_arch", "jobs")]
        if matrix or output or dry_run or changed:
            raise click.UsageError("--resume takes the matrix from the run; start a new run to change it.")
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
        folder = planned.create(matrices.run_path(output, planned.fork, name), matrices.own_command())

    click.echo(f"The run is in {folder.path}", err=True)
    with resuming.filling(folder):
        if slurm:
            cluster.fill(folder, job, verdicts.unsettled_cells)
        else:
            chosen = lanes.choose(folder.manifest, matrices.gpu_list(gpus))
            schedule.measure(folder, chosen, verdicts.unsettled_cells)
            schedule.check_outputs(folder, chosen[0])
    summary = summarize(folder.read())
    click.echo(reports.render(summary, "table").rstrip("\n"))
    problems = [] if fail_if_slower is None else verdicts.gate(summary, fail_if_slower)
    if failed := [cell.cell.id for cell in summary.cells if cell.status == "failed"]:
        problems.append(f"These cells failed: {', '.join(failed)}. Their logs are in {folder.path / 'logs'}.")
    if problems:
        raise ForkctlError("\n".join(problems))
