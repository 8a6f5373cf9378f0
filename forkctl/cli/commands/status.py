from pathlib import Path

import click

_RUNS_SHOWN = 10


@click.command("status", short_help="Show the pin, patches, unexported work, builds and runs.")
def command() -> None:
    """Show the state of the fork. Fetches nothing and changes nothing.

    \b
    Example:
      forkctl status
    """
    from forkctl.builds.builder import finished_builds
    from forkctl.errors import InputError
    from forkctl.fork import Fork
    from forkctl.runs.folder import MANIFEST, RunFolder
    from forkctl.series.status import series_status

    fork = Fork.find(Path.cwd())
    series, pin = series_status(fork), fork.upstream
    release = f" (llama-cpp-python {pin.pypi.version})" if pin.pypi else ""
    click.echo(f"Upstream  {pin.url} at {pin.commit[:9]}{release}")
    click.echo(f"Checkout  {series.checkout}")
    for subject in series.unexported_commits:
        click.echo(f"  unexported: {subject}")
    for name in series.uncommitted_files:
        click.echo(f"  uncommitted: {name}")

    click.echo(f"\nPatches ({len(series.patches)})")
    for patch in series.patches:
        size = f"{patch.files} file{'s' * (patch.files != 1)}, +{patch.added} -{patch.removed}"
        click.echo(f"  {patch.name}  {size}  Upstream-Status: {patch.upstream_status or 'not stated'}")
        click.echo(f"    {patch.subject}")
        if patch.origin:
            click.echo(f"    Origin: {patch.origin}")
        if patch.in_pin:
            click.echo(f"    It has reached the pin: {patch.in_pin}. Take it out of patches/series.")
    for problem in series.problems:
        click.echo(f"  problem: {problem}")

    builds = finished_builds(fork)
    click.echo(f"\nBuilds ({len(builds)})")
    for build in builds:
        version = build.record.version if build.record else ""
        click.echo(f"  {build.label:22}{version:26} {build.bin_dir.relative_to(fork.root)}")

    runs = sorted(fork.results_dir.glob(f"*/{MANIFEST}"), key=lambda file: -file.stat().st_mtime)
    click.echo(f"\nRuns ({len(runs)}{f', the last {_RUNS_SHOWN}' if len(runs) > _RUNS_SHOWN else ''})")
    for file in runs[:_RUNS_SHOWN]:
        try:
            folder = RunFolder.open(file.parent)
            cells = sum(not cell.skipped for cell in folder.manifest.cells)
            planned = "" if folder.manifest.auto else f" of {cells * folder.manifest.rounds}"
            state = f"{cells} cells, {folder.count_measurements()}{planned} measurements"
        except InputError as error:
            state = error.message
        click.echo(f"  {file.parent.relative_to(fork.root)}  {state}")
