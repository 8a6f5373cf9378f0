"""For a terminal. It ends with the recommendation."""

from forkctl.analysis import provenance, sections
from forkctl.analysis.summary import Summary
from forkctl.analysis.writers import text


def render(summary: Summary) -> str:
    return text.write(
        provenance.overview(summary) + sections.results(summary) + sections.recommendation(summary)
    )
