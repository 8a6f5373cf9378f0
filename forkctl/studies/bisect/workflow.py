"""Finds the upstream commit that cost speed, and says how much."""

import logging
from collections.abc import Sequence

from forkctl.errors import ForkctlError
from forkctl.measure.order import Order
from forkctl.measure.plan import preview
from forkctl.measure.plan.experiment import AUTO_ROUNDS
from forkctl.series import commits
from forkctl.series.upstream import store
from forkctl.studies import variants
from forkctl.studies.answer import Answer
from forkctl.studies.bisect import search
from forkctl.studies.bisect.bisection import Bisection
from forkctl.text import printable

log = logging.getLogger(__name__)


def dry_run(order: Order) -> Answer:
    workload = variants.workload_of(order)
    return Answer(preview.of(variants.of_builds(workload, workload.matrix.build[-1:])))


def by_speed(order: Order, good: str, bad: str, percent: float) -> Answer:
    work = Bisection.open(order, (good, bad), percent)
    log.info("Bisecting %d commits in %s", len(work.state.line) - 1, work.path)

    def title(commit: str) -> str:
        return printable(str(commits.read(store.repository(), commit)))

    def measure(commit: str, settled: search.Settled) -> Sequence[float] | str:
        run = work.measure(commit, lambda run: settled(search.ratios_in(run)))
        return run if isinstance(run, str) else search.ratios_in(run)

    def tell(step: search.Step) -> None:
        log.info("%-9s %s: %s", step.verdict, title(step.commit), printable(str(step)))

    try:
        outcome = search.search(work.state.line, percent, AUTO_ROUNDS, measure, tell)
    except search.NoLossError:
        work.save(finished=True)  # or the same command would never look at where a branch has moved
        raise
    work.save(finished=True)
    if len(outcome.suspects) > 1:
        noisy = outcome.steps[-1].verdict == "undecided"
        cause = "Noise cannot settle which commit it is" if noisy else "Some commits could not be measured"
        raise ForkctlError(
            "\n".join([f"{cause}. It is one of these:", *(f"  {title(c)}" for c in outcome.suspects)]),
            "Bisect that range on a quieter machine, or with a longer `generate` or a larger --budget."
            if noisy
            else "All but the last were skipped, for the reasons above.",
        )
    culprit = commits.read(store.repository(), outcome.suspects[0])
    steps = {step.commit: step for step in outcome.steps}
    lines = [f"{culprit.id} {culprit.description.subject}", f"Its speed against {good}: {steps[culprit.id]}."]
    if before := steps.get(work.state.line[work.state.line.index(culprit.id) - 1]):
        lines.append(f"That of the commit before it: {before}.")
    return Answer("".join(f"{printable(line)}\n" for line in lines))
