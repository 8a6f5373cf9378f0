"""Experiments in which only the build varies: the series patch by patch, a change and its base, or two commits."""

from collections.abc import Sequence
from dataclasses import replace

from forkctl.builds import builder, changes, sources
from forkctl.builds.names import BuildName, Ref
from forkctl.builds.profiles import load_profile, parse_name
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure.plan.experiment import Experiment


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


def patch_by_patch(fork: Fork, name: BuildName) -> list[str]:
    """Stock, and then each first part of the series."""
    if name.variant not in ("", "upto"):
        raise InputError(f"{name} is not the series, or a first part of it.", f"Use --build {name.profile}.")
    patches = sources.chosen(sources.patches_of(fork, load_profile(fork, name.profile)), name)
    if not patches:
        raise InputError(f"{name} has no patches, so there is no gain to share out.")
    ref = name.ref and _fixed(name.ref, changes.fetch(fork, name.ref))
    steps = [BuildName(name.profile, "upto", patch.name.removesuffix(".patch"), ref) for patch in patches]
    return [str(step) for step in (BuildName(name.profile, "stock", "", ref), *steps)]


def before_and_after(fork: Fork, profile: str, ref: Ref | None, on_fork: bool) -> list[str]:
    """The two builds that show a change. With no ref, the change is the fork."""
    if ref is None:
        return [f"{profile}:stock", profile]
    change = changes.find(fork, ref)
    if not on_fork:
        return [f"{profile}:stock@{change.base}", f"{profile}:stock@{_fixed(ref, change.head)}"]
    # The plain profile would bring the checkout's unexported work to one side only.
    return [f"{profile}@pin", f"{profile}:with={_fixed(ref, f'{change.base}..{change.head}')}"]


def _fixed(ref: Ref, commits: str) -> Ref:
    """A branch could move between one build and the next."""
    return replace(ref, name=commits)
