from pathlib import Path

import click


@click.command("verify", short_help="Check a release archive, and generate tokens with it.")
@click.argument("archive", type=click.Path(path_type=Path))
@click.option(
    "--model", default="synth:tiny", metavar="MODEL", help="What to generate from. Default: synth:tiny."
)
def command(archive: Path, model: str) -> None:
    """Check every hash and library of ARCHIVE, then run its llama-server in an empty environment.

    This runs the archive's programs. Its hashes show damage, not who made it.

    \b
    Example:
      forkctl verify dist/llama-*-linux-x86_64.tar.gz
    """
    from forkctl.bench.execute import smoke
    from forkctl.build import verify

    with verify.verified(archive) as unpacked:
        for finding in unpacked.findings:
            click.echo(finding)
        click.echo(smoke.generate(unpacked, model))
