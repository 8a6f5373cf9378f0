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

    GPUs are numbered as nvidia-smi numbers them, and those that the build has no code for are hidden. A build of
    another ref than the pin is confined: it can use only the files that ARGS name, and none of your keys.
    If the build cannot fetch the model of `-hf` itself, forkctl does.

    \b
    Example:
      forkctl exec cuda -- llama-server -m "$(forkctl model synth:small)"
    """
    from forkctl.builds import builder
    from forkctl.builds.launch import launch
    from forkctl.studies.serve.fetching import with_local_models

    fork = options.optional_fork()
    build = builder.obtain(fork, name, options.overrides(fork, **choices))
    build.program(program)  # a mistake shows before any download
    launch(build, program, with_local_models(build, program, args, fork))
