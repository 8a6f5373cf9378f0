from pathlib import Path

import click


@click.command()
@click.argument("good")
@click.argument("bad")
@click.option(
    "--run",
    metavar="CMD",
    help="Let this command decide: 0 is good, 125 skips, 1 to 127 is bad. It is split into words, not given "
    "to a shell, and runs in a copy of the fork that is pinned at each step's commit.",
)
def command(good: str, bad: str, run: str | None) -> None:
    """Find the upstream commit that broke the series.

    Prints the first commit after GOOD at which a patch conflicts, or at which CMD fails. GOOD and BAD are
    commits, tags or branches of upstream, pypi:VERSION, or `pin`. The fork stays as it is.

    \b
    Example:
      forkctl bisect pin master
      forkctl bisect pin master --run 'forkctl run matrices/gate.yaml --fail-if-slower 3'
    """
    from forkctl.fork import Fork
    from forkctl.series.bisect import bisect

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
