import sys
from typing import Any

import click

from forkctl.cli import options, orders, results


@click.command("doctor", short_help="Check this machine, or that the fork is right and faster for a model.")
@click.argument("model", metavar="[MODEL]", required=False)
@options.serving_options
@click.option("--format", type=click.Choice(["table", "md", "json"]), default="table", show_default=True)
def command(format: str, **choices: Any) -> None:
    """With MODEL, examine the server that `serve` would start with the same arguments.

    It says which fast paths apply, and holds the fork's probabilities and speeds against upstream's kernels. If the
    fork is wrong or slower, it exits 1 and names the switch that cures that, which `serve` then uses.

    Without MODEL, check the compilers, tools, disk, GPU and CUDA toolkit, and exit 1 if something would stop `run`.

    \b
    Examples:
      forkctl doctor
      forkctl doctor my.gguf -- -ctk q8_0 -ctv q8_0
    """
    if choices["model"] is not None:
        from forkctl.studies.doctor.workflow import doctor

        results.show(doctor(options.serving_request(**choices), format))
    elif typed := orders.typed(but=()):
        raise click.UsageError(f"{typed[0]} needs a MODEL.")
    else:
        _check_machine()


def _check_machine() -> None:
    from forkctl.builds.toolchain import doctor

    findings = list(doctor.examine())
    colours = {"ok": "green", "note": "yellow", "missing": "red"}
    for finding in findings:
        state = click.style(f"{finding.state:8}", fg=colours[finding.state])
        click.echo(f"{state}{finding.topic:10}{finding.detail}")
        if finding.fix:
            click.echo(f"{'':18}fix: {finding.fix}")
    if any(finding.state == "missing" for finding in findings):
        sys.exit(1)
