from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--empty", is_flag=True, help="Start with no patches.")
@click.option("--upstream", "url", metavar="URL", help="With --empty: a git URL or a local repository.")
@click.option("--ref", metavar="REF", help="With --empty: the commit, tag, branch or pypi:VERSION to pin.")
def command(folder: Path, empty: bool, url: str | None, ref: str | None) -> None:
    """Start a fork in DIR, as a copy of the bundled one.

    It gets the pin, the patches, build profiles, matrices and workflows. No file is overwritten.

    \b
    Example:
      forkctl init my-fork
      forkctl init other --empty --upstream https://github.com/ggml-org/llama.cpp.git --ref master
    """
    import shlex

    from forkctl.series import init

    if (url or ref) and not empty:
        raise click.UsageError(
            "--upstream and --ref need --empty. `forkctl rebase REF` moves the bundled patches."
        )
    fork = init.start_empty(folder, url, ref) if empty else init.copy_bundled(folder)
    enter = "" if fork.root == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    click.echo(f"Started a fork of upstream {fork.upstream.commit[:9]} in {fork.root}.")
    click.echo(f"Next: {enter}forkctl {'apply' if empty else 'run'}")
