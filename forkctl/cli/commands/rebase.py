from pathlib import Path

import click


@click.command()
@click.argument("ref", required=False)
@click.option("--continue", "resume", is_flag=True, help="Go on after resolving a conflict.")
@click.option("--skip", is_flag=True, help="Drop the patch that conflicts, and go on.")
@click.option("--abort", is_flag=True, help="Put everything back as it was.")
def command(ref: str | None, resume: bool, skip: bool, abort: bool) -> None:
    """Move the series to another upstream commit.

    REF is a commit, tag or branch of upstream, or pypi:VERSION. A conflict leaves ordinary markers in
    llama.cpp/. fork.yaml and patches/ change only when every patch has moved.

    \b
    Example:
      forkctl rebase master
      forkctl rebase --continue
    """
    from forkctl.fork import Fork
    from forkctl.series import rebase, sequence

    if (ref is not None) + resume + skip + abort != 1:
        raise click.UsageError("Give exactly one of REF, --continue, --skip and --abort.")
    fork = Fork.find(Path.cwd())
    if abort:
        sequence.abort(fork)
        click.echo(f"The rebase is undone: llama.cpp/ is back on upstream {fork.upstream.commit[:9]}.")
        return
    result = sequence.resume(fork, skip=skip) if ref is None else rebase.start(fork, ref)
    count = len(result.patches)
    release = f" (pypi:{result.pin.pypi.version})" if result.pin.pypi else ""
    dropped = f"; dropped {', '.join(result.dropped)}" if result.dropped else ""
    click.echo(
        f"Rebased {count} patch{'' if count == 1 else 'es'} onto {result.pin.commit[:9]}{release}{dropped}."
    )
