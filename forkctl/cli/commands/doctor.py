import sys

import click


@click.command("doctor", short_help="Show what this machine lacks, each with its fix.")
def command() -> None:
    """Check the compilers, tools, disk, GPU and CUDA toolkit. Exits 1 if something would stop `run`.

    \b
    Example:
      forkctl doctor
    """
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
