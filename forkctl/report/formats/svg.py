"""The picture of latency against context position, for a README or a pull request."""

from forkctl.errors import InputError
from forkctl.report.charts import latency
from forkctl.report.page import Page


def render(page: Page) -> str:
    summary = page.summary
    svg = latency.draw(summary.groups)
    if svg is None:
        raise InputError(
            f"{summary.run.path} has no token times to draw.",
            "Measure with `driver: server`, or use `--format html` for the other pictures.",
        )
    return svg
