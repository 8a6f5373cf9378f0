"""Turns patch files into commits on the pin, in the store, where a failure leaves nothing to clean up."""

import contextlib
import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import FOLDERS_FORMAT, Fork
from forkctl.series import commits
from forkctl.series.git import Git, scratch
from forkctl.series.patches import folders, origins
from forkctl.series.patches.diffs import PatchError
from forkctl.series.patches.hunks import MisfitError
from forkctl.series.patches.patching import Change
from forkctl.series.patches.quilt import PatchFile, fingerprint, scan
from forkctl.series.upstream import store
from forkctl.storage import write_atomically

log = logging.getLogger(__name__)

READER = 5
"""Raise it when the same patch files can give other commits than before."""


class Entry(NamedTuple):
    """A patch file's name, and its commit."""

    name: str
    commit: str


def tip(base: str, entries: Sequence[Entry]) -> str:
    return entries[-1].commit if entries else base


def gives(git: Git, patch: PatchFile, parent: str, tree: str) -> bool:
    """Whether the patch makes `tree` of `parent` as it is, with no merge."""
    try:
        change = change_of(git, parent, patch)
        result = change.apply(git, parent)
        fits = folders.add(git, result.tree, patch.files) == tree
        return fits and not origins.disputing(git, parent, change, result)
    except (PatchError, folders.TakenError):
        return False


def change_of(git: Git, parent: str, patch: PatchFile) -> Change:
    return Change.of(git, parent, patch.mail, patch.strip, patch.reverse)


def build(
    base: str, patches: Sequence[PatchFile], *, fix: str | None = None, fork: Fork | None = None
) -> tuple[Entry, ...]:
    """One commit for each patch, on top of `base`, which the store must hold.

    A patch that does not fit is merged if the files that it was made from can be had. With `fork`, they are
    also sought in its series, its checkout and its upstream.
    """
    memo = store.repository().git_dir / f"stacks-{READER}" / fingerprint(base, patches)
    if memo.exists():
        return tuple(Entry(*item) for item in json.loads(memo.read_text()))
    entries: list[Entry] = []
    with scratch(store.repository().objects) as git:
        builder = _Builder(git, base, patches, fork, fix)
        for patch in patches:
            entries.append(Entry(patch.name, builder.commit(tip(base, entries), patch)))
    memo.parent.mkdir(exist_ok=True)
    write_atomically(memo, json.dumps(entries))
    return tuple(entries)


@dataclass(frozen=True)
class _Builder:
    git: Git
    base: str
    patches: Sequence[PatchFile]
    fork: Fork | None
    fix: str | None

    def commit(self, parent: str, patch: PatchFile) -> str:
        if not (patch.mail.parts or patch.mail.fault or patch.files):
            raise InputError(
                f"patches/{patch.name} holds no diff.",
                "Write it with `git format-patch` or `git diff`, or take it out of patches/series.",
            )
        try:
            tree = folders.add(self.git, self._tree(parent, patch), patch.files)
        except folders.TakenError as error:
            raise ForkctlError(
                f"patches/{patch.name} does not apply to upstream {self.base[:9]}:\n  {error.message}",
                "A patch's folder holds only the files that it adds. Take this one out, and make the change to "
                "the existing file in llama.cpp/. To move the pin, restore fork.yaml and run `forkctl rebase REF`.",
            ) from None
        except PatchError as error:
            cause, fix = f"patches/{patch.name}:{error.line}: {error.cause}", error.fix
            if not isinstance(error, MisfitError):
                raise ForkctlError(cause, fix) from None
            raise ForkctlError(
                f"patches/{patch.name} does not apply to upstream {self.base[:9]}:\n  {cause}",
                fix or self.fix or _advice(patch),
            ) from None
        if tree == self.git.tree(parent):
            raise InputError(
                f"patches/{patch.name} changes nothing, or upstream has it already.",
                "Take it out of patches/series.",
            )
        return commits.write(self.git, tree, parent, patch.mail.description)

    def _tree(self, parent: str, patch: PatchFile) -> str:
        change = change_of(self.git, parent, patch)
        try:
            result = change.apply(self.git, parent)
        except MisfitError as error:
            if original := origins.find(self.git, parent, change, self._search(patch, change)):
                return self._merged(parent, patch, original, error.line, error.cause)
            if tree := self._as_stored(parent, patch, change, error):
                return tree
            raise
        if original := origins.disputing(self.git, parent, change, result):
            cause = "a hunk fits here only in a twin of the place that it was made for."
            return self._merged(parent, patch, original, change.groups[0][0].line, cause)
        return result.tree

    def _as_stored(self, parent: str, patch: PatchFile, change: Change, doubt: MisfitError) -> str | None:
        """In a series of format 1, or one from the past, a hunk that fits in several places means the nearest."""
        if self.fork and self.fork.format >= FOLDERS_FORMAT:
            return None
        try:
            tree = change.apply(self.git, parent, nearest=True).tree
        except PatchError:
            return None
        log.warning(
            "patches/%s:%d: %s In a series of format 1 it goes to the nearest place. "
            "If that is right, run `forkctl export` to store it so.",
            patch.name,
            doubt.line,
            doubt.cause,
        )
        return tree

    def _merged(
        self, parent: str, patch: PatchFile, original: origins.Original, line: int, cause: str
    ) -> str:
        merge = original.onto(self.git, parent)
        if merge.conflicts:
            raise MisfitError(line, f"{cause} A three-way merge conflicts in {', '.join(merge.conflicts)}.")
        if not self.fix and merge.tree != self.git.tree(parent):
            log.warning(
                "patches/%s was made for other code, and is merged three-way. Run `forkctl export` to store "
                "the result: another machine may lack the files that it was made from.",
                patch.name,
            )
        return merge.tree

    def _search(self, patch: PatchFile, change: Change) -> Iterator[None]:
        """An earlier patch makes the files that a later one starts from, once its own are there."""
        series = scan(self.fork).patches if self.fork else ()
        series = series if patch in series else tuple(self.patches)
        earlier = []
        for other in series[: series.index(patch)]:
            with contextlib.suppress(PatchError):
                earlier.append(change_of(self.git, self.base, other))
        # Whoever pins through PyPI may have no way to reach the git server.
        fetch = bool(self.fork and not self.fork.upstream.pypi and not self.fix)
        for _ in origins.gather(self.fork, patch.mail, change, fetch=fetch) if self.fork else [None]:
            for other_change in earlier:
                origins.recover(self.git, self.base, other_change)
            yield


def _advice(patch: PatchFile) -> str:
    path = shlex.quote(f"patches/{patch.name}")
    strip = "" if patch.strip is None else f" -p{patch.strip}"
    merge = f"run `forkctl import{strip} {path}`, which stops at each conflict"
    if patch.reverse:
        merge = (
            f"run `patch --merge -R{strip or ' -p1'} -i ../{path}` in llama.cpp/, commit and `forkctl export`"
        )
    return (
        "To move the pin, restore fork.yaml and run `forkctl rebase REF`. For a patch made elsewhere, take it "
        f"out of patches/series and {merge}."
    )
