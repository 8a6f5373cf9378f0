"""Builds a change and its base, and gathers the evidence. Each part is saved as it ends, so a kill loses only one."""

from dataclasses import dataclass, replace
from pathlib import Path

from forkctl import storage
from forkctl.builds import changes
from forkctl.builds.names import Ref
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure import drivers
from forkctl.measure.execute import schedule
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.fill import fill
from forkctl.measure.order import Order
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.folder import RunFolder
from forkctl.stats import verdicts
from forkctl.studies import variants
from forkctl.studies.answer import Answer
from forkctl.studies.quality import check
from forkctl.studies.quality.sample import TextSample
from forkctl.studies.review import operations, page
from forkctl.studies.review.record import Review


@dataclass(frozen=True)
class Question:
    ref: str | None
    """The change. None: the fork, or the two builds that the order names."""
    on_fork: bool
    ops: str | None
    op_params: str | None
    skipped: tuple[str, ...]


def unmeasured(order: Order, question: Question, dry_run: bool) -> Answer:
    return variants.unmeasured(_plan(order, question)[0], dry_run)


def review(order: Order, question: Question) -> page.Evidence:
    def create(path: Path) -> RunFolder:
        experiment, subject = _plan(order, question)
        folder = experiment.create(path, order.command)
        Review(
            subject=subject, skipped=question.skipped, ops=question.ops, op_params=question.op_params
        ).save(path)
        return folder

    run = fill(order, name="review", create=create, work=_complete, resume="review --resume")
    evidence = page.evidence(run, Review.read(run.path))
    storage.write_atomically(run.path / "review.md", evidence.markdown)
    return evidence


def _plan(order: Order, question: Question) -> tuple[Experiment, str]:
    """Also gives the change in words."""
    ref, on_fork = question.ref, question.on_fork
    if on_fork and not ref:
        raise InputError("--on-fork needs a REF.", "Name one. With neither, the fork is compared with stock.")
    planned = variants.workload_of(order)
    if variants.names_builds(order):
        builds = planned.matrix.build
        if ref or len(set(builds)) != 2 or builds[2:] or any(map(drivers.reach, builds)):
            raise InputError(
                "A review is of two builds that forkctl can start.",
                "Give a REF and one profile, or else no REF and --build BEFORE,AFTER.",
            )
        subject = " against ".join(
            Path(build).name if Path(build).is_absolute() else build for build in builds[::-1]
        )
    else:
        fork, name = variants.profile_of(planned)
        if "build" in order.keys and str(name) != name.profile:
            raise InputError("--build names only the profile here.", f"Write --build {name.profile}.")
        change = Ref.parse(ref) if ref else None
        builds = _before_and_after(fork, name.profile, change and change.anchored(Path.cwd()), on_fork)
        subject = (
            f"{change}{' on top of the fork' if on_fork else ''}" if change else "the fork against stock"
        )
    tests = () if {"op-tests", "op-speed"} <= set(question.skipped) else operations.PROGRAMS
    planned = replace(planned, overrides=replace(planned.overrides, tests=tests))
    return variants.of_builds(planned, builds), subject


def _before_and_after(fork: Fork, profile: str, ref: Ref | None, on_fork: bool) -> list[str]:
    """The two builds that show a change. With no ref, the change is the fork."""
    if ref is None:
        return [f"{profile}:stock", profile]
    change = changes.find(fork, ref)
    if not on_fork:
        return [f"{profile}:stock@{change.base}", f"{profile}:stock@{variants.fixed(ref, change.head)}"]
    # The plain profile would bring the checkout's unexported work to one side only.
    return [f"{profile}@pin", f"{profile}:with={variants.fixed(ref, f'{change.base}..{change.head}')}"]


def _complete(folder: RunFolder, lanes: list[Lane]) -> None:
    review, lane = Review.read(folder.path), lanes[0]
    schedule.complete(folder, lanes, verdicts.unsettled_cells)
    unscored = {
        cell.id for cell in folder.manifest.cells if not cell.skipped
    } - folder.read().divergences.keys()
    if unscored and "quality" not in review.skipped:
        try:
            check.check(folder, lane, TextSample.read())
        except InputError as error:
            review = review.save(folder.path, quality_missing=error.message)
    with operations.prepared(folder, lane, review) as runner:
        if review.tests is None and "op-tests" not in review.skipped:
            review = review.save(folder.path, tests=runner.test())
        if review.times is None and "op-speed" not in review.skipped:
            review.save(folder.path, times=runner.time())
