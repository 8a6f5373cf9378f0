from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from forkctl.fork import Fork
    from forkctl.series.check import Trial

_COLOURS = {"clean": "green", "merged": "yellow", "upstream": "cyan", "conflict": "red", "failed": "red"}


@click.command()
@click.argument("refs", metavar="REF...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print a list of {patch, ref, commit, state, files}.")
@click.option(
    "--build",
    "profile",
    metavar="[PROFILE]",
    is_flag=False,
    flag_value="cpu",
    help="Also compile at each ref that has no conflict.  [default profile: cpu]",
)
def command(refs: tuple[str, ...], as_json: bool, profile: str | None) -> None:
    """Show how each patch fits other upstream commits.

    A REF is a commit, tag or branch of upstream, or pypi:VERSION. The checkout is not touched. Exits with 1
    if a patch conflicts or a build fails.

    \b
      clean     applies as it is
      merged    needs a three-way merge, which succeeds
      upstream  upstream already has it
      conflict  needs resolving by hand

    \b
    Example:
      forkctl check master pypi:0.3.36
    """
    import json

    from forkctl.fork import Fork
    from forkctl.series.check import check

    fork = Fork.find(Path.cwd())
    if profile and profile != "cpu" and not _is_profile(fork, profile):
        refs, profile = (profile, *refs), "cpu"  # `check --build REF`
    if not refs:
        raise click.UsageError("Name at least one REF, such as master or pypi:0.3.36.")
    trials = check(fork, refs)
    builds = {ref: _build(fork, ref, trial, profile) for ref, trial in trials.items()} if profile else {}
    if as_json:
        rows = [
            {"patch": fit.patch, "ref": ref, "commit": trial.commit, "state": fit.state, "files": fit.files}
            | ({"build": builds[ref]} if builds else {})
            for ref, trial in trials.items()
            for fit in trial.fits
        ]
        click.echo(json.dumps(rows, indent=2))
    else:
        _print_table(trials, builds)
    if "failed" in builds.values() or not all(trial.source for trial in trials.values()):
        raise click.exceptions.Exit(1)


def _is_profile(fork: "Fork", name: str) -> bool:
    from forkctl.builds.profiles import profile_files

    return name in profile_files(fork)


def _build(fork: "Fork", ref: str, trial: "Trial", profile: str) -> str:
    from forkctl.builds.builder import build_source
    from forkctl.errors import ForkctlError, InputError

    if not trial.source:
        return "skipped"
    try:
        build_source(fork, trial.source, profile)
    except InputError:
        raise
    except ForkctlError as error:
        click.echo(f"At {ref}: {error}", err=True)
        return "failed"
    return "ok"


def _print_table(trials: "dict[str, Trial]", builds: dict[str, str]) -> None:
    """Plain columns, which no terminal's width cuts short."""
    rows = [["patch", *trials], ["", *(trial.commit[:9] for trial in trials.values())]]
    for fits in zip(*(trial.fits for trial in trials.values()), strict=True):
        rows.append([fits[0].patch, *(fit.state for fit in fits)])
    if builds:
        rows.append(["(build)", *builds.values()])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = (
            click.style(cell, fg=_COLOURS.get(cell) if number else None, bold=not number)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())
    conflicts = [(ref, fit) for ref, trial in trials.items() for fit in trial.fits if fit.files]
    if conflicts:
        click.echo()
    for ref, fit in conflicts:
        click.echo(f"{fit.patch} conflicts with {ref} in {', '.join(fit.files)}")
