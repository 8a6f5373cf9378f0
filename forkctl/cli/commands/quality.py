from pathlib import Path
from typing import Any

import click

from forkctl.cli import orders, results


@click.command("quality", short_help="Say whether each cell computes what its baseline does.")
@orders.matrix_options
@click.option(
    "--text",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Plain text in UTF-8 to score. Default: a bundled one.",
)
@click.option(
    "--context",
    metavar="N",
    type=click.IntRange(16, 1 << 20),
    help="Tokens in a chunk. Default: what the cells need, from 512.",
)
@click.option(
    "--chunks",
    metavar="N",
    type=click.IntRange(1, 10_000),
    help="The most chunks to score. Default: 2, or 1 if they are long.",
)
@click.option("--rounds", "--budget", "--margin", expose_value=False, help="Ignored, since nothing is timed.")
@click.option(
    "--format", type=click.Choice(["table", "md", "json", "csv"]), default="table", show_default=True
)
def command(
    dry_run: bool, text: Path | None, context: int | None, chunks: int | None, format: str, **choices: Any
) -> None:
    """Compare the probabilities of each cell of MATRIX with its baseline's, through llama-perplexity.

    The text is scored one token at a time, as in a generation, and in batches. A cell is `identical`,
    `equivalent` if it is about as far from the baseline as harmless changes take the baseline itself, or `worse`.
    The exit status is 1 if any is worse or gets no verdict. MATRIX and the options are those of `run`. MATRIX may
    also be a run's folder, which then gains the result.

    \b
    Examples:
      forkctl quality --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --build cuda:stock,cuda
      forkctl quality --model model.gguf --args= --args='-ctk q8_0 -ctv q8_0' --text wiki.txt --chunks 8
      forkctl quality results/20270104-093000-speed
    """
    from forkctl.studies.quality import sample, workflow

    order = orders.take(choices, free=["matrix", "text", "context", "chunks"])
    chosen = sample.TextSample.read(text, context, chunks)
    results.show(workflow.dry_run(order, chosen) if dry_run else workflow.quality(order, chosen, format))
