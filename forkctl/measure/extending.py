"""Adds rounds to a run."""

from typing import Literal

from forkctl.errors import InputError
from forkctl.measure.plan.experiment import AUTO_BUDGET_SECONDS, AUTO_ROUNDS
from forkctl.runs.folder import RunFolder


def extend(folder: RunFolder, rounds: int | Literal["auto"]) -> RunFolder:
    """`rounds` is the new total. Any earlier budget of time is lifted."""
    manifest, measurements = folder.manifest, folder.read().measurements
    begun = max((m.round + 1 for m in measurements), default=0)
    auto = rounds == "auto"
    total = max(AUTO_ROUNDS, begun) if rounds == "auto" else rounds
    if total < begun:
        raise InputError(
            f"{folder.path} has {begun} rounds already, and --rounds gives the new total.",
            f"To add {total}, write --rounds {begun + total}.",
        )
    # Whoever adds rounds has seen the verdicts so far. One round gives none.
    was_tested = begun > 1 and (
        manifest.auto != auto or total > manifest.rounds or begun < total < manifest.rounds
    )
    changes = {
        "rounds": total,
        "auto": auto,
        "earlier_looks": manifest.earlier_looks + was_tested,
        "budget_seconds": sum(m.seconds for m in measurements) + AUTO_BUDGET_SECONDS if auto else None,
        "matrix": {key: value for key, value in manifest.matrix.items() if key != "budget"}
        | {"rounds": rounds},
    }
    RunFolder.open(folder.path).rewritten(**changes)  # as it is stored, without the paths that resuming found
    return RunFolder(folder.path, manifest.model_copy(update=changes))
