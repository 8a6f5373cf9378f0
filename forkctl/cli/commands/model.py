import click

from forkctl.cli import options


@click.command("model", short_help="Make or fetch a model and print its path.")
@click.argument("name", metavar="MODEL")
def command(name: str) -> None:
    """Make or fetch MODEL and print its path.

    MODEL is a GGUF file, hf:OWNER/REPO/FILE.gguf, hf:OWNER/REPO (safetensors, converted to Q8_0), or a model
    with random weights: synth:tiny, synth:small or synth:8b.

    \b
    Example:
      forkctl model hf:HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from forkctl.models import catalog

    click.echo(catalog.obtain(name, options.optional_fork()).path)
