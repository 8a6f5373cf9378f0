"""Shows the history."""

import logging
from collections import defaultdict
from collections.abc import Callable

from forkctl.report import private
from forkctl.report.document import Block, Bullets, Heading, Paragraph, Picture, Table
from forkctl.report.writers import data, html, markdown, text
from forkctl.stats import words
from forkctl.studies.history.entries import Entry, History

log = logging.getLogger(__name__)

FORMAT = 1


def _by_machine(history: History) -> dict[str, list[Entry]]:
    found = defaultdict(list)
    for entry in history.entries:
        found[entry.machine].append(entry)
    return found


def _blocks(history: History, pictures: Callable[[list[Entry]], list[Block]] = lambda _: []) -> list[Block]:
    blocks: list[Block] = []
    for machine, entries in _by_machine(history).items():
        rows = [
            [entry.path.resolve().name, f"{entry.created:%Y-%m-%d %H:%M}", _pins(entry), entry.result]
            for entry in entries
        ]
        table = Table(["Run", "date, UTC", "pin", "result"], rows, ends_in_prose=True)
        blocks += [Heading(machine), *pictures(entries), table]
    if history.unreadable:
        blocks.append(Bullets([f"Left out: {reason}" for reason in history.unreadable]))
    return blocks or [Paragraph("There are no runs yet. `forkctl run` makes one.")]


def _pins(entry: Entry) -> str:
    return words.some([pin[:9] for pin in entry.pins], 1) or words.UNKNOWN


def _pictures(entries: list[Entry]) -> list[Block]:
    from forkctl.studies.history import chart as timeline

    caption = (
        "The fork's speed against stock's. Bars are 95% intervals, cut off at the edge. "
        "A dotted line marks a new pin."
    )
    none = "No run here has the fork and stock with the same settings, as `--build cpu:stock,cpu` gives."
    return [Picture(svg, caption) for svg in timeline.draw(entries)] or [Paragraph(none)]


def _facts(entry: Entry) -> dict[str, object]:
    return {
        "run": str(private.near(entry.path)),
        "created": entry.created.isoformat(),
        "pin": " ".join(entry.pins) or None,
        "machine": entry.machine,
        "result": entry.result,
    }


def _ratios(entry: Entry) -> list[dict[str, object]]:
    names = ("ratio", "low", "high", "verdict")
    return [{"workload": r.workload} | {name: getattr(r.found, name) for name in names} for r in entry.ratios]


def _json(history: History) -> str:
    runs = [_facts(entry) | {"versus_stock": _ratios(entry)} for entry in history.entries]
    return data.write_json({"format": FORMAT, "runs": runs, "unreadable": history.unreadable})


def _csv(history: History) -> str:
    """One row for each ratio, and one for a run without any."""
    for reason in history.unreadable:
        log.warning("Left out: %s", reason)
    blank = dict.fromkeys(("workload", "ratio", "low", "high", "verdict"))
    return data.write_csv([_facts(e) | ratio for e in history.entries for ratio in _ratios(e) or [blank]])


FORMATS: dict[str, Callable[[History], str]] = {
    "table": lambda history: text.write(_blocks(history)),
    "md": lambda history: markdown.write(_blocks(history)),
    "csv": _csv,
    "json": _json,
    "html": lambda history: html.write("forkctl history", _blocks(history, _pictures)),
}
