"""Applies the diffs of a patch file to a git tree."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from forkctl.errors import CommandError
from forkctl.series import commits
from forkctl.series.commits import decode, encode
from forkctl.series.git import Git, is_disk_full
from forkctl.series.patches import hunks, paths
from forkctl.series.patches.diffs import FileDiff, Hunk, PatchError, quote
from forkctl.series.patches.hunks import MisfitError
from forkctl.series.patches.mail import Mail

_SUBMODULE = "160000"


class Blob(NamedTuple):
    mode: str
    id: str


class MissingFileError(MisfitError):
    """A wrong strip level shows as this."""


@dataclass(frozen=True)
class Result:
    tree: str
    guessed: tuple[Hunk, ...]


@dataclass(frozen=True)
class Change:
    """A patch's diffs with their paths in the tree, in groups that apply one after the other."""

    groups: tuple[tuple[FileDiff, ...], ...]
    mail: bool

    @classmethod
    def of(cls, git: Git, tree: str, patch: Mail, strip: int | None = None, reverse: bool = False) -> Self:
        if patch.fault:
            raise patch.fault
        groups = paths.locate(parts_of(patch, reverse), listing(git, tree), strip)
        return cls(tuple(map(tuple, groups)), patch.is_mail)

    def apply(self, git: Git, tree: str) -> Result:
        """Uses the index, so `git` is a scratch repository."""
        git.run("read-tree", tree)
        guessed: list[Hunk] = []
        for group in self.groups:
            present = listing(git, tree)
            _require_files(group, present)
            texts = read_texts(
                git, [present[d.old] for d in group if d.kind != "create" and d.binary is None]
            )
            written = []
            for diff in group:
                blob = None if diff.kind == "create" else present[diff.old]
                old = texts[blob.id] if blob and diff.binary is None else []
                original = blob.id.startswith(diff.ids[0]) if blob and diff.ids[0] else None
                new = hunks.apply(diff.old, old, diff.hunks, mail=self.mail, original=original)
                if diff.kind == "delete" and new.lines:
                    raise MisfitError(
                        diff.line, f"{diff.old} is to be deleted, but has lines that the patch lacks."
                    )
                guessed += new.guessed
                written.append(_for_git(diff, blob, old, new.lines))
            tree = _write(git, group, "".join(written))
        return Result(tree, tuple(guessed))


def parts_of(patch: Mail, reverse: bool) -> Sequence[Sequence[FileDiff]]:
    if not reverse:
        return patch.parts
    return [[diff.reversed() for diff in part[::-1]] for part in patch.parts[::-1]]


def listing(git: Git, tree: str) -> dict[str, Blob]:
    rows = (row.partition("\t") for row in git.fields("ls-tree", "-r", "-z", tree))
    return {decode(os.fsencode(name)): Blob(entry[:6], entry[-40:]) for entry, _, name in rows}


def read_texts(git: Git, blobs: Sequence[Blob]) -> dict[str, list[str]]:
    """The lines of each blob, by its id."""
    texts = {id: [f"Subproject commit {id}\n"] for mode, id in blobs if mode == _SUBMODULE}
    contents = commits.read_blobs(git, [id for _, id in blobs if id not in texts])
    return texts | {id: re.findall(r"[^\n]*\n|[^\n]+", decode(content)) for id, content in contents.items()}


def _require_files(group: Sequence[FileDiff], present: Mapping[str, Blob]) -> None:
    freed = {diff.old for diff in group if diff.kind in ("delete", "rename")}
    for diff in group:
        if diff.kind != "create" and diff.old not in present:
            raise MissingFileError(diff.line, f"there is no file {diff.old}.")
        if diff.kind in ("create", "rename", "copy") and diff.new in present and diff.new not in freed:
            if not diff.rewrite and diff.kind == "create":
                raise MisfitError(diff.line, f"{diff.new} is to be new, but exists already.")
            if diff.kind != "create":
                raise MisfitError(diff.line, f"{diff.old} is to become {diff.new}, which exists already.")
        if (
            diff.binary is not None
            and diff.kind != "create"
            and not present[diff.old].id.startswith(diff.ids[0])
        ):
            raise MisfitError(
                diff.line, f"the binary file {diff.old} is not the one that the patch was made from."
            )


def _for_git(diff: FileDiff, blob: Blob | None, old: list[str], new: list[str]) -> str:
    """A diff of the whole file, which leaves git nothing to search for. git still checks paths and modes."""
    source, target = quote(f"a/{diff.old}"), quote(f"b/{diff.new}")
    lines = [f"diff --git {source} {target}"]
    if not blob:
        lines.append(f"new file mode {diff.modes[1] or '100644'}")
    elif diff.kind == "delete":
        lines.append(f"deleted file mode {blob.mode}")
    else:
        mode = diff.modes[1] if diff.modes[1] not in ("", diff.modes[0]) else blob.mode
        lines += [f"old mode {blob.mode}", f"new mode {mode}"] if mode != blob.mode else []
        if diff.kind != "modify":
            lines += [f"{diff.kind} from {quote(diff.old)}", f"{diff.kind} to {quote(diff.new)}"]
    if diff.binary is not None:
        before, after = blob.id if blob else "0" * 40, "0" * 40 if diff.kind == "delete" else diff.ids[1]
        if len(after) < 40:
            cause = f"the diff says that {diff.new} differs, but not how."
            raise PatchError(
                diff.line, cause, "Make it again with `git diff --binary` or `git format-patch`."
            )
        lines.append(f"index {before}..{after}")
        lines += ["GIT binary patch", *diff.binary] if diff.binary else ["Binary files a and b differ"]
    elif old != new:
        lines.append(f"--- {source if blob else '/dev/null'}")
        lines.append(f"+++ {'/dev/null' if diff.kind == 'delete' else target}")
        lines.append(f"@@ -{min(1, len(old))},{len(old)} +{min(1, len(new))},{len(new)} @@")
        for line in (*(f"-{line}" for line in old), *(f"+{line}" for line in new)):
            lines += [line[:-1]] if line.endswith("\n") else [line, "\\ No newline at end of file"]
    return "".join(f"{line}\n" for line in lines) if len(lines) > 1 else ""


def _write(git: Git, group: Sequence[FileDiff], text: str) -> str:
    try:
        if text:
            git.run("apply", "--cached", "--whitespace=nowarn", input=encode(text))
    except CommandError as error:
        if error.returncode not in (1, 128) or is_disk_full(error.output):
            raise
        cause = re.sub(r"(?m)^(error|fatal): | (at|on) line \d+", "", error.output.strip()).replace(
            "\n", "; "
        )
        named = [diff for diff in group if diff.new in cause] or [d for d in group if d.binary] or group
        raise PatchError(named[0].line, f"git refuses this: {cause}") from None
    return git.text("write-tree")
