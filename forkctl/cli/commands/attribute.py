from typing import Any

import click

from forkctl.cli import orders, results


@click.command("attribute", short_help="Measure each patch's own gain.")
@orders.measuring_options
@orders.build_only
@click.option(
    "--format",
    type=click.Choice(["table", "md", "html", "svg", "json", "csv"]),
    default="table",
    show_default=True,
)
def command(dry_run: bool, build_only: bool, format: str, **choices: Any) -> None:
    """Measure stock and then the series patch by patch, in shared rounds, and give each patch's own gain.

    MATRIX and the options give the workload, as in `run`. --build is the profile to compile with, or else
    several builds in order, such as the folders that --build-only prints; those need no compiler or network.
    The run's folder gets attribution.html, with a waterfall chart. MATRIX may also be such a folder, which is
    then only reported.

    \b
    Examples:
      forkctl attribute --model synth:small --lean
      forkctl attribute results/20270104-093000-attribute --format svg > gains.svg
    """
    from forkctl.studies.attribute import workflow

    order = orders.take(choices, free=["matrix"])
    if order.run and not choices["resume"]:
        results.show(workflow.show(order.run, format))
    elif dry_run or build_only:
        results.show(workflow.unmeasured(order, dry_run))
    else:
        results.show(workflow.attribute(order, format))
