from pathlib import Path

import click


@click.command("history", short_help="List the runs over time, with each one's pin and result.")
@click.argument(
    "folders", metavar="[FOLDER]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--format",
    metavar="FORMAT",
    help="table, md, csv, json or html. Default: by the ending of FILE, else table.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to FILE instead of standard output.",
)
@click.option("--by-hardware", is_flag=True, help="Count hosts with the same CPU and GPUs as one machine.")
def command(folders: tuple[Path, ...], format: str | None, output: Path | None, by_hardware: bool) -> None:
    """List runs by machine and date. HTML also plots each workload's ratio to stock.

    A FOLDER is a run, or holds runs. The default is the fork's results/.

    \b
    Examples:
      forkctl history
      forkctl history results ci-results --by-hardware -o history.html
    """
    from forkctl.cli.results import choose_format, emit, results_folder
    from forkctl.runs.finding import runs_in
    from forkctl.studies.history import entries
    from forkctl.studies.history import page as report

    format = choose_format(format, output, report.FORMATS)
    paths = [path for folder in folders or [results_folder()] for path in runs_in(folder)]
    emit(report.FORMATS[format](entries.read(paths, by_hardware)), output)
