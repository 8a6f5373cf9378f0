"""What the formats show of a run. A study that has more to say overrides the parts that it changes."""

import functools
from typing import Any

from forkctl import userfile
from forkctl.report import answer, loads, provenance, sections
from forkctl.report.advice import Advice, advise
from forkctl.report.document import Block, Bullets, Command, Heading, Listing, Paragraph
from forkctl.stats import rule
from forkctl.stats.summary import Summary


class Page:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    @functools.cached_property
    def standings(self) -> dict[str, rule.Standing]:
        return rule.standings(self.summary)

    @functools.cached_property
    def advice(self) -> list[Advice]:
        """For each workload."""
        return [advise(self.summary, group, self.standings) for group in self.summary.groups]

    def answer(self) -> list[Block]:
        """The first screen."""
        summary = self.summary
        if not summary.run.measurements:
            return self.remarks()
        return [
            *answer.headlines(summary, self.advice),
            *answer.setting(summary),
            *answer.table(summary, self.standings, self.advice),
            *self.remarks(*answer.passed_over(summary, self.advice)),
        ]

    def remarks(self, *more: str) -> list[Block]:
        items = [*answer.warnings(self.summary), *more, *(f"Note: {note}" for note in self.notes())]
        return [Bullets(items)] if items else []

    def notes(self) -> list[str]:
        return [*self.summary.manifest.notes, *provenance.on_filler(self.summary), *self.progress()]

    def progress(self) -> list[str]:
        return provenance.on_progress(self.summary)

    def method(self) -> list[Block]:
        return [Heading("Machine and method"), Bullets(provenance.facts(self.summary))]

    def results(self) -> list[Block]:
        return self.by_load() + sections.results(self.summary)

    def by_load(self) -> list[Block]:
        return loads.tables(self.summary)

    def recommendation(self, after_answer: bool = False) -> list[Block]:
        """Right after the answer, it does not repeat which cells were passed over."""
        run, groups = self.summary.run, self.summary.groups
        if not run.measurements:
            return [] if run.profiles or run.divergences else [Paragraph("Nothing has been measured yet.")]
        blocks: list[Block] = [Heading("Recommendation")]
        brief = after_answer and sum(len(each.passed_over) for each in self.advice) <= answer.MOST_REMARKS
        for title, advice in zip(answer.titles(self.summary), self.advice, strict=True):
            text = " ".join(advice.steps) if brief else advice.text
            blocks.append(Paragraph(f"For {title}: {text}" if groups[1:] else text))
            blocks += [Command(advice.usage)] if advice.usage else []
        return blocks

    def pictures(self) -> list[Block]:
        """Besides those of every run. Only HTML asks for them."""
        return []

    def data(self) -> dict[str, Any]:
        """Keys to add to the JSON, or to replace in it."""
        return {}

    def configuration(self) -> dict[str, Any]:
        """Keys of the JSON with which a program starts a server. They alone keep the home folder in their paths."""
        return {}

    def how_to_repeat(self) -> list[Block]:
        matrix = self.summary.manifest.matrix
        return [
            *provenance.command(self.summary),
            Paragraph("Or save this matrix as matrix.yaml, and run: forkctl run matrix.yaml"),
            Listing(userfile.as_yaml(matrix, compact=True)),
        ]
