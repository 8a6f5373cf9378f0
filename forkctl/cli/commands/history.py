from pathlib import Path

import click

from forkctl.cli import results


@click.command("history", short_help="List the runs over time, with each one's pin and result.")
@click.argument(
    "folders", metavar="[FOLDER]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@results.file_options("table, md, csv, json or html")
@click.option("--by-hardware", is_flag=True, help="Count hosts with the same CPU and GPUs as one machine.")
def command(folders: tuple[Path, ...], format: str | None, output: Path | None, by_hardware: bool) -> None:
    """List runs by machine and date. HTML also plots each workload's ratio to stock.

    A FOLDER is a run, or holds runs. The default is the fork's results/.

    \b
    Examples:
      forkctl history
      forkctl history results ci-results --by-hardware -o history.html
    """
    from forkctl.runs.finding import runs_in
    from forkctl.studies.history import entries, page

    format = results.choose_format(format, output, page.FORMATS)
    paths = [path for folder in folders or [results.results_folder()] for path in runs_in(folder)]
    results.emit(page.FORMATS[format](entries.read(paths, by_hardware)), output)
