from pathlib import Path
from typing import Any

import click

from forkctl.cli import options, orders, results

_FORMATS = ["table", "md", "json", "csv", "html", "llama-swap", "preset"]
_KEYS = {
    "build": "A profile, PROFILE:stock, or a folder or archive of binaries. Default: cuda, or else cpu.",
    "prompts": "Real prompts: chat, code, agent or a file. Default: filler, and no speculation.",
    "depth": "Tokens in the context before a request.",
    "prompt": "Tokens of filler in a request. Default: 512, or 0 with --prompts.",
    "generate": "Tokens in an answer. Default: 128, or 512 with a GPU.",
    "concurrency": "Streams at once, or auto for the flags that hold the most within the limits.",
    "turns": "Turns on one growing context.",
    "rate": "Requests a second, arriving at random; auto; or recorded. Default: back to back.",
    "request": "FIELD=VALUE: a field of each request, such as temperature=0.",
    "args": "Flags to fix, such as --args='-t 4'.",
    "flag": "NAME=A fixes a flag, and NAME=A,B searches it.",
    "env": "NAME=A fixes a variable, and NAME=A,B searches it.",
}


@click.command("tune", short_help="Find the best flags for a model on this machine, and confirm them.")
@click.argument("model", required=False)
@click.option("--budget", metavar="TIME", help="For the search and its confirmation. Default: 10m.")
@click.option(
    "--context", metavar="TOKENS", help="What must fit, for each stream, such as 32k. Default: 4096."
)
@click.option(
    "--optimize",
    "--optimise",
    "objective",
    metavar="METRIC",
    help="Default: request, the time of a whole request.",
)
@click.option("--limit", multiple=True, metavar="METRIC=VALUE", help="Such as peak_vram=12GiB or ttft=200ms.")
@click.option("--allow-loss", is_flag=True, help="Accept settings that lose quality. The loss is shown.")
@options.combine(
    *(click.option(f"--{key}", multiple=True, metavar="VALUE", help=text) for key, text in _KEYS.items())
)
@click.option("--only", multiple=True, metavar="NAMES", help="Search only these dimensions, and your own.")
@click.option("--without", multiple=True, metavar="NAMES", help="Leave these dimensions at their defaults.")
@orders.starting_options
@click.option("--margin", metavar="PERCENT", help="A gain within this counts as none. Default: 1.")
@click.option("--check-output/--no-check-output", default=None, help="Of the finalists. Default: on.")
@click.option("--gpus", metavar="GPU", help="The GPU to use, such as 1.")
@click.option("--dry-run", is_flag=True, help="Show the need and the space, and measure nothing.")
@click.option(
    "--resume", metavar="RUN", type=click.Path(path_type=Path), help="Go on with a search, or show it."
)
@click.option("--format", type=click.Choice(_FORMATS), default="table", show_default=True)
def command(
    model: str | None,
    context: str | None,
    objective: str | None,
    limit: tuple[str, ...],
    allow_loss: bool,
    only: tuple[str, ...],
    without: tuple[str, ...],
    dry_run: bool,
    format: str,
    **choices: Any,
) -> None:
    """Search llama-server's flags for MODEL, then confirm the few best against the defaults in fresh rounds.

    The space comes from the model, the machine and the build's own --help. The result is the command that was
    measured, with its gain. The exit status is 1 if no setting meets the need.

    \b
    Examples:
      forkctl tune model.gguf --prompts chat --context 16k
      forkctl tune synth:qwen3-30b-a3b --build cuda:stock --limit peak_vram=12GiB
      forkctl tune --resume results/20270104-093000-tune --format llama-swap
    """
    from forkctl.studies.tune import need, workflow
    from forkctl.typed import parse_count, parse_seconds

    if not model and not choices["resume"]:
        raise click.UsageError("Name a MODEL, or a search to go on with by --resume.")
    order = orders.take(choices | {"model": (model,)}, free=["budget"])
    question = workflow.Question(
        need.read(objective or need.REQUEST.name, limit, allow_loss),
        options.parsed(parse_count, context, "--context"),
        options.listed(*only),
        options.listed(*without),
    )
    if "auto" in (*choices["concurrency"], *choices["rate"]):
        from forkctl.studies.capacity import tuning

        if objective:
            raise click.UsageError(
                "With a load of auto, it is the load that is optimised. Leave out --optimize."
            )
        results.show(tuning.tune(order, question, limit, format, dry_run))
        return
    if dry_run:
        results.show(workflow.dry_run(order, question, format))
        return
    budget = options.parsed(parse_seconds, choices["budget"], "--budget") if order.run else None
    results.show(workflow.tune(order, question, budget, format, interrupted=results.emit))
