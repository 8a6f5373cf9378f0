"""The options of the commands that measure, and the `Order` that they make."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from forkctl.cli import axes, options

if TYPE_CHECKING:
    from forkctl.measure.execute.slurm import Cluster
    from forkctl.measure.order import Order

_NO_SETTINGS = ("resume", "gpus", "cuda_arch", "jobs", "format", "rounds")


def _complete(_ctx: click.Context, _param: click.Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from forkctl.fork import find_root

    root = find_root(Path.cwd())
    names = [file.stem for file in (root / "matrices").glob("*.yaml")] if root else []
    return [name for name in sorted(names) if name.startswith(start)] or [CompletionItem(start, type="file")]


starting_options = options.combine(
    click.option(
        "-o",
        "--output",
        metavar="RUN",
        type=click.Path(path_type=Path),
        help="Default: a new folder in results/.",
    ),
    click.option("--requests", metavar="N", help="Conversations in one measurement."),
    click.option("--timeout", metavar="TIME", help="The limit for one measurement, such as 10m."),
    click.option("--seed", metavar="N", help="For the order of measuring and for sampling. Default: random."),
    click.option(
        "--lean/--no-lean", default=None, help="Compile only the CUDA kernels that the models need."
    ),
    options.toolchain_options,
    click.option("--force", is_flag=True, help="Go on although a check says that the result would mislead."),
)


matrix_options = options.combine(
    click.argument("matrix", required=False, shell_complete=_complete),
    *(
        click.option(f"--{key}", multiple=True, metavar="VALUES", help=text)
        for key, text in axes.HELP.items()
    ),
    click.option(
        "--one-at-a-time/--all-combinations",
        default=None,
        help="Change one setting of the baseline in each cell.",
    ),
    click.option(
        "--compare-models/--no-compare-models", default=None, help="Compare the models with the first."
    ),
    starting_options,
    click.option("--dry-run", is_flag=True, help="Check the matrix, and show its cells and their commands."),
    click.option("--gpus", metavar="LIST", help="GPUs to use, such as 0,1 or all. Each takes whole rounds."),
)


measuring_options = options.combine(
    matrix_options,
    click.option(
        "--rounds", metavar="N|auto", help="For each cell; auto goes on until verdicts settle. Default: 6."
    ),
    click.option(
        "--budget", metavar="TIME", help="Start no round after this much measuring. With auto: 30m."
    ),
    click.option("--margin", metavar="PERCENT", help="Differences within this count as none. Default: 1."),
    click.option(
        "--check-output/--no-check-output", default=None, help="Compare greedy output. Default: on."
    ),
    click.option(
        "--resume",
        metavar="RUN",
        type=click.Path(path_type=Path),
        help="Do what is missing of it. --rounds adds rounds.",
    ),
)
build_only = click.option(
    "--build-only", is_flag=True, help="Compile, and print the --build that names the binaries."
)


def take(choices: dict[str, Any], free: Collection[str] = (), cluster: "Cluster | None" = None) -> "Order":
    """`choices` are the values of the options above, but for --dry-run and --build-only.

    A run that goes on keeps its settings. `free` names the command's own parameters that are none of them. If it
    has `matrix`, MATRIX may be a run's folder.
    """
    from forkctl.declaration import UNDECLARED
    from forkctl.measure.order import Order
    from forkctl.measure.plan.matrix import parse_rounds
    from forkctl.runs.folder import MANIFEST

    keys = dict(choices)
    matrix, run, gpus = keys.pop("matrix", None), keys.pop("resume", None), options.listed(keys.pop("gpus"))
    if run:
        _refuse_settings(set(free) - {"matrix"})
    elif matrix and "matrix" in free and Path(matrix, MANIFEST).is_file():
        _refuse_settings(free)
        run = Path(matrix)
    if run:
        rounds = options.parsed(parse_rounds, keys.get("rounds"), "--rounds")
        return Order(run=run, rounds=rounds, gpus=gpus, cluster=cluster)
    fork = options.optional_fork()
    output, force = keys.pop("output"), keys.pop("force")
    overrides = options.overrides(fork, keys.pop("cuda_arch"), keys.pop("cmake"), keys.pop("jobs"))
    command = ["forkctl", *(word.encode(errors="backslashreplace").decode() for word in sys.argv[1:])]
    keys = axes.keys_of(keys, fork.variables if fork else UNDECLARED)
    return Order(fork, matrix, keys, overrides, force, output, command, gpus=gpus, cluster=cluster)


def typed(but: Collection[str]) -> list[str]:
    """The command's options and arguments that the user gave, other than those named."""
    context = click.get_current_context()
    return [
        parameter.opts[-1] if isinstance(parameter, click.Option) else parameter.human_readable_name
        for parameter in context.command.params
        if parameter.name in context.params.keys() - set(but)
        and context.get_parameter_source(str(parameter.name)) is ParameterSource.COMMANDLINE
    ]


def _refuse_settings(free: Collection[str]) -> None:
    if given := typed(but=(*_NO_SETTINGS, *free)):
        raise click.UsageError(
            f"A run keeps the settings that it began with. Leave out {', '.join(given)}, or start a new run."
        )
