import click

from forkctl.cli import options


@click.command("model", short_help="Make or fetch a model and print its path.")
@click.argument("name", metavar="MODEL")
def command(name: str) -> None:
    """Make or fetch MODEL and print its path.

    MODEL is a GGUF file, a model on Hugging Face, or one with random weights such as synth:small or
    synth:qwen3-8b. Hugging Face's are named OWNER/REPO[:QUANT] as for llama.cpp's -hf, hf:OWNER/REPO/FILE.gguf,
    or by the address of their page. QUANT is Q4_K_M by default, and safetensors are converted to Q8_0.

    \b
    Examples:
      forkctl model ggml-org/GLM-4.7-Flash-GGUF:Q4_K_M
      forkctl model hf:HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from forkctl.models import catalog

    click.echo(catalog.obtain(name, options.optional_fork()).path)
