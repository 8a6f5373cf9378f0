"""Measures stock, and then the series patch by patch, in shared rounds."""

from pathlib import Path

from forkctl import storage
from forkctl.builds import changes, sources
from forkctl.builds.names import BuildName
from forkctl.builds.profiles import load_profile
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure.execute import schedule
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs import outcome
from forkctl.runs.folder import load_run
from forkctl.stats import verdicts
from forkctl.studies import variants
from forkctl.studies.answer import Answer
from forkctl.studies.attribute import page


def unmeasured(order: Order, dry_run: bool) -> Answer:
    return variants.unmeasured(_plan(order), dry_run)


def show(run: Path, format: str) -> Answer:
    return Answer(page.render(load_run(run), format))


def attribute(order: Order, format: str) -> Answer:
    run = fill(
        order,
        name="attribute",
        create=lambda path: _plan(order).create(path, order.command),
        work=lambda folder, lanes: schedule.complete(
            folder, lanes, lambda run: verdicts.unsettled_cells(page.chained(run))
        ),
        resume="attribute --resume",
    )
    storage.write_atomically(run.path / "attribution.html", page.render(run, "html"))
    return Answer(page.render(run, format), outcome.failures(run))


def _plan(order: Order) -> Experiment:
    workload = variants.workload_of(order)
    if variants.names_builds(order):
        return variants.of_builds(workload, workload.matrix.build)
    return variants.of_builds(workload, _patch_by_patch(*variants.profile_of(workload)))


def _patch_by_patch(fork: Fork, name: BuildName) -> list[str]:
    """Stock, and then each first part of the series."""
    if name.variant not in ("", "upto"):
        raise InputError(f"{name} is not the series, or a first part of it.", f"Use --build {name.profile}.")
    patches = sources.chosen(sources.patches_of(fork, load_profile(fork, name.profile)), name)
    if not patches:
        raise InputError(f"{name} has no patches, so there is no gain to share out.")
    ref = name.ref and variants.fixed(name.ref, changes.fetch(fork, name.ref))
    steps = [BuildName(name.profile, "upto", patch.name.removesuffix(".patch"), ref) for patch in patches]
    return [str(step) for step in (BuildName(name.profile, "stock", "", ref), *steps)]
