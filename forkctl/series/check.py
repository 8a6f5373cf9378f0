"""Tells which upstream commits the series fits. All of it happens in the store, none in the checkout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from forkctl.fork import Fork
from forkctl.series.checkout import journal
from forkctl.series.git import Git, scratch
from forkctl.series.patches import merge, quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.source import SourceTree, source_at
from forkctl.series.upstream import fetching, store

Fit = Literal["clean", "merged", "upstream", "conflict"]


@dataclass(frozen=True)
class PatchFit:
    patch: str
    state: Fit
    files: tuple[str, ...]
    """Those that conflict."""


@dataclass(frozen=True)
class Trial:
    """The series on one upstream commit."""

    commit: str
    fits: tuple[PatchFit, ...]
    entries: tuple[Entry, ...]
    source: SourceTree | None
    """None if a patch conflicts."""


@dataclass(frozen=True)
class PinnedSeries:
    """patches/ as commits on the pin, ready to be tried elsewhere."""

    fork: Fork
    patches: tuple[PatchFile, ...]
    entries: tuple[Entry, ...]

    @classmethod
    def load(cls, fork: Fork) -> "PinnedSeries":
        with journal.exclusive(fork) as fork:
            series = quilt.load(fork)
        return cls(fork, series, stack.build(fetching.fetch_pin(fork), series, fork=fork))

    def try_on(self, commit: str) -> Trial:
        """`commit` must be in the store."""
        with scratch(store.repository().objects) as git:
            steps = list(merge.replay(git, self.entries, commit))
            pairs = list(zip(self.patches, steps, strict=True))
            fits = tuple(PatchFit(p.name, _fit(git, p, step), step.merge.conflicts) for p, step in pairs)
        entries = tuple(Entry(step.old.name, step.commit) for step in steps if step.commit)
        if any(fit.state == "conflict" for fit in fits):
            return Trial(commit, fits, entries, None)
        kept = [patch for patch, step in pairs if step.commit]
        source = source_at(store.repository(), commit, stack.tip(commit, entries), kept)
        return Trial(commit, fits, entries, source)


def check(fork: Fork, refs: Sequence[str]) -> dict[str, Trial]:
    series = PinnedSeries.load(fork)
    return {ref: series.try_on(fetching.fetch_ref(series.fork, ref).commit) for ref in dict.fromkeys(refs)}


def _fit(git: Git, patch: PatchFile, step: merge.Step) -> Fit:
    if not step.commit:
        return "conflict" if step.merge.conflicts else "upstream"
    return "clean" if stack.gives(git, patch, step.onto, step.merge.tree) else "merged"
