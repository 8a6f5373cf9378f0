from pathlib import Path
from typing import Any

import click

from forkctl.cli import options


@click.command("package", cls=options.BuildCommand, short_help="Make a release archive of a build.")
@click.argument("name", metavar="[BUILD]", default="release", shell_complete=options.complete_build)
@options.output_folder
@options.build_options
@click.option("--cuda-runtime", is_flag=True, help="Also make a companion archive of cudart and cuBLAS.")
@click.option(
    "--force", is_flag=True, help="Package a native, lean or unexported build; the manifest says so."
)
def command(name: str, output: Path, cuda_runtime: bool, force: bool, **choices: Any) -> None:
    """Make a reproducible archive of BUILD (default: release), and a SHA256SUMS beside it.

    \b
    Examples:
      forkctl package release -o dist --cuda-runtime
      forkctl package release-cpu -o dist
    """
    from forkctl.build import builder, package

    fork = options.optional_fork()
    overrides = options.overrides(fork, **choices)
    planned = builder.plan(fork, name, overrides)
    package.require_fit(planned, force)
    build = builder.finish(fork, planned, overrides.jobs)
    for path in package.package(build, output, cuda_runtime=cuda_runtime, force=force):
        click.echo(path)
