"""Experiments in which only the build varies: the series patch by patch, a change and its base, or two commits."""

from collections.abc import Sequence
from dataclasses import replace

from forkctl.builds import builder
from forkctl.builds.names import BuildName, Ref
from forkctl.builds.profiles import parse_name
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure import drivers
from forkctl.measure.order import Order
from forkctl.measure.plan import preview
from forkctl.measure.plan.experiment import Experiment
from forkctl.studies.answer import Answer


def workload_of(order: Order) -> Experiment:
    """With no matrix the workload is the default one, and not the fork's default matrix."""
    return (order if order.matrix else order.with_defaults(driver=[drivers.DEFAULT])).experiment()


def names_builds(order: Order) -> bool:
    """Whether --build gives the builds themselves, and not the profile to make them with."""
    return len(order.keys.get("build", ())) > 1


def unmeasured(experiment: Experiment, dry_run: bool) -> Answer:
    """Shows the plan. Or else it compiles the builds, and names their folders as --build takes them."""
    if dry_run:
        return Answer(preview.of(experiment))
    plan, _ = replace(experiment, gpus_elsewhere=True).plan()
    builds = [
        builder.finish(target.recipe or target.build, experiment.overrides.jobs)
        for target in plan.targets.values()
    ]
    return Answer(",".join(str(b.bin_dir.parent if b.record else b.bin_dir) for b in builds) + "\n")


def of_builds(experiment: Experiment, builds: Sequence[str]) -> Experiment:
    """The matrix's workloads on these builds, with the first value of each of its other compared axes."""
    matrix = experiment.matrix
    named = {key: getattr(matrix, key) for key in ("env", "request", "flags")}
    update: dict[str, object] = {
        key: {name: values[:1] for name, values in axes.items()} for key, axes in named.items()
    }
    update |= {"build": list(builds), "args": matrix.args[:1], "exclude": [], "compare_models": False}
    varied = [name for axes in (*named.values(), {"args": matrix.args}) for name in axes if axes[name][1:]]
    notes = [f"Only the builds are compared, so every cell has the first value of {', '.join(varied)}."]
    notes = [*experiment.notes, *(notes if varied else ())]
    return replace(experiment, matrix=matrix.model_copy(update=update), notes=tuple(notes))


def profile_of(experiment: Experiment) -> tuple[Fork, BuildName]:
    """The matrix's last build, which must be one that forkctl compiles."""
    fork, build = experiment.fork, experiment.matrix.build[-1]
    if fork is None or not builder.is_profile(fork, build, experiment.base):
        raise InputError(
            f"`{build}` is not a build profile of a fork here, so nothing can be built from it.",
            "Name a profile with --build, in a folder that has a fork.yaml.",
        )
    name = parse_name(fork, build)
    return fork, replace(name, ref=name.ref and name.ref.anchored(experiment.base))


def fixed(ref: Ref, commits: str) -> Ref:
    """A branch could move between one build and the next."""
    return replace(ref, name=commits)
