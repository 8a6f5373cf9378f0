from pathlib import Path
from typing import Literal

import click


@click.command()
@click.option(
    "--from",
    "origin",
    type=click.Choice(["git", "pypi"]),
    help="Where to fetch the pin.  [default: pypi if fork.yaml has that entry]",
)
@click.option("--force", is_flag=True, help="Save unexported work under a git ref, and reset the checkout.")
def command(origin: Literal["git", "pypi"] | None, force: bool) -> None:
    """Fetch the pin and apply the patches in llama.cpp/.

    Each patch becomes one commit. Either all of them apply or nothing changes, and work in the checkout is
    never discarded.

    \b
    Example:
      forkctl apply && git -C llama.cpp log --oneline
    """
    from forkctl.fork import Fork
    from forkctl.series.apply import apply

    result = apply(Fork.find(Path.cwd()), origin=origin, force=force)
    count = len(result.state.entries)
    series = f"{count} patch{'' if count == 1 else 'es'} on upstream {result.state.base[:9]}"
    line = f"Applied {series}." if result.changed else f"llama.cpp/ is up to date: {series}."
    click.echo(f"{line} Its unexported work is untouched." if result.unexported else line)
