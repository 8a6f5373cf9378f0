"""What the formats show of a run. A study that has more to say overrides the parts that it changes."""

from typing import Any

from forkctl import userfile
from forkctl.report import provenance, sections
from forkctl.report.document import Block, Bullets, Listing, Paragraph
from forkctl.stats.summary import Summary


class Page:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    def notes(self) -> list[str]:
        return [*self.summary.manifest.notes, *provenance.on_filler(self.summary), *self.progress()]

    def progress(self) -> list[str]:
        return provenance.on_progress(self.summary)

    def overview(self) -> list[Block]:
        return [Bullets(provenance.facts(self.summary) + [f"Note: {note}" for note in self.notes()])]

    def results(self) -> list[Block]:
        return sections.results(self.summary)

    def recommendation(self) -> list[Block]:
        return sections.recommendation(self.summary)

    def pictures(self) -> list[Block]:
        """Besides those of every run. Only HTML asks for them."""
        return []

    def data(self) -> dict[str, Any]:
        """Keys to add to the JSON, or to replace in it."""
        return {}

    def how_to_repeat(self) -> list[Block]:
        matrix = self.summary.manifest.matrix
        return [
            *provenance.command(self.summary),
            Paragraph("Or save this matrix as matrix.yaml, and run: forkctl run matrix.yaml"),
            Listing(userfile.as_yaml(matrix, compact=True)),
        ]
