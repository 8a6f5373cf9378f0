"""For a pull request."""

from forkctl.report import provenance, sections
from forkctl.report.writers import markdown
from forkctl.stats.summary import Summary


def render(summary: Summary) -> str:
    blocks = provenance.overview(summary) + sections.results(summary) + sections.recommendation(summary)
    repeat = markdown.write(provenance.how_to_repeat(summary)[1:])
    return f"{markdown.write(blocks)}\n<details>\n<summary>How to repeat</summary>\n\n{repeat}\n</details>\n"
