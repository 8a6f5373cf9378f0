from pathlib import Path

import click

from forkctl.cli import options


@click.command("report")
@click.argument("run", required=False, type=click.Path(path_type=Path))
@click.option(
    "--format",
    metavar="FORMAT",
    help="table, md, csv, json, html, svg (the latency picture) or llama-bench. "
    "Default: by the ending of FILE, else table.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to FILE instead of standard output.",
)
@click.option("--cells", metavar="IDS", help="Show only these cells, such as c2,c6, and their baselines.")
@click.option("--baseline", metavar="IDS", help="Compare with these cells instead, one for each workload.")
def command(
    run: Path | None, format: str | None, output: Path | None, cells: str | None, baseline: str | None
) -> None:
    """Show a run: what is faster, by how much, and where the time goes.

    RUN is a run's folder. It may be unfinished, or copied from another machine. The default is the
    latest in results/.

    \b
    Example:
      forkctl report
      forkctl report results/pad --format html -o pad.html
    """
    from forkctl.cli.results import choose_format, emit, results_folder
    from forkctl.report import formats
    from forkctl.runs.finding import latest
    from forkctl.runs.folder import MANIFEST, load_run
    from forkctl.stats.summary import against, narrowed, summarize
    from forkctl.text import printable

    format = choose_format(format, output, formats.names())
    if run is None:
        run = latest(results_folder())
        click.echo(printable(f"The latest run is {run}"), err=True)
    loaded = load_run(run.parent if run.name == MANIFEST else run)
    summary = summarize(against(loaded, options.cell_ids(baseline)) if baseline else loaded)
    if cells:
        summary = narrowed(summary, options.cell_ids(cells))
    emit(formats.render(summary, format), output)
