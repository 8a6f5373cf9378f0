import functools
from pathlib import Path
from typing import Any

import click

from forkctl.cli import matrices, variants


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
    help="Find the commit that cost this much generation speed. The options below belong to this one.",
)
@click.option("--budget", metavar="TIME", help="The most measuring for one commit. Default: 30m.")
@matrices.matrix_options
def command(good: str, bad: str, run: str | None, slower: float | None, **choices: Any) -> None:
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
        _by_speed(good, bad, slower, **choices)
        return
    if any(choices[key] for key in choices.keys() - {"cuda_arch"}):
        raise click.UsageError("A matrix and its options need --slower PERCENT.")
    culprit = bisect(Fork.find(Path.cwd()), good, bad, None if run is None else _words(run))
    click.echo(f"{culprit.commit.id} {culprit.commit.description.subject}")
    for fit in culprit.conflicts:
        click.echo(f"{fit.patch} conflicts in {', '.join(fit.files)}")


def _by_speed(
    good: str,
    bad: str,
    percent: float,
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    **choices: Any,
) -> None:
    from collections.abc import Sequence

    from forkctl.errors import ForkctlError
    from forkctl.series import commits
    from forkctl.series.upstream import store
    from forkctl.studies.bisect import search as regression
    from forkctl.studies.bisect.workflow import MOST_ROUNDS, Bisection
    from forkctl.studies.variants import of_builds
    from forkctl.text import printable

    planned = variants.experiment_from(matrix, choices)
    if dry_run:
        matrices.show_plan(of_builds(planned, planned.matrix.build[-1:]))
        return
    new_path = functools.partial(matrices.run_path, output, planned.fork, "bisect")
    work = Bisection.open(
        planned, (good, bad), percent, output, new_path, matrices.own_command(), matrices.gpu_list(gpus)
    )
    click.echo(printable(f"Bisecting {len(work.state.line) - 1} commits in {work.path}"), err=True)

    def title(commit: str) -> str:
        return printable(str(commits.read(store.repository(), commit)))

    def measure(commit: str, settled: regression.Settled) -> Sequence[float] | str:
        run = work.measure(commit, lambda run: settled(regression.ratios_in(run)))
        return run if isinstance(run, str) else regression.ratios_in(run)

    def tell(step: regression.Step) -> None:
        click.echo(f"{step.verdict:9} {title(step.commit)}: {printable(str(step))}", err=True)

    try:
        outcome = regression.search(work.state.line, percent, MOST_ROUNDS, measure, tell)
    except regression.NoLossError:
        work.finish()  # or the same command would never look at where a branch has moved
        raise
    work.finish()
    if len(outcome.suspects) > 1:
        noisy = outcome.steps[-1].verdict == "undecided"
        cause = "Noise cannot settle which commit it is" if noisy else "Some commits could not be measured"
        raise ForkctlError(
            "\n".join([f"{cause}. It is one of these:", *(f"  {title(c)}" for c in outcome.suspects)]),
            "Bisect that range on a quieter machine, or with a longer `generate` or a larger --budget."
            if noisy
            else "All but the last were skipped, for the reasons above.",
        )
    culprit = commits.read(store.repository(), outcome.suspects[0])
    click.echo(printable(f"{culprit.id} {culprit.description.subject}"))
    steps = {step.commit: step for step in outcome.steps}
    click.echo(f"Its speed against {good}: {steps[culprit.id]}.")
    if before := steps.get(work.state.line[work.state.line.index(culprit.id) - 1]):
        click.echo(f"That of the commit before it: {before}.")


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
