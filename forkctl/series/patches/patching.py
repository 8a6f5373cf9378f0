"""Applies a patch file to a git tree with `git apply`, once its paths are known and its lines are accounted for."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from forkctl.errors import CommandError
from forkctl.series import commits
from forkctl.series.commits import decode, encode
from forkctl.series.git import Git, is_disk_full
from forkctl.series.patches import hunks, paths, twins
from forkctl.series.patches.diffs import FileDiff, Hunk, Parts, PatchError
from forkctl.series.patches.hunks import MisfitError
from forkctl.series.patches.mail import Mail

_SUBMODULE = "160000"


class Blob(NamedTuple):
    mode: str
    id: str


class Result(NamedTuple):
    tree: str
    changed: bool
    """Whether an `index` line names another file than the one that was patched."""
    has_twins: bool
    """Whether a hunk fits in several places."""


@dataclass(frozen=True)
class Change:
    """A patch's diffs with their paths in the tree, in groups that apply one after the other."""

    groups: Parts
    mail: bool
    """A mail's hunks go where `git am` puts them, and a plain diff's where GNU patch does."""
    written: Parts
    """With the names that the patch has."""

    @classmethod
    def of(cls, git: Git, tree: str, patch: Mail, strip: int | None = None, reverse: bool = False) -> Self:
        if patch.fault:
            raise patch.fault
        files = listing(git, tree)
        parts = [[diff.reversed() for diff in part[::-1]] if reverse else part for part in patch.parts]
        parts = parts[::-1] if runs_backwards(parts, patch.logged, files, strip, reverse) else parts
        return cls(paths.locate(parts, files, strip), patch.is_mail, parts)

    def apply(self, git: Git, tree: str, *, nearest: bool = False) -> Result:
        """Uses the index, so `git` is a scratch repository. `nearest` takes the nearest of several places."""
        git.run("read-tree", tree)
        any_changed = has_twins = False
        for group in self.groups:
            present = listing(git, tree)
            sources = [diff for diff in group if diff.kind != "create"]
            for diff in (diff for diff in sources if diff.old not in present):
                fix = paths.better_level(self.written[0], present, diff.line)
                raise MisfitError(diff.line, f"there is no file {diff.old}.", fix)
            texts = read_texts(git, {diff.old: present[diff.old] for diff in sources if diff.hunks})
            text, options = "", set()
            for diff in group:
                blob = None if diff.kind == "create" else present[diff.old]
                lines, todo = texts.get(diff.old, []) if blob else [], list(diff.hunks)
                original = bool(blob and diff.ids[0] and blob.id.startswith(diff.ids[0]))
                changed = bool(blob and diff.ids[0] and not original)
                settled = (
                    {} if nearest else twins.settle(diff.old, lines, todo, mail=self.mail, original=original)
                )
                any_changed, has_twins = any_changed or changed, has_twins or bool(settled)
                bare = [hunk for hunk in todo if hunk.context == (0, 0) and hunk.old != lines]
                if not self.mail or (bare and original):
                    todo = hunks.place(diff.old, lines, todo, settled, changed=changed)
                    options.add("--unidiff-zero")
                else:
                    todo = _for_git(diff, lines, bare, settled)
                text += _header(diff, blob) + "".join(map(str, todo))
            try:
                if text:
                    git.run("apply", "--cached", "--whitespace=nowarn", *options, input=encode(text))
            except CommandError as failure:
                raise _refusal(failure, group, texts) from None
            tree = git.text("write-tree")
        return Result(tree, any_changed, has_twins)


def runs_backwards(
    parts: Parts, logged: Sequence[int], files: Mapping[str, Blob], strip: int | None, reverse: bool = False
) -> bool:
    """`git log` writes the newest commit first, unless it is told otherwise. `logged` are those commits' times."""
    if not 1 < len(logged) == len(parts):
        return reverse
    forwards, backwards = (paths.locate(order, files, strip) for order in (parts, parts[::-1]))
    rising, falling = (list(logged) == sorted(logged, reverse=way) for way in (False, True))
    # A commit and its revert follow each other either way round, and the tree may be the one between them.
    (links, starts), (other_links, other_starts) = _breaks(forwards, files), _breaks(backwards, files)
    if against := links - other_links or (falling - rising) * (-1 if reverse else 1) or starts - other_starts:
        return against > 0
    touched = [name for group in forwards for name in {name for d in group for name in (d.old, d.new)}]
    if len(set(touched)) < len(touched):
        cause = "nothing shows whether these commits are oldest or newest first."
        raise PatchError(parts[1][0].line, cause, "Write them with `git format-patch --stdout`.")
    return not reverse


def _breaks(groups: Parts, present: Mapping[str, Blob]) -> tuple[int, int]:
    """How many diffs start from another file than an earlier one left, and than the tree has."""
    files, touched, count = dict(present), set(), Counter[bool]()
    for diff in (diff for group in groups for diff in group):
        mode, id = files.get(diff.old) or ("", "")
        agrees = id and id.startswith(diff.ids[0][: len(id)]) and diff.modes[0] in ("", mode)
        count[diff.old in touched] += bool(id) if diff.kind == "create" else not agrees
        touched |= {diff.old, diff.new}
        if diff.kind in ("delete", "rename"):
            files.pop(diff.old, None)
        if diff.kind != "delete":
            files[diff.new] = Blob(diff.modes[1] or mode, diff.ids[1] or id)
    return count[True], count[False]


