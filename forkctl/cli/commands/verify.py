from pathlib import Path

import click


@click.command("verify", short_help="Check a release archive, and generate tokens with it.")
@click.argument("archive", type=click.Path(path_type=Path))
@click.option(
    "--model", default="synth:tiny", metavar="MODEL", help="What to generate from. Default: synth:tiny."
)
@click.option(
    "--key",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The publisher's OpenSSH public key. Nothing is unpacked or run unless that key signed it.",
)
def command(archive: Path, model: str, key: Path | None) -> None:
    """Check every hash and library of ARCHIVE, then run its llama-server in an empty environment.

    Its hashes show damage; only --key shows who made it. Without that, its programs run confined if the system can.

    \b
    Example:
      forkctl verify dist/llama-*-linux-x86_64.tar.gz --key release-key.pub
    """
    from forkctl.studies.verify import verify

    for finding in verify(archive, key, model):
        click.echo(finding)
