from pathlib import Path

import click


@click.command()
@click.option("--continue", "resume", is_flag=True, help="Go on after resolving a conflict.")
@click.option(
    "--skip", is_flag=True, help="Drop the patch that conflicts, or keep your own version of a file."
)
@click.option("--abort", is_flag=True, help="Put everything back as it was.")
def command(resume: bool, skip: bool, abort: bool) -> None:
    """Bring a fork made by init up to the one in this forkctl.

    The pin, patches, profiles, matrices and workflows are merged with your own patches and edits. A conflict
    stops it as it does a rebase, and the fork's files change only when everything is merged.

    \b
    Example:
      forkctl upgrade && git diff
    """
    from forkctl import __version__
    from forkctl.fork import Fork
    from forkctl.series import upgrade

    if resume + skip + abort > 1:
        raise click.UsageError("Give at most one of --continue, --skip and --abort.")
    fork = Fork.find(Path.cwd())
    if abort:
        upgrade.abort(fork)
        click.echo("The upgrade is undone.")
        return
    result = upgrade.resume(fork, skip=skip) if resume or skip else upgrade.start(fork)
    if not result:
        click.echo(f"The fork is up to date with forkctl {__version__}.")
        return
    for path, change in sorted(result.changes.items()):
        click.echo(f"{change:8} {path}")
    count = len(result.patches)
    series = f"{count} patch{'' if count == 1 else 'es'} on upstream {result.pin.commit[:9]}"
    click.echo(f"Upgraded to forkctl {__version__}: {series}.")
