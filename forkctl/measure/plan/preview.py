"""What a dry run shows."""

from forkctl.measure import drivers
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.record import Cell
from forkctl.text import printable


def of(experiment: Experiment) -> str:
    plan, notes = experiment.plan()
    lines = []
    for cell in plan.cells:
        s, job = cell.settings, plan.job(cell)
        parts = [s.driver, s.model, f"depth {s.depth}", f"generate {s.generate}"]
        parts += [f"{key} {getattr(s, key)}" for key in ("concurrency", "turns") if getattr(s, key) > 1]
        parts += [f"{key} {getattr(s, key)}" for key in ("prompts", "rate") if getattr(s, key)]
        lines.append(f"{cell.id}  {', '.join(parts)}, {job.target.build.label}  ({role(cell)})")
        if not cell.skipped:
            lines.append(f"    {job.in_shell(drivers.of(job).command(job))}{job.request_comment}")
    lines += ["", f"{len(plan.jobs)} cells, rounds: {plan.matrix.rounds}."]
    unbuilt = [name for name, target in plan.targets.items() if target.recipe]
    lines += [f"{name} has to be built first; its flags are checked then." for name in unbuilt]
    return "".join(f"{printable(line)}\n" for line in (*lines, *notes))


def role(cell: Cell) -> str:
    if cell.skipped:
        return f"skipped: {cell.skipped}"
    return f"against {cell.baseline}" if cell.baseline else "baseline"
