"""The source tree that a BUILD's name stands for. Only the plain profile touches the checkout."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from forkctl.builds import changes
from forkctl.builds.names import BuildName, Ref
from forkctl.builds.profiles import Profile
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series import three_way
from forkctl.series.check import PinnedSeries, Trial
from forkctl.series.commits import decode
from forkctl.series.git import Git, scratch
from forkctl.series.patches import quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.source import SourceTree, source_at, source_tree
from forkctl.series.upstream import fetching, store

_BUILDS_ON = "It builds on a patch that is left out. Use :upto=PATCH, or a profile that lists `patches`."


class ConflictError(ForkctlError):
    """The patches of a build do not apply to its commit."""


def patches_of(fork: Fork, profile: Profile) -> tuple[PatchFile, ...]:
    if profile.patches == ():
        return ()
    series = quilt.load(fork, warn=False)
    return series if profile.patches is None else quilt.select(series, profile.patches)


def source_of(fork: Fork, profile: Profile, name: BuildName) -> SourceTree:
    if name.variant in ("", "stock") and not name.ref:
        return source_tree(fork, profile.patches)
    series = patches_of(fork, profile)
    kept = chosen(series, name)
    if name.variant == "with" and name.ref:
        return _with_change(fork, _trial(fork, kept, fetching.fetch_pin(fork), name), name.ref)
    if name.variant == "upto" and not name.ref:
        return source_tree(fork, [patch.name for patch in kept])
    commit = changes.fetch(fork, name.ref) if name.ref else fetching.fetch_pin(fork)
    source = _trial(fork, kept, commit, name).source
    assert source
    if name.variant == "without":
        _require_headers(source, next(patch for patch in series if patch not in kept), name)
    return source


def _require_headers(source: SourceTree, left_out: PatchFile, name: BuildName) -> None:
    """A patch that merges without another may still include its files, which a compiler says much later."""
    present = Git(source.git_dir).fields("ls-tree", "-r", "-z", "--name-only", source.tree)
    gone = {PurePath(file.path).name for file in left_out.files} - {PurePath(path).name for path in present}
    for patch in source.patches:
        included = re.findall(r'(?m)^\+#include "(?:.*/)?(.+)"', decode(patch.whole()))
        if missing := gone.intersection(included):
            raise ConflictError(
                f"{name} cannot be built: patches/{patch.name} includes {min(missing)}.", _BUILDS_ON
            )


def chosen(patches: Sequence[PatchFile], name: BuildName) -> Sequence[PatchFile]:
    if not name.patch:
        return patches
    place = patches.index(quilt.select(patches, [name.patch])[0])
    return patches[: place + 1] if name.variant == "upto" else [*patches[:place], *patches[place + 1 :]]


def _trial(fork: Fork, patches: Sequence[PatchFile], commit: str, name: BuildName) -> Trial:
    """The patches merged onto the commit, as a rebase would."""
    if not patches:
        return Trial(commit, (), (), source_at(store.repository(), commit, commit, ()))
    series, names = PinnedSeries.load(fork), {patch.name for patch in patches}
    entries = tuple(entry for entry in series.entries if entry.name in names)
    trial = replace(series, patches=tuple(patches), entries=entries).try_on(commit)
    if conflict := next((fit for fit in trial.fits if fit.state == "conflict"), None):
        raise ConflictError(
            f"{name} cannot be built: patches/{conflict.patch} conflicts in {', '.join(conflict.files)}.",
            f"`forkctl check {commit[:9]}` shows every patch there, and {name.profile}:stock@{name.ref} has none."
            if name.ref and name.variant != "with"
            else _BUILDS_ON,
        )
    return trial


def _with_change(fork: Fork, series: Trial, ref: Ref) -> SourceTree:
    assert series.source
    change = changes.find(fork, ref)
    with scratch(store.repository().objects) as git:
        tip = stack.tip(series.commit, series.entries)
        merged = three_way.merge(git, change.base, tip, change.head, "change")
    if merged.conflicts:
        raise ConflictError(
            f"{ref} conflicts with the fork in {', '.join(merged.conflicts)}.",
            "Try it on upstream alone, or take it in with `forkctl import` and resolve the conflict.",
        )
    if merged.tree == series.source.tree:
        raise InputError(f"The fork already has {ref}.", "For one of its patches, use PROFILE:without=PATCH.")
    return replace(series.source, tree=merged.tree, unexported=True)
