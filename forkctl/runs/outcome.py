"""Whether a run did all that it was asked to, which decides its exit status."""

import collections

from forkctl.runs.folder import Run

_NAMED = 20


def failures(run: Run) -> list[str]:
    """Sentences on what failed. A cell that crashes in one round of six has failed too."""
    tries = collections.Counter(m.cell for m in run.measurements)
    failed = collections.Counter(m.cell for m in run.measurements if m.failure or not m.sample)
    names = [
        cell if count == tries[cell] else f"{cell} ({count} of {tries[cell]} times)"
        for cell, count in sorted(failed.items())
    ]
    names += [f"{cell} (in the output check)" for cell in failed_checks(run)]
    if not names:
        return []
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [f"These cells failed: {', '.join(names[:_NAMED])}{more}. Their logs are in {run.path / 'logs'}."]


def failed_checks(run: Run) -> list[str]:
    """If the check works for no cell of a workload, it is the check that does not suit the model or the build."""
    checked = [(cell, run.outputs[cell.id]) for cell in run.manifest.cells if cell.id in run.outputs]
    suited = {cell.settings.workload for cell, output in checked if not output.unchecked}
    return [cell.id for cell, output in checked if output.failed and cell.settings.workload in suited]
