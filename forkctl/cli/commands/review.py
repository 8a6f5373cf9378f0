from typing import Any

import click

from forkctl.cli import orders, results


@click.command("review", short_help="Say whether a change is faster, and whether it is safe.")
@click.argument("ref", required=False)
@orders.measuring_options
@orders.build_only
@click.option("--on-fork", is_flag=True, help="Compare the series with and without the change.")
@click.option("--ops", metavar="LIST", help="Upstream's cases for these operations, such as MUL_MAT,ROPE.")
@click.option("--op-params", metavar="REGEX", help="Only upstream's cases whose parameters match.")
@click.option(
    "--skip", multiple=True, type=click.Choice(["quality", "op-tests", "op-speed"]), help="Leave a part out."
)
def command(
    ref: str | None,
    dry_run: bool,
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

    The code of REF is confined: it gets none of your files, keys or network.
    The exit status is 0 if no harm was found, 1 if some was, and 3 if a part could not run.

    \b
    Examples:
      forkctl review pull/12345/head --model my.gguf > review.md
      forkctl review https://github.com/someone/llama.cpp#idea --on-fork --lean
    """
    from forkctl.studies.review import workflow

    if choices["matrix"] is None and ref and ref.endswith((".yaml", ".yml")):
        ref, choices["matrix"] = None, ref
    order, question = orders.take(choices), workflow.Question(ref, on_fork, ops, op_params, skip)
    if dry_run or build_only:
        results.show(workflow.unmeasured(order, question, dry_run))
        return
    evidence = workflow.review(order, question)
    results.emit(evidence.markdown)
    raise click.exceptions.Exit(evidence.exit_status)
