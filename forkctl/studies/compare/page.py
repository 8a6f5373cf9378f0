"""Shows the changes from OLD to NEW."""

import logging
from collections import Counter
from collections.abc import Callable

from forkctl.report.document import Block, Bullets, Paragraph, Picture, Table
from forkctl.report.writers import data, html, markdown, text
from forkctl.stats import words
from forkctl.studies.compare.changes import MARGIN, Change, Changes
from forkctl.studies.compare.results import Result, Side
from forkctl.text import printable

log = logging.getLogger(__name__)

FORMAT = 1


def caveats(changes: Changes) -> list[str]:
    found = []
    machines = changes.machine_differences
    if machines:
        hardware = {key: sides for key, sides in machines.items() if key != "host"}
        how = _arrows(hardware) or "two hosts with the same hardware"
        found.append(f"Different machines ({how}), so a change may be the machine's.")
    elif machines is None:
        found.append("The machine is not recorded on both sides, so they may be different machines.")
    found.append(
        "Unpaired: the two sides were not measured in turns, so drift between them looks like a change, "
        "and no interval covers it. To settle a few percent, put both in one `forkctl run`."
    )
    if single := sum(change.one_process for change in changes.changes):
        found.append(
            f"One process: in {single:,} of {words.count(len(changes.changes), 'test')} a side ran only "
            "once, and its repetitions do not show how processes differ. "
            f"The intervals assume {changes.noise * 100:g}% for that (--noise)."
        )
    return found + _on_the_input(changes)


def _on_the_input(changes: Changes) -> list[str]:
    found = []
    matches = [change.match for change in changes.changes]
    for side, matched in ((changes.old, [m.old for m in matches]), (changes.new, [m.new for m in matches])):
        if left := _left_over(side, matched):
            found.append(f"Only in {side.name}: {words.some(left, 3)}.")
    return found + list(dict.fromkeys(changes.old.notes + changes.new.notes))


def _left_over(side: Side, matched: list[Result]) -> list[str]:
    tests, taken = {result.test for result in matched}, set(map(id, matched))
    left = (result for result in side.results if id(result) not in taken)
    names = (f"[{r.test}, with other settings]" if r.test in tests else f"[{r.test}]" for r in left)
    return list(dict.fromkeys(names))


def _arrows(differences: dict[str, tuple[str, str]]) -> str:
    return "; ".join(
        f"{name}: {old or 'none'} -> {new or 'none'}" for name, (old, new) in differences.items()
    )


def _name(change: Change) -> str:
    return f"{change.match.old.test}: {change.match.label}".removesuffix(": ")


def _blocks(changes: Changes) -> list[Block]:
    head = [f"Old: {changes.old.name}", f"New: {changes.new.name}"]
    differences = dict.fromkeys(
        _arrows({name: values})
        for change in changes.changes
        for name, values in change.match.differences.items()
        if name not in ("cpu_info", "gpu_info")
    )
    if differences:
        head.append(f"What differs: {words.some(list(differences), 8)}")
    rows = [
        [
            _name(change),
            f"{len(change.match.old.processes)}/{len(change.match.new.processes)}",
            words.figure(change.match.old.tokens_per_second, 5),
            words.figure(change.match.new.tokens_per_second, 5),
            words.change(change.found.ratio),
            words.interval(change.found),
            change.found.verdict,
        ]
        for change in changes.changes
    ]
    tally = Counter(change.found.verdict for change in changes.changes)
    return [
        Bullets(head),
        Table(["Test", "n", "old t/s", "new t/s", "change", "95% interval", "verdict"], rows),
        Paragraph(f"New against old: {', '.join(f'{number:,} {name}' for name, number in tally.items())}."),
        Bullets(caveats(changes)),
    ]


def _record(changes: Changes, change: Change) -> dict[str, object]:
    machines, found = changes.machine_differences, change.found
    return {
        "test": change.match.old.test,
        "settings": change.match.label,
        "differences": _arrows(change.match.differences),
        "old_tokens_per_second": change.match.old.tokens_per_second,
        "new_tokens_per_second": change.match.new.tokens_per_second,
        "old_processes": len(change.match.old.processes),
        "new_processes": len(change.match.new.processes),
        "ratio": found.ratio,
        "low": found.low,
        "high": found.high,
        "verdict": found.verdict,
        "paired": False,
        "one_process": change.one_process,
        "different_machines": None if machines is None else bool(machines),
    }


def _json(changes: Changes) -> str:
    tests = [_record(changes, change) for change in changes.changes]
    names = {"old": changes.old.name, "new": changes.new.name}
    return data.write_json({"format": FORMAT, **names, "caveats": caveats(changes), "tests": tests})


def _csv(changes: Changes) -> str:
    """The other caveats have columns. These have no row to stand in."""
    for caveat in _on_the_input(changes):
        log.warning("%s", printable(caveat))
    return data.write_csv([_record(changes, change) for change in changes.changes])


def _html(changes: Changes) -> str:
    from forkctl.report.charts import ratios

    blocks = _blocks(changes)
    rows = [ratios.Row("New against old", _name(change), change.found) for change in changes.changes]
    if svg := ratios.draw(rows, MARGIN):
        largest = f" These are the {ratios.MOST_ROWS} largest." if rows[ratios.MOST_ROWS :] else ""
        blocks.append(Picture(svg, f"Dots are the changes, and bars their 95% intervals.{largest}"))
    return html.write("forkctl compare", blocks)


FORMATS: dict[str, Callable[[Changes], str]] = {
    "table": lambda changes: text.write(_blocks(changes)),
    "md": lambda changes: markdown.write(_blocks(changes)),
    "csv": _csv,
    "json": _json,
    "html": _html,
}
