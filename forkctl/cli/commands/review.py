from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import matrices, results, variants

if TYPE_CHECKING:
    from forkctl.measure.plan.experiment import Experiment


@click.command("review", short_help="Say whether a change is faster, and whether it is safe.")
@click.argument("ref", required=False)
@variants.measuring_options
@click.option("--on-fork", is_flag=True, help="Compare the series with and without the change.")
@click.option("--ops", metavar="LIST", help="Upstream's cases for these operations, such as MUL_MAT,ROPE.")
@click.option("--op-params", metavar="REGEX", help="Only upstream's cases whose parameters match.")
@click.option(
    "--skip", multiple=True, type=click.Choice(["quality", "op-tests", "op-speed"]), help="Leave a part out."
)
def command(
    ref: str | None,
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    resume: Path | None,
    build_only: bool,
    on_fork: bool,
    ops: str | None,
    op_params: str | None,
    skip: tuple[str, ...],
    **choices: Any,
) -> None:
    """Build REF and its merge base, and print one Markdown page: speed, quality, operation tests and speeds.

    REF is pull/N/head, a branch, URL#REF or BASE..REF. With no REF, the fork is compared with stock. MATRIX and
    the options give the workload, as in `run`. --build is the profile to compile with, or else two finished
    builds, BEFORE,AFTER, which need no compiler or network.

    This runs the code of REF on this machine, with your rights, though without the tokens and keys in your
    environment. The exit status is 0 if no harm was found, 1 if some was, and 3 if a part could not run.

    \b
    Examples:
      forkctl review pull/12345/head --model my.gguf > review.md
      forkctl review https://github.com/someone/llama.cpp#idea --on-fork --lean
    """
    from forkctl import storage
    from forkctl.measure.execute import lanes, resuming, schedule
    from forkctl.stats import verdicts
    from forkctl.studies.review import workflow as reviewing
    from forkctl.studies.review.page import page
    from forkctl.studies.review.record import Review
    from forkctl.text import printable

    if resume:
        variants.refuse_changes(
            ref, output, dry_run, build_only, on_fork, ops, op_params, skip, choices=choices
        )
        folder, review = resuming.reopen(resume), Review.read(resume)
    else:
        planned, subject = _plan(ref, matrix, on_fork, not {"op-tests", "op-speed"} <= set(skip), choices)
        if dry_run or build_only:
            (matrices.show_plan if dry_run else variants.build_only)(planned)
            return
        folder = planned.create(matrices.run_path(output, planned.fork, "review"), matrices.own_command())
        review = Review(subject=subject, skipped=skip, ops=ops, op_params=op_params).save(folder.path)

    click.echo(printable(f"The run is in {folder.path}"), err=True)
    with resuming.filling(folder, "review --resume"):
        chosen = lanes.choose(folder.manifest, matrices.gpu_list(gpus))
        schedule.measure(folder, chosen, verdicts.unsettled_cells)
        schedule.check_outputs(folder, chosen[0])
        review = reviewing.complete(folder, chosen[0], review)
    found = page(folder.read(), review)
    storage.write_atomically(folder.path / "review.md", found.markdown)
    results.emit(found.markdown, None)
    raise click.exceptions.Exit(found.exit_status)


def _plan(
    ref: str | None, matrix: str | None, on_fork: bool, with_operations: bool, choices: dict[str, Any]
) -> tuple["Experiment", str]:
    from dataclasses import replace

    from forkctl.builds.names import Ref
    from forkctl.measure import drivers
    from forkctl.studies.review import operations
    from forkctl.studies.variants import before_and_after, of_builds, profile_of

    if matrix is None and ref and ref.endswith((".yaml", ".yml")):
        ref, matrix = None, ref
    if on_fork and not ref:
        raise click.UsageError("--on-fork needs a REF. With neither, the fork is compared with stock.")
    planned = variants.experiment_from(matrix, choices)
    if variants.names_builds(planned, choices):
        builds = planned.matrix.build
        if ref or len(set(builds)) != 2 or builds[2:] or any(map(drivers.reach, builds)):
            raise click.UsageError("Give a REF and one profile, or else no REF and --build BEFORE,AFTER.")
        subject = " against ".join(
            Path(build).name if Path(build).is_absolute() else build for build in builds[::-1]
        )
    else:
        fork, name = profile_of(planned)
        if choices["build"] and str(name) != name.profile:
            raise click.UsageError(f"--build names only the profile here: write --build {name.profile}.")
        change = Ref.parse(ref) if ref else None
        builds = before_and_after(fork, name.profile, change and change.anchored(Path.cwd()), on_fork)
        subject = (
            f"{change}{' on top of the fork' if on_fork else ''}" if change else "the fork against stock"
        )
    overrides = replace(planned.overrides, tests=operations.PROGRAMS if with_operations else ())
    return of_builds(replace(planned, overrides=overrides), builds), subject
