from pathlib import Path

import click

from forkctl.cli import options, results


@click.command("report")
@click.argument("run", required=False, type=click.Path(path_type=Path))
@results.file_options("table, md, csv, json, html, svg (the latency picture) or llama-bench")
@click.option("--cells", metavar="IDS", help="Show only these cells, such as c2,c6, and their baselines.")
@click.option("--baseline", metavar="IDS", help="Compare with these cells instead, one for each workload.")
@click.option("--allow-loss", is_flag=True, help="Recommend a cell although it may lose quality.")
def command(
    run: Path | None,
    format: str | None,
    output: Path | None,
    cells: str | None,
    baseline: str | None,
    allow_loss: bool,
) -> None:
    """Show a run: what is faster, by how much, and where the time goes.

    RUN is a run's folder. It may be unfinished, or copied from another machine. The default is the
    latest in results/.

    \b
    Example:
      forkctl report
      forkctl report results/pad --format html -o pad.html
    """
    from forkctl.report import formats
    from forkctl.runs.finding import latest
    from forkctl.studies import pages
    from forkctl.text import printable

    format = results.choose_format(format, output, formats.names())
    if run is None:
        run = latest(results.results_folder())
        click.echo(printable(f"The latest run is {run}"), err=True)
    results.emit(
        pages.report(run, format, options.listed(cells), options.listed(baseline), allow_loss), output
    )
