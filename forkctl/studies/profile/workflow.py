"""Profiles the cells of a matrix, or those of a run that exists."""

from collections.abc import Sequence

from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.runs.folder import RunFolder
from forkctl.stats.summary import cells_named, summarize
from forkctl.studies import pages
from forkctl.studies.answer import Answer
from forkctl.studies.profile import profiler


def profile(order: Order, cells: Sequence[str], nsys: bool) -> Answer:
    """With no `cells` it does them all."""
    nsys_path = profiler.find_nsys() if nsys else None
    if not gpu.devices():
        raise InputError(
            "`profile` traces CUDA, and there is no NVIDIA GPU here.",
            "Run it on a GPU machine. `forkctl run` finds stalls on any machine.",
        )

    def work(folder: RunFolder, lanes: list[Lane]) -> None:
        chosen = cells_named(folder.manifest, cells) if cells else folder.manifest.cells
        profiler.profile(folder, chosen, lanes[0], nsys_path)

    run = fill(
        order,
        name=f"{order.name}-profile",
        create=lambda path: order.experiment().create(path, order.command),
        work=work,
        resume="profile",
    )
    failed = ", ".join(cell for cell, found in run.profiles.items() if found.failure)
    problems = [f"These cells have no profile: {failed}. Logs are in {run.path / 'logs'}."] if failed else []
    return Answer(pages.render(summarize(run), "table"), problems)
