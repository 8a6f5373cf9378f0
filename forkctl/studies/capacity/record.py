"""Reads a search for capacity from its run.

The run's own cells are the matrix's, with one user. Each load that is confirmed adds a cell, such as `c2-at-12`. The
trials are a run of their own in trials/, so that no figure of the report comes from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forkctl.runs.record import Cell, Manifest
from forkctl.stats import levels
from forkctl.stats.summary import CellSummary, Summary, cells_named
from forkctl.studies.capacity import search

AT = "-at-"


@dataclass(frozen=True)
class Capacity:
    alone: CellSummary
    """The compared cell, with one user."""
    held: CellSummary | None
    """At the highest load that it held in fresh rounds."""
    load: float | None


def axis_of(manifest: Manifest) -> str | None:
    return next((axis for axis in ("concurrency", "rate") if manifest.matrix.get(axis) == ["auto"]), None)


def compared(manifest: Manifest) -> tuple[Cell, ...]:
    return tuple(cell for cell in manifest.cells if AT not in cell.id)


def with_loads(manifest: Manifest, names: Sequence[str]) -> list[str]:
    """A cell and its baseline cannot be shown without their loads."""
    own = {cell.id.partition(AT)[0] for cell in cells_named(manifest, names)}
    own |= {cell.baseline for cell in manifest.cells if cell.id in own and cell.baseline}
    return [cell.id for cell in manifest.cells if cell.id.partition(AT)[0] in own]


def fault(cell: CellSummary, is_rate: bool) -> str | None:
    """Why it does not hold its load, as a clause."""
    if cell.failures:
        return f"it failed ({cell.failures[-1].failure})"
    if not cell.measurements:
        return "it was not measured"
    requests = [m.sample.requests for m in cell.measurements if m.sample]
    behind = is_rate and cell.cell.settings.rate and search.falls_behind(requests)
    return levels.breach(cell) or ("it falls ever further behind" if behind else None)


def capacities(summary: Summary) -> list[Capacity]:
    axis, found = axis_of(summary.manifest), []
    assert axis
    for alone in (cell for cell in summary.cells if AT not in cell.cell.id and not cell.cell.skipped):
        loaded = [cell for cell in summary.cells if cell.cell.id.startswith(alone.cell.id + AT)]
        whole = [c for c in loaded if len(c.measurements) >= min(len(alone.measurements), 4)]
        holding = [
            c for c in (*whole, alone) if getattr(c.cell.settings, axis) and not fault(c, axis == "rate")
        ]
        held = max(holding, key=lambda cell: getattr(cell.cell.settings, axis), default=None)
        found.append(Capacity(alone, held, getattr(held.cell.settings, axis) if held else None))
    return found
