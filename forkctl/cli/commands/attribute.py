from pathlib import Path
from typing import Any

import click

from forkctl.cli import matrices, results, variants


@click.command("attribute", short_help="Measure each patch's own gain.")
@variants.measuring_options
@click.option(
    "--format",
    type=click.Choice(["table", "md", "html", "svg", "json", "csv"]),
    default="table",
    show_default=True,
)
def command(
    matrix: str | None,
    output: Path | None,
    dry_run: bool,
    gpus: str | None,
    resume: Path | None,
    build_only: bool,
    format: str,
    **choices: Any,
) -> None:
    """Measure stock and then the series patch by patch, in shared rounds, and give each patch's own gain.

    MATRIX and the options give the workload, as in `run`. --build is the profile to compile with, or else
    several builds in order, such as the folders that --build-only prints; those need no compiler or network.
    The run's folder gets attribution.html, with a waterfall chart. MATRIX may also be such a folder, which is
    then only reported.

    \b
    Examples:
      forkctl attribute --model synth:small --lean
      forkctl attribute results/20270104-093000-attribute --format svg > gains.svg
    """
    from forkctl import storage
    from forkctl.errors import ForkctlError
    from forkctl.measure.execute import lanes, outcome, resuming, schedule
    from forkctl.runs.folder import MANIFEST, load_run
    from forkctl.stats import verdicts
    from forkctl.studies.attribute import page as attribution
    from forkctl.studies.variants import of_builds, patch_by_patch, profile_of
    from forkctl.text import printable

    if matrix and not resume and Path(matrix, MANIFEST).is_file():
        variants.refuse_changes(output, dry_run, build_only, choices=choices)
        results.emit(attribution.render(load_run(Path(matrix)), format), None)
        return
    if resume:
        variants.refuse_changes(matrix, output, dry_run, build_only, choices=choices)
        folder = resuming.reopen(resume)
    else:
        planned = variants.experiment_from(matrix, choices)
        given = variants.names_builds(planned, choices)
        planned = of_builds(planned, planned.matrix.build if given else patch_by_patch(*profile_of(planned)))
        if dry_run or build_only:
            (matrices.show_plan if dry_run else variants.build_only)(planned)
            return
        folder = planned.create(matrices.run_path(output, planned.fork, "attribute"), matrices.own_command())

    click.echo(printable(f"The run is in {folder.path}"), err=True)
    with resuming.filling(folder, "attribute --resume"):
        chosen = lanes.choose(folder.manifest, matrices.gpu_list(gpus))
        schedule.measure(folder, chosen, lambda run: verdicts.unsettled_cells(attribution.chained(run)))
        schedule.check_outputs(folder, chosen[0])
    run = folder.read()
    results.emit(attribution.render(run, format), None)
    storage.write_atomically(folder.path / "attribution.html", attribution.render(run, "html"))
    if problems := outcome.failures(run):
        raise ForkctlError("\n".join(problems))
