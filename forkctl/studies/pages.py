"""Shows a stored run, on the page of the study that made it."""

from collections.abc import Sequence
from pathlib import Path

from forkctl.report import formats
from forkctl.report.page import Page
from forkctl.runs.folder import MANIFEST, load_run
from forkctl.stats import rule
from forkctl.stats.summary import Summary, against, narrowed, summarize
from forkctl.studies.capacity.page import CapacityPage
from forkctl.studies.capacity.record import axis_of, with_loads
from forkctl.studies.tune import record
from forkctl.studies.tune.page import SearchPage


def page_of(summary: Summary) -> Page:
    if axis_of(summary.manifest):
        return CapacityPage(summary)
    tuning = record.load(summary.run.path)
    return SearchPage(summary, tuning) if tuning else Page(summary)


def render(summary: Summary, format: str) -> str:
    return formats.render(page_of(summary), format)


def report(path: Path, format: str, cells: Sequence[str], baselines: Sequence[str], allow_loss: bool) -> str:
    """With no `cells` it shows them all, and with no `baselines` it keeps the run's own."""
    run = load_run(path.parent if path.name == MANIFEST else path)
    run = rule.allowing_loss(run) if allow_loss else run
    summary = summarize(against(run, baselines) if baselines else run)
    cells = with_loads(run.manifest, cells) if axis_of(run.manifest) else cells
    return render(narrowed(summary, cells) if cells else summary, format)
