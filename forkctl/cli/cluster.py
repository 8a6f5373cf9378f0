"""The options that send a run to Slurm."""

import re
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import options

if TYPE_CHECKING:
    from forkctl.measure.execute.slurm import Cluster

slurm_options = options.combine(
    click.option("--slurm", is_flag=True, help="Send each round to a Slurm cluster as a job."),
    click.option("--slurm-partition", metavar="NAME", help="Default: the cluster's."),
    click.option("--slurm-account", metavar="NAME", help="Default: your own default."),
    click.option("--slurm-qos", metavar="NAME", help="Default: the account's."),
    click.option(
        "--slurm-gpus", type=click.IntRange(0), metavar="N", help="For a job. Default: 1 for a CUDA build."
    ),
    click.option(
        "--slurm-cpus",
        type=click.IntRange(1),
        metavar="N",
        help="For a job. Default: 2 more than the cells' threads, and at least 4.",
    ),
    click.option(
        "--slurm-mem",
        "--slurm-memory",
        metavar="SIZE",
        help="For a job, such as 32G. Default: the cluster's.",
    ),
    click.option("--slurm-time", metavar="TIME", help="For a job, such as 90m. Default: 1h."),
    click.option(
        "--slurm-option",
        multiple=True,
        metavar="NAME[=VALUE]",
        help="Any other long option of sbatch, such as constraint=h100 or exclusive.",
    ),
)


def take_cluster(choices: dict[str, Any], slurm: bool) -> "Cluster | None":
    """Removes the --slurm-* options from a command's `choices`."""
    from forkctl.measure.execute.slurm import Cluster
    from forkctl.typed import parse_seconds

    given = {
        key.removeprefix("slurm_"): choices.pop(key) for key in list(choices) if key.startswith("slurm_")
    }
    if not slurm and any(value not in (None, ()) for key, value in given.items() if key != "time"):
        raise click.UsageError("The --slurm-* options need --slurm.")
    if slurm and choices["gpus"]:
        raise click.UsageError("--gpus is for this machine; with --slurm use --slurm-gpus.")
    seconds = options.parsed(parse_seconds, given["time"], "--slurm-time") or Cluster.seconds
    memory = given["mem"] and re.fullmatch(r"(\d{1,9}) ?([KMGT]|)(I?B)?", given["mem"].strip().upper())
    if given["mem"] and not (memory and (memory[2] or not memory[3])):
        raise click.BadParameter("write a whole number and a unit, such as 32G", param_hint="--slurm-mem")
    more = [item.removeprefix("--").partition("=") for item in given["option"]]
    cluster = Cluster(
        given["partition"],
        given["gpus"],
        given["cpus"],
        seconds,
        account=given["account"],
        qos=given["qos"],
        memory=memory[1] + memory[2] if memory else None,
        options={name: value if equals else True for name, equals, value in more},
    )
    return cluster if slurm else None
