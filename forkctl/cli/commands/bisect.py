from pathlib import Path
from typing import Any

import click

from forkctl.cli import orders, results


@click.command(short_help="Find the upstream commit that broke the series, or cost speed.")
@click.argument("good")
@click.argument("bad")
@click.option(
    "--run",
    metavar="CMD",
    help="Let this command decide: 0 is good, 125 skips, 1 to 127 is bad. It is split into words, not given "
    "to a shell, and runs in a copy of the fork that is pinned at each step's commit.",
)
@click.option(
    "--slower",
    metavar="PERCENT",
    type=click.FloatRange(0, 100, min_open=True, max_open=True),
    help="Find the commit that cost this much speed. The options below belong to this one.",
)
@click.option("--budget", metavar="TIME", help="The most measuring for one commit. Default: 30m.")
@orders.matrix_options
def command(
    good: str, bad: str, run: str | None, slower: float | None, dry_run: bool, **choices: Any
) -> None:
    """Find the upstream commit that broke the series, or that cost speed.

    Prints the first commit after GOOD at which a patch conflicts, or at which CMD fails. GOOD and BAD are
    commits, tags or branches of upstream, pypi:VERSION, or `pin`. The fork stays as it is.

    With --slower, each step is built with the series (with `--build cuda:stock`, without it) and paired with
    GOOD on the workload of MATRIX and the options. That runs the commits' code. After a kill, the same command
    goes on where it was.

    \b
    Example:
      forkctl bisect pin master
      forkctl bisect pin master --slower 5 --model synth:small --lean
      forkctl bisect pin master --run 'forkctl build cpu'
    """
    from forkctl.fork import Fork
    from forkctl.series.bisect import bisect

    if slower is not None:
        if run is not None:
            raise click.UsageError("--run and --slower both decide which commits are bad; keep one.")
        from forkctl.studies.bisect import workflow

        order = orders.take(choices)
        results.show(workflow.dry_run(order) if dry_run else workflow.by_speed(order, good, bad, slower))
        return
    if orders.typed(but=["good", "bad", "run", "cuda_arch"]):
        raise click.UsageError("A matrix and its options need --slower PERCENT.")
    culprit = bisect(Fork.find(Path.cwd()), good, bad, None if run is None else _words(run))
    click.echo(f"{culprit.commit.id} {culprit.commit.description.subject}")
    for fit in culprit.conflicts:
        click.echo(f"{fit.patch} conflicts in {', '.join(fit.files)}")


def _words(text: str) -> list[str]:
    import shlex

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--run") from None
    if not words:
        raise click.BadParameter("it is empty.", param_hint="--run")
    if operators := {"&&", "||", "|", ">", ">>"}.intersection(shlex.split(text, posix=False)):
        raise click.BadParameter(
            f"`{min(operators)}` needs a shell: write --run \"sh -c '...'\", or use a script.",
            param_hint="--run",
        )
    return words
