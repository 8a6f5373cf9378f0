"""The report of a search for capacity."""

import functools
from typing import Any

from forkctl.report import answer, loads
from forkctl.report.advice import Advice
from forkctl.report.document import Block, Command, Heading, Lead, Paragraph
from forkctl.report.page import Page
from forkctl.runs.record import Workload
from forkctl.stats import labels, words
from forkctl.studies.capacity import record, search
from forkctl.studies.capacity.record import Capacity


class CapacityPage(Page):
    @functools.cached_property
    def _capacities(self) -> dict[Workload, list[Capacity]]:
        found: dict[Workload, list[Capacity]] = {}
        for capacity in record.capacities(self.summary):
            found.setdefault(capacity.alone.cell.settings.workload, []).append(capacity)
        return found

    @functools.cached_property
    def _choices(self) -> list[Advice]:
        return [self._choose(workload, own) for workload, own in self._capacities.items()]

    @functools.cached_property
    def advice(self) -> list[Advice]:
        """Each load of a workload has that workload's."""
        families = zip(self._capacities.values(), self._choices, strict=True)
        by_cell = {capacity.alone.cell.id: advice for own, advice in families for capacity in own}
        names = (
            [cell.cell.id.partition(record.AT)[0] for cell in group.cells] for group in self.summary.groups
        )
        return [next((by_cell[name] for name in own if name in by_cell), Advice("")) for own in names]

    def answer(self) -> list[Block]:
        if not self.summary.run.measurements or not self._choices:
            return super().answer()
        limits = words.listed([f"a {limit}" for limit in self.summary.cells[0].cell.settings.limits])
        return [
            *(Lead(advice.headline) for advice in self._choices),
            Paragraph(f"The limits: {limits}."),
            *answer.setting(self.summary),
            *loads.tables(self.summary),
            *self.remarks(*(text for advice in self._choices for text in advice.passed_over)),
        ]

    def by_load(self) -> list[Block]:
        return []

    def recommendation(self, after_answer: bool = False) -> list[Block]:
        blocks: list[Block] = [Heading("Recommendation")]
        for advice in self._choices:
            blocks += [Paragraph(advice.text), *([Command(advice.usage)] if advice.usage else [])]
        return blocks

    def data(self) -> dict[str, Any]:
        axis = record.axis_of(self.summary.manifest)
        rows = [
            {
                "cell": each.alone.cell.id,
                "label": each.alone.label,
                axis: each.load,
                "confirmed_in": each.held and each.held.cell.id,
            }
            for own in self._capacities.values()
            for each in own
        ]
        return {"capacity": rows}

    def _choose(self, workload: Workload, own: list[Capacity]) -> Advice:
        title = labels.workload_title(workload, labels.model_names(self.summary.manifest)[workload.model])
        start = f"For {title}: " if len(self._capacities) > 1 else ""
        margin = self.summary.manifest.margin
        ranked = sorted(
            own,
            key=lambda each: (
                -(each.load or 0),
                not self.standings[each.alone.cell.id].answers_sooner(margin),
            ),
        )
        sentences = [self._holds(each, own[0]) for each in ranked]
        headline, passed_over = start + " ".join(sentences), list[str]()
        for each in ranked:
            # The limits have taken the place of the rule's test of speed.
            against = [
                o for o in self.standings[each.alone.cell.id].objections if o.kind not in ("slower", "limit")
            ]
            if each.held and not against:
                step = f"{start}Use {each.alone.label}, for up to {loads.name(each.held.cell.settings.workload)}."
                return Advice(headline, each.held, [step], passed_over=passed_over)
            if each.held:
                passed_over.append(f"{each.alone.label} is ruled out: {against[0].text}.")
        return Advice(headline, None, [f"{start}Nothing is recommended."], passed_over=passed_over)

    def _holds(self, capacity: Capacity, base: Capacity) -> str:
        label = capacity.alone.label
        if not capacity.held or not capacity.load:
            fault = record.fault(capacity.alone, False)
            return (
                f"{label} holds no load: even alone, {fault}."
                if fault
                else f"No load is confirmed for {label}."
            )
        most = search.MOST_RATE if capacity.held.cell.settings.rate else search.MOST_USERS
        text = f"{label} holds {'at least ' if capacity.load >= most else ''}"
        text += loads.name(capacity.held.cell.settings.workload)
        if base.load and capacity.load != base.load:
            return f"{text}, {words.times(capacity.load / base.load)} the load of {base.alone.label}."
        return f"{text}."
