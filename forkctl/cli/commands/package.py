import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from forkctl.cli import options


def _version(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}", text):
        raise click.BadParameter("write up to 64 letters, digits and `.`, `_`, `+` or `-`, such as v1.2.0")
    return text


@click.command("package", cls=options.BuildCommand, short_help="Make a release archive of a build.")
@click.argument("name", metavar="[BUILD]", default="release", shell_complete=options.complete_build)
@options.output_folder
@options.build_options
@click.option("--cuda-runtime", is_flag=True, help="Also make a companion archive of cudart and cuBLAS.")
@click.option(
    "--force", is_flag=True, help="Package a native, lean or unexported build; the manifest says so."
)
@click.option(
    "--version",
    "release",
    metavar="VERSION",
    callback=_version,
    help="The release's version, such as v1.2.0, for the file names, the manifest and the programs' --version.",
)
@click.option(
    "--since",
    metavar="TAG|ARCHIVE",
    help="The earlier release that the notes compare with. Default: the fork's latest other v* tag.",
)
@click.option(
    "--sign",
    "key",
    metavar="KEY",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Sign each file with this OpenSSH key.",
)
@click.option("--image", is_flag=True, help="Also make an OCI image. It needs umoci.")
@click.option("--wheel", is_flag=True, help="Also make a wheel of the programs, for `serve`.")
def command(name: str, output: Path, release: str | None, since: str | None, **choices: Any) -> None:
    """Make a reproducible archive of BUILD (default: release), with checksums, release notes and an SBOM.

    \b
    Examples:
      forkctl package release -o dist --cuda-runtime
      forkctl package release-cpu --version v1.2.0 --sign release-key --image
    """
    from forkctl.release import package, workflow

    wanted = package.Wanted(**{field.name: choices.pop(field.name) for field in fields(package.Wanted)})
    fork = options.optional_fork()
    overrides = replace(options.overrides(fork, **choices), release=release)
    for path in workflow.release(fork, name, overrides, output, wanted, since):
        click.echo(path)
