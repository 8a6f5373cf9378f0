from typing import Any

import click

from forkctl.cli import options, orders, results


@click.command("profile", short_help="Show where the time of a step and of a prompt goes.")
@orders.matrix_options
@click.option("--cells", metavar="IDS", help="Profile only these cells, such as c1,c5.")
@click.option("--nsys", is_flag=True, help="Also record each cell with Nsight Systems.")
def command(dry_run: bool, cells: str | None, nsys: bool, **choices: Any) -> None:
    """Trace each cell of MATRIX through CUPTI: graph captures, GPU-busy and GPU-waiting time, kernels.

    It needs a CUDA GPU, and works on unmodified binaries. MATRIX and the options are those of `run`. MATRIX
    may also be a run's folder, which then gains the profiles. Each cell gets a timeline for Perfetto.

    \b
    Examples:
      forkctl profile --build cuda:stock,cuda --generate 8192
      forkctl profile results/20270104-093000-pad-graphs
    """
    from forkctl.studies import run
    from forkctl.studies.profile import workflow

    order = orders.take(choices, free=["matrix", "cells", "nsys"])
    results.show(run.dry_run(order) if dry_run else workflow.profile(order, options.listed(cells), nsys))
