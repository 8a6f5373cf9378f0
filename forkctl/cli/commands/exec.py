import os
import signal
from typing import Any

import click

from forkctl.cli import options


@click.command("exec", cls=options.BuildCommand, short_help="Run one of a build's programs.")
@click.argument("name", metavar="BUILD", shell_complete=options.complete_build)
@click.argument("program", metavar="-- PROGRAM")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@options.build_options
def command(name: str, program: str, args: tuple[str, ...], **choices: Any) -> None:
    """Run PROGRAM of BUILD in your own environment, building it first if need be.

    \b
    Example:
      forkctl exec cuda -- llama-server -m "$(forkctl model synth:small)"
    """
    from forkctl.build import builder

    fork = options.optional_fork()
    build = builder.obtain(fork, name, options.overrides(fork, **choices))
    path = build.program(program)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execve(path, [str(path), *args], os.environ | {"LD_LIBRARY_PATH": build.library_path()})
