from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import matrices, options

if TYPE_CHECKING:
    from forkctl.runs.folder import RunFolder
    from forkctl.studies.tune.plan import Request
    from forkctl.studies.tune.record import Tuning

_FORMATS = ["table", "md", "json", "csv", "html", "llama-swap", "preset"]
_KEYS = {
    "build": "A profile, PROFILE:stock, or a folder or archive of binaries. Default: cuda, or else cpu.",
    "prompts": "Real prompts: chat, code, agent or a file. Default: filler, and no speculation.",
    "depth": "Tokens in the context before a request.",
    "prompt": "Tokens of filler in a request. Default: 512, or 0 with --prompts.",
    "generate": "Tokens in an answer. Default: 128, or 512 with a GPU.",
    "concurrency": "Streams at once.",
    "turns": "Turns on one growing context.",
    "rate": "Requests a second, arriving at random. Default: back to back.",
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
@click.option("--requests", metavar="N", help="Conversations in one measurement.")
@click.option("--timeout", metavar="TIME", help="The limit for one measurement, such as 2m.")
@click.option("--margin", metavar="PERCENT", help="A gain within this counts as none. Default: 1.")
@click.option("--seed", metavar="N", help="For the search and for sampling. Default: random.")
@click.option("--check-output/--no-check-output", default=None, help="Of the finalists. Default: on.")
@options.toolchain_options
@click.option("--gpus", metavar="GPU", help="The GPU to use, such as 1.")
@click.option("--dry-run", is_flag=True, help="Show the need and the space, and measure nothing.")
@click.option("--force", is_flag=True, help="Go on although a check says that the result would mislead.")
@click.option(
    "--resume", metavar="RUN", type=click.Path(path_type=Path), help="Go on with a search, or show it."
)
@click.option("--format", type=click.Choice(_FORMATS), default="table", show_default=True)
@click.option(
    "-o",
    "--output",
    metavar="RUN",
    type=click.Path(path_type=Path),
    help="Default: a new folder in results/.",
)
def command(
    model: str | None,
    resume: Path | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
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
    from forkctl.cli.results import emit
    from forkctl.host import gpu
    from forkctl.measure.execute import lanes, resuming
    from forkctl.report.writers import text
    from forkctl.studies.tune import page as report
    from forkctl.studies.tune import session
    from forkctl.studies.tune.lab import MachineLab
    from forkctl.text import printable

    if len(lanes.select(matrices.gpu_list(gpus), gpu.devices())) > 1:
        raise click.UsageError("A search is for one GPU. To split the model, give --args='-sm layer'.")
    if resume:
        changed = [
            key
            for key, value in choices.items()
            if (value or (key, value) == ("check_output", False))
            and key not in ("cuda_arch", "jobs", "budget")
        ]
        if model or output or dry_run or changed:
            raise click.UsageError("--resume takes the need from the run; only --budget can change.")
        folder, tuning = _reopen(resume, choices["budget"])
    elif not model:
        raise click.UsageError("Name a MODEL, or a search to go on with by --resume.")
    elif dry_run:
        planned = _request(model, **choices).plan()
        shown = planned.model_dump_json(indent=2, include={"need", "space", "notes", "budget_seconds"}) + "\n"
        emit(shown if format == "json" else text.write(report.space(planned)), None)
        return
    else:
        request = _request(model, **choices)
        path = matrices.run_path(output, request.experiment.fork, "tune")
        folder, tuning = request.create(path, matrices.own_command())

    if tuning.stage != "done":
        click.echo(printable(f"The run is in {folder.path}"), err=True)
        lane = lanes.choose(folder.manifest, matrices.gpu_list(gpus))[0]
        try:
            with resuming.filling(folder, "tune --resume"):
                session.tune(tuning, MachineLab(folder, tuning, lane))
        except KeyboardInterrupt:
            _show(folder.path, format if format in _FORMATS[:5] else "table")
            raise
    _show(folder.path, format)


def _request(
    model: str,
    context: str | None,
    objective: str | None,
    limit: tuple[str, ...],
    allow_loss: bool,
    only: tuple[str, ...],
    without: tuple[str, ...],
    **keys: Any,
) -> "Request":
    from forkctl.host import gpu
    from forkctl.studies.tune import need
    from forkctl.studies.tune.plan import Request
    from forkctl.studies.tune.record import REQUEST
    from forkctl.userfile import parse_count

    try:
        tokens = None if context is None else parse_count(context)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--context") from None
    wanted = need.read(objective or REQUEST.name, limit, allow_loss)
    keys["generate"] = keys["generate"] or ("512" if gpu.devices() else "128",)
    experiment, _ = matrices.experiment_from(None, slurm=False, model=(model,), **keys)
    names = ([name.strip() for item in typed for name in item.split(",")] for typed in (only, without))
    return Request(experiment, wanted, tokens, *names)


def _reopen(path: Path, budget: str | None) -> tuple["RunFolder", "Tuning"]:
    from forkctl.errors import InputError
    from forkctl.measure.execute import resuming
    from forkctl.measure.plan.matrix import parse_seconds
    from forkctl.runs.folder import RunFolder
    from forkctl.studies.tune import record as stored

    folder, tuning = RunFolder.open(path), stored.load(path)
    if tuning is None:
        raise InputError(f"{path} holds no search.", "`forkctl run --resume` goes on with a matrix.")
    if budget:
        if tuning.finalists:
            raise InputError(
                "The finalists and their rounds are fixed, and more rounds would make the interval wrong.",
                "Leave --budget out, or start a new search.",
            )
        try:
            tuning = tuning.model_copy(update={"budget_seconds": parse_seconds(budget), "stage": "searching"})
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--budget") from None
    return folder if tuning.stage == "done" else resuming.reopen(path), tuning


def _show(path: Path, format: str) -> None:
    from forkctl.cli.results import emit
    from forkctl.errors import ForkctlError
    from forkctl.report import formats
    from forkctl.runs.folder import load_run
    from forkctl.stats.summary import summarize
    from forkctl.studies.tune import configs
    from forkctl.studies.tune import page as report
    from forkctl.studies.tune.outcome import outcome_of

    summary = summarize(load_run(path))
    assert summary.tuning
    outcome = outcome_of(summary, summary.tuning)
    if format not in configs.FORMATS:
        emit(formats.render(summary, format), None)
    elif outcome.winner:
        emit(configs.FORMATS[format](configs.Server.of(outcome.winner.pick, summary.manifest)), None)
    if summary.tuning.stage == "done" and not outcome.winner:
        fix = (
            f"Relax the need, or use: {outcome.pick.usage}"
            if outcome.pick
            else f"Read the logs in {path}/search/logs."
        )
        raise ForkctlError(report.unmet(outcome), fix)
