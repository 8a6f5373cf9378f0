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

    GPUs are numbered as nvidia-smi numbers them, and those that the build has no code for are hidden. A build of
    another ref than the pin gets none of your tokens or keys, and another home folder.

    \b
    Example:
      forkctl exec cuda -- llama-server -m "$(forkctl model synth:small)"
    """
    from forkctl import storage
    from forkctl.builds import builder, strangers
    from forkctl.host import gpu
    from forkctl.measure.execute import lanes

    fork = options.optional_fork()
    build = builder.obtain(fork, name, options.overrides(fork, **choices))
    path = build.program(program)
    env = dict(os.environ)
    if build.record and build.record.foreign:
        (home := storage.cache_dir() / "foreign-home").mkdir(parents=True, exist_ok=True)
        env = strangers.environment(str(home))
        if "LLAMA_API_KEY" in os.environ:
            click.echo("LLAMA_API_KEY is kept from this build, so its server will ask for no key.", err=True)
    env["LD_LIBRARY_PATH"] = build.library_path()
    if build.backend == "cuda":
        env |= gpu.environment(lanes.architectures(build.record.options if build.record else {}))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execve(path, [str(path), *args], env)
