"""Turns patch files into commits on the pin, in the store, where a failure leaves nothing to clean up."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from forkctl.errors import CommandError, ForkctlError, InputError
from forkctl.series import commits, mail, store
from forkctl.series.git import Git, is_disk_full, scratch
from forkctl.series.patches import PatchFile, fingerprint
from forkctl.storage import write_atomically


class Entry(NamedTuple):
    """A patch file's name, and its commit."""

    name: str
    commit: str


class DoesNotApplyError(ForkctlError):
    """The message is git's."""


def tip(base: str, entries: Sequence[Entry]) -> str:
    return entries[-1].commit if entries else base


def apply_diff(git: Git, parent: str, diff: bytes) -> str:
    """The tree that a diff makes of `parent`. Uses the index, so `git` is a scratch repository."""
    git.run("read-tree", parent)
    complaints = []
    for strip in ("-p1", "-p0"):  # a plain diff may lack a/ and b/
        try:
            git.run("apply", "--cached", "--whitespace=nowarn", strip, input=diff)
        except CommandError as error:
            if error.returncode not in (1, 128) or is_disk_full(error.output):
                raise
            complaints.append(error.output.strip().replace("error: ", "  "))
            if b"\n+++ b/" in diff or diff.startswith(b"diff --git a/"):
                break
        else:
            return git.text("write-tree")
    raise DoesNotApplyError(complaints[0])


def build(base: str, patches: Sequence[PatchFile], *, fix: str | None = None) -> tuple[Entry, ...]:
    """One commit for each patch, on top of `base`, which the store must hold."""
    memo = store.repository().git_dir / "stacks-1" / fingerprint(base, patches)
    if memo.exists():
        return tuple(Entry(*item) for item in json.loads(memo.read_text()))
    entries: list[Entry] = []
    with scratch(store.repository().objects) as git:
        for patch in patches:
            entries.append(Entry(patch.name, _commit(git, base, tip(base, entries), patch, fix)))
    memo.parent.mkdir(exist_ok=True)
    write_atomically(memo, json.dumps(entries))
    return tuple(entries)


def _commit(git: Git, base: str, parent: str, patch: PatchFile, fix: str | None) -> str:
    content = mail.parse(patch.content, patch.name)
    if not content.diff:
        raise InputError(
            f"patches/{patch.name} holds no diff.",
            "Write it with `git format-patch` or `git diff`, or take it out of patches/series.",
        )
    try:
        tree = apply_diff(git, parent, content.diff)
    except DoesNotApplyError as error:
        raise ForkctlError(
            f"patches/{patch.name} does not apply to upstream {base[:9]}:\n{error.message}",
            fix
            or "To move the pin, restore fork.yaml and run `forkctl rebase REF`. For a patch made elsewhere, "
            "unlist it, apply it in llama.cpp/ with `git apply --reject`, commit and `forkctl export`.",
        ) from None
    if tree == git.resolve(f"{parent}^{{tree}}"):
        raise InputError(f"patches/{patch.name} changes nothing.", "Take it out of patches/series.")
    return commits.write(git, tree, parent, content.description)
