from pathlib import Path

import click

from forkctl.cli import results


@click.command("compare")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@results.file_options("table, md, csv, json or html")
@click.option(
    "--noise",
    metavar="PERCENT",
    type=click.FloatRange(0, 100),
    help="How much processes differ (standard deviation), for tests that ran only once. Default: 2.",
)
@click.option(
    "--same-model",
    is_flag=True,
    help="The two files are about one model, although its label or size differs between them.",
)
def command(
    old: Path, new: Path, format: str | None, noise: float | None, same_model: bool, output: Path | None
) -> None:
    """Compare two runs, or two files of llama-bench output.

    The files may be json, jsonl, csv, md or sql, with log lines mixed in. The two sides are not paired, so
    for changes of a few percent put both in one `forkctl run`.

    \b
    Example:
      forkctl compare results/before results/after
      forkctl compare master.json branch.json --format md
    """
    from forkctl.studies.compare import changes, page

    format = results.choose_format(format, output, page.FORMATS)
    found = changes.compare(old, new, changes.PROCESS_NOISE if noise is None else noise / 100, same_model)
    results.emit(page.FORMATS[format](found), output)
