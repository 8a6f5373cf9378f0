"""Tells which imported patches the pin has by now, from what the store and the checkout already hold."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from forkctl.fork import Fork
from forkctl.series import three_way
from forkctl.series.git import Git, borrowing
from forkctl.series.patches import mail, origins
from forkctl.series.patches.diffs import PatchError
from forkctl.series.patches.patching import Change
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.upstream import remote, store


def in_pin(fork: Fork, series: Sequence[PatchFile], applied_on: str | None) -> dict[str, str]:
    """The evidence for each such patch, by name. `applied_on` is the pin that the checkout was made from."""
    imported = {patch: origin for patch in series if (origin := patch.mail.description.origin)}
    if not imported or not store.holds(fork.upstream.commit):
        return {}
    found = dict(_by_history(fork, imported))
    if applied_on != fork.upstream.commit:
        with borrowing(store.repository(), Git(fork.checkout / ".git")) as git:
            # One that only takes back an earlier patch of the fork's seems to be in every pin.
            always = set(_by_content(git, applied_on, [*imported])) if applied_on else set()
            now = set(_by_content(git, fork.upstream.commit, [*imported]))
        found |= dict.fromkeys(now - always, "the pin has this change")
    return found


def _by_content(git: Git, commit: str, patches: Sequence[PatchFile]) -> Iterator[str]:
    """Takes them out last first, since a later patch may have changed what an earlier one added."""
    tree = git.tree(commit)
    for patch in reversed(patches):
        with contextlib.suppress(PatchError):
            if without := _undone(git, tree, patch):
                tree = without
                yield patch.name


def _by_history(fork: Fork, imported: dict[PatchFile, str]) -> Iterator[tuple[str, str]]:
    """Upstream squashes a pull request into one commit, whose subject ends with its number."""
    log = store.repository().text("log", "--format=%H %s", fork.upstream.commit, "--")
    upstream = re.escape(remote.public(fork.upstream.url).removesuffix(".git"))
    for patch, origin in imported.items():
        commit = re.search(r"commit:([0-9a-f]{40})", origin)
        pull = re.match(rf"{upstream}(?:\.git)?#(?:refs/)?pull/(\d+)/", origin)
        if commit and re.search(rf"(?m)^{commit[1]} ", log):
            yield patch.name, f"the pin descends from its commit, {commit[1][:9]}"
        elif pull and (merged := re.search(rf"(?m)^(\w{{9}}).*\(#{pull[1]}\)$", log)):
            yield patch.name, f"upstream merged its pull request as {merged[1]}"


def _undone(git: Git, tree: str, patch: PatchFile) -> str | None:
    """The tree without the patch's change, if it has all of it."""
    content = mail.parse(patch.whole(), patch.name)
    original = origins.recover(git, tree, Change.of(git, tree, content, patch.strip, patch.reverse))
    if not original:
        return Change.of(git, tree, content, patch.strip, not patch.reverse).apply(git, tree).tree
    if original.onto(git, tree) != three_way.Merge(tree):
        return None
    back = origins.Original(original.after, original.before).onto(git, tree)
    return tree if back.conflicts else back.tree
