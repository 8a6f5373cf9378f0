from pathlib import Path

import click


@click.command("import")
@click.argument("source", required=False)
@click.option("--squash", is_flag=True, help="Make one patch, not one for each commit or mail.")
@click.option("--name", metavar="NAME", help="The new patch's file name.  [default: from its subject]")
@click.option("-p", "--strip", type=click.IntRange(0, 99), metavar="N", help="A patch file's strip level.")
@click.option("--continue", "resume", is_flag=True, help="Go on after resolving a conflict.")
@click.option("--skip", is_flag=True, help="Drop the patch that conflicts, and go on.")
@click.option("--abort", is_flag=True, help="Put everything back as it was.")
def command(
    source: str | None,
    squash: bool,
    name: str | None,
    strip: int | None,
    resume: bool,
    skip: bool,
    abort: bool,
) -> None:
    """Add a branch, range, pull request or patch file to the series.

    SOURCE is a branch, a commit, A..B or pull/N/head of upstream, URL#REF for one of another repository, a
    patch file, or - for standard input. Each commit becomes a patch that keeps its author and notes its origin.
    Importing the same origin again replaces the earlier version.
    A conflict leaves ordinary markers in llama.cpp/, and patches/ changes only when every patch is in.

    Importing runs nothing, but the next build runs the imported code: read it first.

    \b
    Example:
      forkctl import pull/12345/head --squash --name faster-rope
      forkctl import ~/llama.cpp#my-branch
    """
    import sys

    from forkctl.fork import Fork
    from forkctl.series import importing, reimport, sequence

    if bool(source) + resume + skip + abort != 1:
        raise click.UsageError("Give exactly one of SOURCE, --continue, --skip and --abort.")
    if not source and (squash or name or strip is not None):
        raise click.UsageError("--squash, --name and -p go with SOURCE.")
    fork = Fork.find(Path.cwd())
    if abort:
        sequence.abort(fork, command="import")
        click.echo("The import is undone.")
        return
    if source:
        content = sys.stdin.buffer.read() if source == "-" else None
        source = source if content is None else reimport.STANDARD_INPUT
        result = importing.start(fork, source, name=name, squash=squash, strip=strip, content=content)
    else:
        result = sequence.resume(fork, skip=skip, command="import")
    for path, change in result.changes.items():
        click.echo(f"{change:8} {path}")
    if not result.changes:
        click.echo("Nothing was imported, and patches/ is unchanged.")
