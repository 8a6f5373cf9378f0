"""For a terminal. It ends with the recommendation."""

from forkctl.report import provenance, sections
from forkctl.report.writers import text
from forkctl.stats.summary import Summary


def render(summary: Summary) -> str:
    return text.write(
        provenance.overview(summary) + sections.results(summary) + sections.recommendation(summary)
    )
