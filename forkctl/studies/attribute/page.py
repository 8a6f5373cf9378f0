"""Each patch's own gain: every build of a run against the build before it, in the same rounds."""

import itertools
from dataclasses import dataclass
from typing import Any

from forkctl.errors import InputError
from forkctl.report import provenance
from forkctl.report.charts import waterfall
from forkctl.report.document import Block, Bullets, Heading, Paragraph, Picture, Table
from forkctl.report.page import Page
from forkctl.report.writers import data, html, markdown, text
from forkctl.runs.folder import Run
from forkctl.runs.record import Manifest, Workload
from forkctl.stats import labels, words
from forkctl.stats.pairing import Comparison, Pairs
from forkctl.stats.summary import CellSummary, Group, Summary, summarize


@dataclass(frozen=True)
class Step:
    name: str
    """The patch that this build adds."""
    cell: CellSummary
    own: Comparison | None
    """Its main speed over the build before it. None for the first, and if they share no round."""
    prompt: Comparison | None

    @property
    def idle(self) -> bool:
        """Shown to gain nothing in that, and not shown to gain on prompts."""
        helps_prompts = self.prompt and self.prompt.verdict == "faster"
        return bool(self.own and self.own.verdict in ("same", "slower") and not helps_prompts)


def chained(run: Run) -> Run:
    """The same run, with each cell compared with the one before it in its workload."""
    cells, previous = [], dict[Workload, str]()
    for cell in run.manifest.cells:
        cells.append(cell.model_copy(update={"baseline": previous.get(cell.settings.workload)}))
        previous[cell.settings.workload] = cell.id
    return run.changed(cells=tuple(cells))


def steps_of(summary: Summary) -> dict[str, list[Step]]:
    """By the title of the workload."""
    run, builds = chained(summary.run), list(summary.manifest.builds)
    if len(builds) < 2 or any([c.cell.settings.build for c in g.cells] != builds for g in summary.groups):
        raise InputError(
            f"{run.path} is not a run of several builds in which nothing else varies.",
            "`forkctl attribute` with no RUN makes one.",
        )
    own, prompt = Pairs(run).compare(), Pairs(run, "prompt").compare()
    names = _names(summary.manifest)

    def steps(group: Group) -> list[Step]:
        cells = zip(names, group.cells, strict=True)
        return [Step(name, cell, own.get(cell.cell.id), prompt.get(cell.cell.id)) for name, cell in cells]

    return {group.title: steps(group) for group in summary.groups}


def _names(manifest: Manifest) -> list[str]:
    """A build's record tells which patches it adds, also where it was named by its path."""
    first_name, first = next(iter(manifest.builds.items()))
    names = [
        "stock" if first.upstream_commit and not first.patches else labels.build_label(manifest, first_name)
    ]
    for old, new in itertools.pairwise(manifest.builds.values()):
        extends = (
            old.upstream_commit == new.upstream_commit and new.patches[: len(old.patches)] == old.patches
        )
        added = [name.removesuffix(".patch") for name in new.patches[len(old.patches) :]]
        names.append(" + ".join(added) if extends and added else new.label)
    return names


def render(run: Run, format: str) -> str:
    summary = summarize(run)
    found = steps_of(summary)
    if format in ("json", "csv"):
        rows = [{"workload": title} | _as_data(step) for title, steps in found.items() for step in steps]
        return data.write_json(rows) if format == "json" else data.write_csv(rows)
    if format == "svg":
        return _chart(found)
    facts = [fact for fact in provenance.facts(summary) if not fact.startswith("Build ")]
    blocks: list[Block] = [Bullets([*facts, *(f"Note: {note}" for note in Page(summary).notes())])]
    for title, steps in found.items():
        blocks += [Heading(title), _table(steps), Paragraph(_reading(steps, summary.manifest.margin))]
    if format == "html":
        caption = "Each bar is a patch's own gain on top of those before it. Lines are 95% intervals."
        return html.write("Each patch's own gain", [Picture(_chart(found), caption), *blocks])
    return markdown.write(blocks) if format == "md" else text.write(blocks)


def _chart(found: dict[str, list[Step]]) -> str:
    return waterfall.draw({title: [(s.name, s.own) for s in steps[1:]] for title, steps in found.items()})


def _table(steps: list[Step]) -> Table:
    rows = []
    for step in steps:
        speed = step.cell.main_speed
        name = step.name + step.cell.marked_label.removeprefix(step.cell.label)
        row = [name, words.figure(speed.mean, 4) if speed.mean else ""]
        if step.own:
            row += [words.change(step.own.ratio), words.interval(step.own), step.own.verdict]
        else:
            row += ["", "", step.cell.status if not speed.mean else "" if step is steps[0] else "unpaired"]
        rows.append([*row, words.change(speed.versus.ratio) if speed.versus else ""])
    unit = "prompt tokens/s" if steps[0].cell.about_prompts else "tokens/s"
    return Table(["Patch", unit, "own gain", "95% interval", "verdict", "so far"], rows)


def _reading(steps: list[Step], margin: float) -> str:
    def judged(*verdicts: str) -> list[Step]:
        return [step for step in steps if step.own and step.own.verdict in verdicts]

    lists = {
        f"No gain on this workload (within {margin * 100:g}%, or slower)": [s for s in steps if s.idle],
        "A gain on prompts only": [step for step in judged("same", "slower") if not step.idle],
        "Not settled, so more rounds are needed": judged("undecided"),
        "Not measured against the build before": [step for step in steps[1:] if not step.own],
    }
    said = [f"{what}: {', '.join(step.name for step in own)}." for what, own in lists.items() if own]
    return " ".join([*said, "A patch is measured on top of those before it, and a later one may need it."])


def _as_data(step: Step) -> dict[str, Any]:
    own, so_far = step.own, step.cell.main_speed.versus
    return {
        "patch": step.name,
        "status": step.cell.status,
        "tokens_per_second": step.cell.main_speed.mean,
        **{key: own and getattr(own, key) for key in ("ratio", "low", "high", "verdict")},
        "ratio_so_far": so_far and so_far.ratio,
        "prompt_ratio": step.prompt and step.prompt.ratio,
        "no_gain": step.idle,
        "wrong_output": step.cell.output.flagged,
    }
