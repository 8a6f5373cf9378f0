"""Reads the changes to import, from commits or from a patch file, as pairs of trees for a three-way merge."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import PurePath

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series import commits
from forkctl.series.commits import Commit, Description
from forkctl.series.git import Git
from forkctl.series.patches import mail, origins, rejects
from forkctl.series.patches.diffs import PatchError
from forkctl.series.patches.hunks import MisfitError
from forkctl.series.patches.mail import Mail
from forkctl.series.patches.origins import Original
from forkctl.series.patches.patching import Change, listing, runs_backwards
from forkctl.series.patches.twins import TwinError
from forkctl.series.upstream.ranges import Range
from forkctl.storage import digest

log = logging.getLogger(__name__)

MAX_PATCHES = 250
_ADVICE = "Import the branch that it was made from, as URL#REF, or correct the patch."


@dataclass(frozen=True)
class Pick:
    """One change, which is to become one patch."""

    description: Description
    change: Original
    text: bytes = b""
    """The patch as it came, whose notes are kept."""


def of_commits(git: Git, found: Range, origin: str, *, squash: bool) -> list[Pick]:
    if not squash:
        _require_few(len(found.commits), origin)
    history = [commits.read(git, id) for id in found.commits]
    own = [commit for commit in history if len(commit.parents) == 1]
    picks = [
        Pick(
            _with_origin(c.description, f"{origin}, commit:{c.id}"), Original(git.tree(c.parents[0]), c.tree)
        )
        for c in ([] if squash else own)
    ]
    base = git.tree(found.base)
    if not squash and (own == history or _add_up(git, picks, base) == history[-1].tree):
        return picks
    if not squash:
        log.warning("A merge in %s has changes of its own, so its commits become one patch.", origin)
    about = _with_origin(_together(own or history), f"{origin}, commit:{history[-1].id}")
    return [Pick(about, Original(base, history[-1].tree))]


def of_file(
    fork: Fork, git: Git, tree: str, content: bytes, name: str, *, squash: bool, strip: int | None
) -> list[Pick]:
    """A pick for each mail in the file. `tree` is the fork's."""
    whole = mail.parse(content, name)
    try:
        if whole.fault:
            raise whole.fault
        backwards = runs_backwards(whole.parts, whole.logged, listing(git, tree), strip)
    except PatchError as error:
        raise InputError(f"{name}:{error.line}: {error.cause}", error.fix) from None
    if not whole.parts:
        raise InputError(f"{name} holds no diff.", "Write it with `git format-patch` or `git diff`.")
    pieces = [(content, 1)] if squash else mail.split(content)
    _require_few(len(pieces), name)
    picks, batch = [], f", file:{digest(whole.diff)}" if len(pieces) > 1 else ""  # shows what came together
    for text, first in pieces[::-1] if backwards else pieces:
        patch = mail.parse(text, name)
        try:
            original = _original(fork, git, tree, patch, strip, name)
        except PatchError as error:
            cause = f"{name}:{first + error.line - 1}: {error.cause}"
            raise ForkctlError(cause, error.fix or _ADVICE) from None
        about = patch.description
        if not about.origin:
            commit = "".join(re.findall(r"\AFrom (?!0{40})([0-9a-f]{40}) ", patch.head))
            about = _with_origin(
                about, PurePath(name).name + (f", commit:{commit}" if commit else "") + batch
            )
        picks.append(Pick(about, original, text))
        tree = _following(git, tree, original)
    return picks


def _original(fork: Fork, git: Git, tree: str, patch: Mail, strip: int | None, name: str) -> Original:
    change = Change.of(git, tree, patch, strip)
    try:
        result = change.apply(git, tree)
    except TwinError:
        if original := origins.find(git, tree, change, origins.gather(fork, patch, change, fetch=True)):
            return original
        raise
    except MisfitError:
        original = (
            _already_in(git, tree, patch, strip)
            or origins.find(git, tree, change, origins.gather(fork, patch, change, fetch=True))
            or _in_markers(git, tree, change, name)
        )
        if not original:
            raise
        return original
    search = origins.gather(fork, patch, change, fetch=result.has_twins)
    return origins.disputing(git, tree, change, result, search) or Original(tree, result.tree)


def _already_in(git: Git, tree: str, patch: Mail, strip: int | None) -> Original | None:
    """A deleted file, or deleted lines without context, can be put back in any tree, which proves nothing."""
    for diff in (diff for part in patch.parts for diff in part):
        if diff.kind == "delete" or not all(hunk.new for hunk in diff.hunks):
            return None
    try:
        undone = Change.of(git, tree, patch, strip, reverse=True).apply(git, tree)
    except PatchError:
        return None
    return Original(undone.tree, tree)


def _in_markers(git: Git, tree: str, change: Change, name: str) -> Original | None:
    if original := rejects.as_conflicts(git, tree, change):
        log.warning(
            "The files that %s was made from cannot be had. A hunk that does not fit is marked as a conflict "
            "where it most likely belongs.",
            name,
        )
    return original


def _following(git: Git, tree: str, original: Original) -> str:
    """The tree on which to try the next mail. After a conflict, that is the author's version of the files."""
    if original.before == tree:
        return original.after
    merge = original.onto(git, tree)
    if not merge.conflicts:
        return merge.tree
    files = listing(git, original.after)
    return git.edit_tree(
        tree, {path: files.get(path) for path in git.changes(original.before, original.after)}
    )


def _add_up(git: Git, picks: list[Pick], tree: str) -> str | None:
    for pick in picks:
        merge = pick.change.onto(git, tree)
        if merge.conflicts:
            return None
        tree = merge.tree
    return tree


def _together(history: list[Commit]) -> Description:
    """The first commit's description, with the messages and the authors of the others."""
    first, *later = (commit.description for commit in history)
    others = dict.fromkeys(f"{d.author} <{d.email}>" for d in later if d.email != first.email)
    credit = "\n".join(f"Co-authored-by: {author}" for author in others)
    paragraphs = (first.body, *(f"* {about.message}".strip() for about in later), credit)
    return replace(first, body="\n\n".join(filter(None, paragraphs)))


def _with_origin(about: Description, origin: str) -> Description:
    """The line joins the trailers, if the message ends with some."""
    has_trailers = re.fullmatch(r"([\w-]+: .*\n?)+", about.body.rpartition("\n\n")[2])
    gap = "\n" if has_trailers else "\n\n"
    return replace(about, body=f"{about.body}{gap}Origin: {origin}".lstrip("\n"))


def _require_few(count: int, source: str) -> None:
    if count > MAX_PATCHES:
        raise InputError(
            f"{source} has {count} commits, and one import makes at most {MAX_PATCHES} patches.",
            "Name a shorter range, or make one patch of them with --squash.",
        )
