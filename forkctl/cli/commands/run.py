import re
from typing import Any

import click

from forkctl.cli import orders, results
from forkctl.cli.cluster import slurm_options, take_cluster


def _gate(text: str) -> tuple[str, float]:
    from forkctl.runs.metrics import named

    typed = re.fullmatch(r"\s*(\w+)\s*(?:[=:]\s*(\d+(?:\.\d+)?)\s*%?\s*)?", text, re.ASCII)
    if not typed:
        raise click.BadParameter(
            f"write `{text}` as one metric and a percentage, such as ttft=10 or ttft=2.5"
        )
    metric, percent = named(typed[1]), float(typed[2] or 1)
    if metric.better == "higher" and percent >= 100:
        raise click.BadParameter(f"{metric.title} cannot fall by more than {percent:g}%")
    return metric.name, percent


@click.command("run", short_help="Measure a matrix, building whatever is missing.")
@orders.measuring_options
@click.option(
    "--limit", "limits", multiple=True, metavar="METRIC=VALUE", help="A service level, such as ttft_p95=1s."
)
@click.option(
    "--allow-loss", is_flag=True, default=None, help="Recommend a cell although it may lose quality."
)
@click.option(
    "--fail-if-slower",
    metavar="PERCENT",
    type=click.FloatRange(0, 100, max_open=True),
    is_flag=False,
    flag_value=1.0,
    help="Exit 1 if a cell is shown to be slower than its baseline by more than this; alone, 1.",
)
@click.option(
    "--fail-if-worse",
    metavar="METRIC[=PERCENT]",
    multiple=True,
    callback=lambda _context, _option, typed: [_gate(text) for text in typed],
    help="The same for any metric, such as ttft=10. It can be repeated.",
)
@slurm_options
def command(
    dry_run: bool,
    fail_if_slower: float | None,
    fail_if_worse: list[tuple[str | None, float]],
    slurm: bool,
    **choices: Any,
) -> None:
    """Measure every cell of MATRIX in shuffled rounds, and say what is really faster.

    MATRIX is a file, or a name in matrices/. Options replace its keys, or stand for a matrix by themselves;
    commas or a repeated option make an axis. With neither, it is the default that fork.yaml names.
    Upstream, builds and models are fetched or made as needed.

    \b
    Examples:
      forkctl run
      forkctl run --model synth:small --build cuda:stock,cuda --rounds auto
      forkctl run --model my.gguf --prompts agent --concurrency auto --limit ttft_p95=1s
      forkctl run --resume results/20270104-093000-pad-graphs --rounds 12
    """
    from forkctl.studies import run

    free = ["fail_if_slower", "fail_if_worse", "slurm", *(key for key in choices if key.startswith("slurm_"))]
    free.append("allow_loss")
    cluster = take_cluster(choices, slurm)
    order = orders.take(choices, free, cluster)
    gates = fail_if_worse if fail_if_slower is None else [(None, fail_if_slower), *fail_if_worse]
    results.show(run.dry_run(order) if dry_run else run.run(order, gates, bool(choices["allow_loss"])))
