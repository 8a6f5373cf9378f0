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
def command(check: bool, anew: bool) -> None:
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
