"""Finds the files that a patch was made from, by the blob ids on its `index` lines, for a three-way merge."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from forkctl.errors import ForkctlError
from forkctl.fork import Fork
from forkctl.series import commits, three_way
from forkctl.series.commits import Description
from forkctl.series.git import Git
from forkctl.series.patches.diffs import PatchError
from forkctl.series.patches.mail import Mail
from forkctl.series.patches.patching import Blob, Change, Result, listing
from forkctl.series.upstream import remote, store

log = logging.getLogger(__name__)

_DEPTHS = (64, 2048)


class Original(NamedTuple):
    """The files that a patch touches, as its author had them before and after."""

    before: str
    after: str

    def commit(self, git: Git, parent: str, about: Description) -> str:
        """A commit of the change, whose own parent stands on `parent` and has the files before it."""
        return commits.write(git, self.after, commits.write(git, self.before, parent, about), about)

    def onto(self, git: Git, tree: str) -> three_way.Merge:
        return three_way.merge(git, self.before, tree, self.after, "patch")


def wanted(change: Change) -> dict[str, Blob]:
    """The mode and the start of the id of each file that the patch starts from; empty where it does not say."""
    found: dict[str, Blob] = {}
    made: set[str] = set()
    renamed: dict[str, str] = {}  # a file that was only renamed is first described under its new name
    for group in change.groups:
        for diff in group:
            source = renamed.get(diff.old, diff.old)
            if diff.kind != "create" and diff.old not in made and not (source in found and found[source].id):
                found[source] = Blob(diff.modes[0], diff.ids[0])
        for diff in group:
            if diff.kind == "create" or diff.hunks or diff.binary or diff.old in made:
                made.add(diff.new)
            else:
                renamed[diff.new] = renamed.get(diff.old, diff.old)
    return found


def find(git: Git, tree: str, change: Change, search: Iterable[None]) -> Original | None:
    """`recover`, going on with the search for as long as blobs are lacking."""
    for _ in chain([None], search):
        if (original := recover(git, tree, change)) or not _lacks_blobs(git, change):
            return original
    return None


def disputing(
    git: Git, tree: str, change: Change, result: Result, search: Iterable[None] = ()
) -> Original | None:
    """The original files, if they can be had and show that a hunk went to a twin of its place in `tree`.

    The twin may be the only place that still fits, if upstream has changed the right one.
    """
    if not (result.changed and any(not _lacks_blobs(git, change) for _ in chain([None], search))):
        return None
    original = recover(git, tree, change)
    if not (original and (result.has_twins or change.apply(git, original.before).has_twins)):
        return None
    return None if original.onto(git, tree) == three_way.Merge(result.tree) else original


def _lacks_blobs(git: Git, change: Change) -> bool:
    return any(id and not git.resolve(f"{id}^{{blob}}") for _, id in wanted(change).values())


def recover(git: Git, tree: str, change: Change) -> Original | None:
    """None if the patch does not apply to them. A file whose blob is not to be had is taken from `tree`."""
    present, files = listing(git, tree), {}
    for path, (mode, id) in wanted(change).items():
        now = present.get(path, Blob("100644", ""))
        if not (blob := (id and git.resolve(f"{id}^{{blob}}")) or now.id):
            return None
        files[path] = (mode or now.mode, blob)
    before = git.edit_tree("--empty", files)
    try:
        return Original(before, change.apply(git, before).tree)
    except PatchError:
        return None


def gather(fork: Fork, patch: Mail, change: Change, *, fetch: bool) -> Iterator[None]:
    """Brings more blobs into the store, the cheapest first, and yields after each attempt."""
    checkout = Git(fork.checkout / ".git")
    for _, id in wanted(change).values() if checkout.objects.is_dir() else ():
        if id and (blob := checkout.run("cat-file", "blob", f"{id}^{{blob}}", check=False)).returncode == 0:
            store.repository().run("hash-object", "-w", "--stdin", input=blob.stdout)
    yield
    if not fetch:
        return
    url = remote.of(fork)
    if base := re.search(r"base-commit: ([0-9a-f]{40})", patch.notes):
        with contextlib.suppress(ForkctlError):
            remote.fetch(url, base[1])
        yield
    try:
        for depth in _DEPTHS:
            remote.deepen(url, [fork.upstream.commit, "HEAD"], depth)
            yield
    except ForkctlError as error:
        log.info(
            "Cannot search upstream's history for the files that the patch was made from. %s", error.message
        )
