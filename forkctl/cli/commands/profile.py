from pathlib import Path
from typing import Any

import click

from forkctl.cli import matrices, options


@click.command("profile", short_help="Show where a decode step's time goes.")
@matrices.matrix_options
@click.option("--cells", metavar="IDS", help="Profile only these cells, such as c1,c5.")
@click.option("--nsys", is_flag=True, help="Also record each cell with Nsight Systems.")
def command(
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    cells: str | None,
    nsys: bool,
    **choices: Any,
) -> None:
    """Trace each cell of MATRIX through CUPTI: graph captures, GPU-busy and GPU-waiting time, kernels.

    It needs a CUDA GPU, and works on unmodified binaries. MATRIX and the options are those of `run`. MATRIX
    may also be a run's folder, which then gains the profiles. Each cell gets a timeline for Perfetto.

    \b
    Examples:
      forkctl profile --build cuda:stock,cuda --generate 8192
      forkctl profile results/20270104-093000-pad-graphs
    """
    from forkctl.errors import ForkctlError, InputError
    from forkctl.host import gpu
    from forkctl.measure.execute import lanes, resuming
    from forkctl.report import formats
    from forkctl.runs.folder import MANIFEST
    from forkctl.stats.summary import cells_named, summarize
    from forkctl.studies.profile import profiler

    nsys_path = profiler.find_nsys() if nsys else None
    if not dry_run and not gpu.devices():
        raise InputError(
            "`profile` traces CUDA, and there is no NVIDIA GPU here.",
            "Run it on a GPU machine. `forkctl run` finds stalls on any machine.",
        )
    if matrix and (Path(matrix) / MANIFEST).is_file():
        if output or dry_run or any(choices[key] for key in choices.keys() - {"cuda_arch", "jobs"}):
            raise click.UsageError("A run is profiled as it was measured; leave the other options out.")
        folder = resuming.reopen(Path(matrix))
    else:
        planned, name = matrices.experiment_from(matrix, slurm=False, **choices)
        if dry_run:
            matrices.show_plan(planned)
            return
        path = matrices.run_path(output, planned.fork, f"{name}-profile")
        folder = planned.create(path, matrices.own_command())
    chosen = cells_named(folder.manifest, options.cell_ids(cells)) if cells else folder.manifest.cells
    lane = lanes.choose(folder.manifest, matrices.gpu_list(gpus))[0]
    click.echo(f"The profile is in {folder.path}", err=True)
    with resuming.filling(folder):
        profiler.profile(folder, chosen, lane, nsys_path)
    run = folder.read()
    click.echo(formats.render(summarize(run), "table").rstrip("\n"))
    if failed := [cell for cell, profile in run.profiles.items() if profile.failure]:
        raise ForkctlError(
            f"These cells have no profile: {', '.join(failed)}. Logs are in {folder.path / 'logs'}."
        )
