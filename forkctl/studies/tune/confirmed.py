"""Hands the winner of a search to `serve`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from forkctl.builds.binaries import Build
from forkctl.measure import arguments
from forkctl.measure.drivers.server import CONTEXT, PROGRAM
from forkctl.measure.plan import options
from forkctl.measure.target import Target
from forkctl.runs.folder import Run
from forkctl.studies.serve import given, memory
from forkctl.studies.tune import configs
from forkctl.studies.tune.outcome import Outcome

log = logging.getLogger(__name__)

_CARDS = "CUDA_VISIBLE_DEVICES"


def hand_over(outcome: Outcome, run: Run) -> None:
    """`serve` applies it unasked, so a loss that was merely allowed stays with the search's own command."""
    tuning, winner = outcome.tuning, outcome.winner
    if not winner or tuning.stage != "done" or tuning.base.forces_acceptance:
        return
    choices = tuning.choices(winner.pick.point)
    harmless = {label for label, loss in tuning.losses.items() if loss.verdict in ("identical", "equivalent")}
    if any(choice.lossy and choice.label not in harmless for choice in choices):
        return
    (model,), (facts,) = run.manifest.models.values(), run.manifest.builds.values()
    target = Target(Build.open(Path(facts.bin_dir), facts.label))
    fixed: list[tuple[Sequence[str], Mapping[str, str]]] = [
        (group, {}) for group in arguments.grouped(tuning.base.args)
    ]
    variables = [((), {name: value}) for name, value in tuning.base.env.items() if value is not None]
    parts = [*fixed, *variables, *((choice.args, choice.env) for choice in choices)]
    measured = configs.Server.of(winner.pick, run.manifest)
    own = [group for group in arguments.grouped(measured.args) if (group, {}) not in fixed]
    # The context is as large as fits, unless the search has shared out the GPU's memory for one size.
    if any(i and d.role == "offload" for d, i in zip(tuning.space, winner.pick.point, strict=True)):
        parts += [(group, {}) for group in own if group[0] in CONTEXT]
    if run.manifest.machine.gpus[1:]:  # a server would spread over them all
        card = {name: value for name, value in measured.env.items() if name == _CARDS}
        parts += [(group, card) for group in own if group[0] in arguments.DEVICES]
    memory.remember(
        Path(model.path),
        target.build,
        tuned=tuple(_setting(target, args, env) for args, env in parts),
        tuned_in=str(run.path.resolve()),
        drafts_decided=any(arguments.has(c.args, given.DRAFTS) for d in tuning.space for c in d.choices),
    )
    if parts:
        log.info("`forkctl serve` now uses this setting for this model on this machine.")


def _setting(target: Target, args: Sequence[str], env: Mapping[str, str]) -> memory.Setting:
    names, table = [*arguments.flags(args), *env], options.table(target, PROGRAM)
    same = [name for own in names if (o := table.get(own)) for name in (*o.spellings, o.variable) if name]
    if any(name.startswith("--spec-") for name in same):
        same += given.DRAFTS
    if arguments.has(args, arguments.DEVICES):
        same += [*arguments.DEVICES, _CARDS]
    return memory.Setting(args=tuple(args), env=dict(env), names=tuple(dict.fromkeys([*names, *same])))
