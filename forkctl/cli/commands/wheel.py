from pathlib import Path
from typing import Any

import click

from forkctl.cli import options


@click.command(
    "wheel", cls=options.BuildCommand, short_help="Make a llama-cpp-python wheel on a build's library."
)
@click.argument("name", metavar="BUILD", shell_complete=options.complete_build)
@options.output_folder
@options.build_options
def command(name: str, output: Path, **choices: Any) -> None:
    """Make a wheel of the pinned llama-cpp-python with the libraries of BUILD, and print its path.

    \b
    Example:
      pip install "$(forkctl wheel cuda)"
    """
    from forkctl.release import workflow

    fork = options.optional_fork()
    click.echo(workflow.python_wheel(fork, name, options.overrides(fork, **choices), output))
