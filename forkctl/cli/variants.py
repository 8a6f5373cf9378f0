"""What `attribute`, `review` and `bisect --slower` share: a matrix for the workload, and builds of their own."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import matrices, options

if TYPE_CHECKING:
    from forkctl.measure.plan.experiment import Experiment

measuring_options = options.combine(
    matrices.matrix_options,
    click.option("--rounds", metavar="N|auto", help="Measurements of each build. Default: 6."),
    click.option("--budget", metavar="TIME", help="Start no round after this much measuring."),
    click.option("--margin", metavar="PERCENT", help="Differences within this count as none. Default: 1."),
    click.option(
        "--check-output/--no-check-output", default=None, help="Compare greedy output. Default: on."
    ),
    click.option(
        "--resume", metavar="RUN", type=click.Path(path_type=Path), help="Do what is missing of it."
    ),
    click.option(
        "--build-only", is_flag=True, help="Compile, and print the --build that names the binaries."
    ),
)


def experiment_from(matrix: str | None, choices: dict[str, Any]) -> "Experiment":
    """With no matrix the workload is the default one, and not the fork's default matrix."""
    from forkctl.measure import drivers

    driver = choices["driver"] or (() if matrix else (drivers.DEFAULT,))
    keys: dict[str, Any] = choices | {"driver": driver}
    return matrices.experiment_from(matrix, slurm=False, **keys)[0]


def names_builds(experiment: "Experiment", choices: dict[str, Any]) -> bool:
    """Whether --build gives the builds themselves, and not the profile to make them with."""
    return bool(choices["build"]) and len(experiment.matrix.build) > 1


def refuse_changes(*given: object, choices: dict[str, Any]) -> None:
    if any(given) or any(choices[key] for key in choices.keys() - {"cuda_arch", "jobs"}):
        raise click.UsageError("A run keeps the settings that it began with; start a new one to change them.")


def build_only(experiment: "Experiment") -> None:
    from dataclasses import replace

    from forkctl.builds import builder

    plan, _ = replace(experiment, gpus_elsewhere=True).plan()
    builds = [
        builder.finish(experiment.fork, target.recipe or target.build, experiment.overrides.jobs)
        for target in plan.targets.values()
    ]
    click.echo(",".join(str(build.bin_dir.parent if build.record else build.bin_dir) for build in builds))
