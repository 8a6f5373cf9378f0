from typing import Any

import click

from forkctl.cli import options


@click.command("serve", short_help="Start the fork's llama-server for a model, from any folder.")
@click.argument("model", metavar="MODEL")
@options.serving_options
@click.option(
    "--dry-run", is_flag=True, help="Only print the command. It fetches no model and compiles nothing."
)
def command(dry_run: bool, **choices: Any) -> None:
    """Fetch MODEL and its projector, find or make a build, and start llama-server with its web UI.

    It listens on loopback. FLAGS are llama-server's, and win over what forkctl adds: MTP where it should pay, what
    `tune` confirmed, and any switch that `doctor` found needed. The server takes forkctl's place as a process.

    \b
    Examples:
      forkctl serve ggml-org/gemma-3-4b-it-GGUF
      forkctl serve my.gguf -- --port 8080 -ctk q8_0 -ctv q8_0
    """
    from forkctl.studies.serve import workflow

    request = options.serving_request(**choices)
    if dry_run:
        click.echo(workflow.dry_run(request))
    else:
        workflow.serve(request)