def listing(git: Git, tree: str) -> dict[str, Blob]:
    rows = (row.partition("\t") for row in git.fields("ls-tree", "-r", "-z", tree))
    return {decode(os.fsencode(name)): Blob(entry[:6], entry[-40:]) for entry, _, name in rows}


def read_texts(git: Git, blobs: Mapping[str, Blob]) -> dict[str, list[str]]:
    """The lines of each file."""
    contents = commits.read_blobs(git, [id for mode, id in blobs.values() if mode != _SUBMODULE])
    texts = {
        path: decode(contents.get(id, f"Subproject commit {id}\n".encode()))
        for path, (_, id) in blobs.items()
    }
    return {path: re.findall(r"[^\n]*\n|[^\n]+", text) for path, text in texts.items()}


def _for_git(
    diff: FileDiff, lines: list[str], bare: Sequence[Hunk], settled: Mapping[Hunk, int]
) -> list[Hunk]:
    """A mail's hunks, each numbered so that git finds its place first.

    `git am` would put a hunk that has no context at the end of the file.
    """
    found = {hunk: hunks.places(lines, hunk.old) for hunk in diff.hunks}
    for hunk in diff.hunks:
        if not found[hunk]:
            raise hunks.misfit(diff.old, lines, hunk)
        if hunk in bare and hunk.start + len(hunk.old) != len(lines):
            raise hunks.no_context(diff.old, hunk)
    starts = {hunk: found[hunk][-1] for hunk in diff.hunks} | dict(settled)
    numbered = list(diff.hunks)
    for index, hunk in enumerate(diff.hunks):
        if hunk in settled:
            above = (other for other in diff.hunks[:index] if starts[other] < starts[hunk])
            shift = sum(len(other.new) - len(other.old) for other in above)
            numbered[index] = replace(hunk, new_start=starts[hunk] + shift)
    return numbered


def _header(diff: FileDiff, blob: Blob | None) -> str:
    """Git's own -p would strip the names of a rename as well, and knows of one level for a whole file."""
    old, new, source, target = (
        '"' + re.sub(r'["\\\0-\x1f]', lambda match: f"\\{ord(match[0]):03o}", name) + '"'
        for name in (diff.old, diff.new, f"a/{diff.old}", f"b/{diff.new}")
    )
    lines = [f"diff --git {source} {target}"]
    if not blob:
        lines.append(f"new file mode {diff.modes[1] or '100644'}")
    elif diff.kind == "delete":
        lines.append(f"deleted file mode {blob.mode}")
    elif diff.modes[1] not in ("", diff.modes[0]):
        lines += [f"old mode {diff.modes[0] or blob.mode}", f"new mode {diff.modes[1]}"]
    if diff.kind in ("rename", "copy"):
        lines += [f"{diff.kind} from {old}", f"{diff.kind} to {new}"]
    if diff.binary is not None:
        before, after = blob.id if blob else "0" * 40, "0" * 40 if diff.kind == "delete" else diff.ids[1]
        if blob and not before.startswith(diff.ids[0]):
            raise MisfitError(
                diff.line, f"the binary file {diff.old} is not the one that the patch was made from."
            )
        if len(after) < 40:
            cause = f"the diff says that {diff.new} differs, but not how."
            raise PatchError(
                diff.line, cause, "Make it again with `git diff --binary` or `git format-patch`."
            )
        lines.append(f"index {before}..{after}")
        lines.append("GIT binary patch" if diff.binary else "Binary files a and b differ")
        lines += [block.rstrip() + "\n" for block in diff.binary]
    elif diff.hunks:
        lines += [
            f"--- {source if blob else '/dev/null'}",
            f"+++ {'/dev/null' if diff.kind == 'delete' else target}",
        ]
    return "".join(f"{line}\n" for line in lines) if len(lines) > 1 else ""


def _refusal(failure: CommandError, group: Sequence[FileDiff], texts: Mapping[str, list[str]]) -> Exception:
    """Git exits with 1 if a patch does not fit, and with 128 if it is malformed."""
    if failure.returncode not in (1, 128) or is_disk_full(failure.output):
        return failure
    for diff in group:
        for hunk in diff.hunks:
            if f"failed: {diff.old}:{hunk.start + bool(hunk.old)}\n" in failure.output:
                return hunks.misfit(diff.old, texts.get(diff.old, []), hunk)
        if f" {diff.new}: already exists" in failure.output:
            return MisfitError(diff.line, f"{diff.new} is to be new, but exists already.")
    cause = re.sub(r"(?m)^(error|fatal): | (at|on) line \d+", "", failure.output.strip()).replace("\n", "; ")
    named = [diff for diff in group if diff.new in cause] or [d for d in group if d.binary] or group
    kind = MisfitError if failure.returncode == 1 else PatchError
    return kind(named[0].line, f"git refuses this: {cause}")
