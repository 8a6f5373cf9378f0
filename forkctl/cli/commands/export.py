from pathlib import Path

import click


@click.command()
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if llama.cpp/ and patches/ differ.")
@click.option(
    "--all",
    "anew",
    is_flag=True,
    help="Also write unchanged patches, which moves their new files into folders.",
)
@click.option(
    "--diff",
    "since",
    metavar="[REV]",
    is_flag=False,
    flag_value="",
    help="Write nothing; show what changed in the source tree, patch by patch, since that revision of the fork."
    "  [default: HEAD, or the last export if the fork is not in git]",
)
def command(check: bool, anew: bool, since: str | None) -> None:
    """Write the commits of llama.cpp/ back to patches/.

    Commit, amend, reorder and drop with plain git first. A patch that has not changed is not rewritten, and
    a reworded one keeps its file name.

    \b
    Example:
      git -C llama.cpp commit -a --amend --no-edit && forkctl export
    """
    import logging

    from forkctl.errors import ForkctlError
    from forkctl.fork import Fork
    from forkctl.series.export import export

    if since is not None:
        if check or anew:
            raise click.UsageError("--diff goes with neither --check nor --all.")
        _print_diff(since)
        return
    result = export(Fork.find(Path.cwd()), check=check, anew=anew)
    for name, change in result.changes.items():
        click.echo(f"{'to be ' if check else ''}{change:8} patches/{name}")
    if check and result.changes:
        raise ForkctlError("patches/ differs from the commits of llama.cpp/.", "Run `forkctl export`.")
    if result.uncommitted:
        message = f"Uncommitted in llama.cpp/, and so in no patch: {', '.join(result.uncommitted)}."
        if check:
            raise ForkctlError(message, "Commit or remove those changes, then run `forkctl export`.")
        logging.getLogger(__name__).warning("%s", message)
    if not result.changes:
        click.echo("patches/ is up to date.")


def _print_diff(since: str) -> None:
    import logging

    from forkctl.fork import Fork
    from forkctl.series import interdiff
    from forkctl.text import printable

    result = interdiff.since(Fork.find(Path.cwd()), since)
    if result.uncommitted:
        logging.getLogger(__name__).warning(
            "Uncommitted, and so left out: %s.", ", ".join(result.uncommitted)
        )
    if result.same_tree:
        click.echo(f"Nothing has changed in the source tree since {result.since}.")
    elif len(set(result.pins)) > 1:
        click.echo(
            "The pin has moved from {:.9} to {:.9}. Upstream's own changes are left out.".format(*result.pins)
        )
        if not any(patch.diff for patch in result.patches):
            click.echo(f"No patch's code has changed since {result.since}.")
    for name, change, diff in result.patches:
        click.secho(f"{change:8} {name}", bold=True)
        for line in () if result.same_tree else diff.split("\n")[:-1]:
            shown = "\t".join(map(printable, line.split("\t")))
            click.secho(shown, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1]))
