"""Writes the checkout's commits back to patches/."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.errors import ForkctlError
from forkctl.fork import FOLDERS_FORMAT, Fork
from forkctl.series import apply, commits
from forkctl.series.checkout import journal
from forkctl.series.checkout.branches import BRANCH, UPSTREAM_BRANCH
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import State
from forkctl.series.commits import Commit
from forkctl.series.git import Git, scratch
from forkctl.series.patches import folders, mail, naming, quilt, stack
from forkctl.series.patches.folders import NewFile
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.upstream import pin

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    changes: Mapping[str, str]
    """For each file in patches/ that differs: `added`, `updated` or `removed`."""
    uncommitted: tuple[str, ...]
    """Changed files that are in no commit, and so in no patch."""


def export(fork: Fork, *, check: bool = False, anew: bool = False) -> Exported:
    """With `check`, only tell what would change. With `anew`, unchanged patches are written again too."""
    with journal.exclusive(fork) as fork:
        series = quilt.load(fork)
        checkout = Checkout(fork.checkout)
        state = checkout.state() or apply.synchronize(fork, series)
        apply.require_no_rebase(state)
        checkout.require_idle()
        if state.fingerprint != quilt.fingerprint(fork.upstream.commit, series):
            raise ForkctlError(
                "fork.yaml or patches/ has changed since it was applied, and an export would undo that.",
                "Run `forkctl apply` first.",
            )
        state = apply.synchronize(fork, series)
        history = exportable(checkout, state.base)
        with scratch(checkout.git.objects) as git:
            old = {entry.name: commits.read(git, entry.commit) for entry in state.entries}
            taken = [*old, *(path.name for path in fork.patches_dir.glob("*"))]
            names = naming.assign(git, old, history, taken)
            _require_whole(checkout, [name for name in old if name not in names])
            files_of = {patch.name: patch for patch in series}
            new = []
            for name, commit in zip(names, history, strict=True):
                patch = files_of.get(name) or PatchFile.of(fork, name, b"")
                kept = name in old and not anew and reproduces(git, patch, commit, old[name])
                new.append(patch if kept else rewrite(git, commit, patch))
        files = changed_files(fork, series, new)
        changes = describe(files, fork.patches_dir)
        entries = tuple(stack.Entry(name, commit.id) for name, commit in zip(names, history, strict=True))
        if not check and (files or entries != state.entries):
            if not checkout.branch():
                checkout.rescue(checkout.head())
            journal.commit(
                fork,
                State(state.base, entries, quilt.fingerprint(state.base, new)),
                files | raised_format(fork, new),
            )
        return Exported(changes, tuple(checkout.uncommitted(untracked=True)))


def changed_files(
    fork: Fork, old: Sequence[PatchFile], new: Sequence[PatchFile]
) -> dict[Path, bytes | NewFile | None]:
    """What to write, or delete, to turn one series into the other."""
    texts = {patch.name: patch.content for patch in old}
    files: dict[Path, bytes | NewFile | None] = {}
    for patch in (patch for patch in new if patch not in old):
        if patch.content != texts.get(patch.name):
            files[patch.path] = patch.content
        files |= _folder_changes(patch)
    names = [patch.name for patch in new]
    before = {patch.name: patch.options for patch in old}
    options = {patch.name: patch.options for patch in new if patch.options != before.get(patch.name, "")}
    if options or names != list(before):
        files[quilt.series_file(fork)] = quilt.relist(fork, names, options)
    for patch in (patch for patch in old if patch.name not in names):
        files |= {patch.path: None} | _folder_changes(replace(patch, files=()))
    return files


def _folder_changes(patch: PatchFile) -> dict[Path, NewFile | None]:
    if not patch.folder:
        return {}
    present = set(folders.read(patch.folder))
    if not (patch.path.exists() or present <= set(patch.files)):
        raise ForkctlError(
            f"{patch.folder} has files that are not those of the new {patch.name}.", "Move that folder away."
        )
    gone = {patch.folder / file.path: None for file in sorted(present - set(patch.files))}
    return gone | {patch.folder / file.path: file for file in patch.files if file not in present}


def raised_format(fork: Fork, series: Sequence[PatchFile], text: bytes | None = None) -> dict[Path, bytes]:
    """fork.yaml, or the `text` that it is to have, if it must now keep out a forkctl that overlooks folders."""
    if fork.format >= FOLDERS_FORMAT or not any(patch.files for patch in series):
        return {}
    log.info("fork.yaml now has format %d, because a patch keeps its new files in a folder.", FOLDERS_FORMAT)
    return {fork.file: pin.allow_folders(text or fork.file.read_bytes())}


def describe(files: journal.Files, folder: Path) -> dict[str, str]:
    """What writing each would do, by its name in `folder`."""
    return {
        path.relative_to(folder).as_posix(): (
            "removed" if content is None else "updated" if path.exists() else "added"
        )
        for path, content in files.items()
    }


def rewrite(git: Git, commit: Commit, old: PatchFile) -> PatchFile:
    """The patch file for a commit, proven to give that commit back. It keeps what it can of the old one's text."""
    text = old.mail if old.content else None
    if text and old.reverse:
        text = replace(text, notes=f"{text.notes}This is the reverse of the patch described above.\n\n")
    edits, files = folders.split(git, commit) if old.folder else (None, ())
    contents = (
        [mail.refresh(git, commit, text, edits)] if text and text.description == commit.description else []
    )
    for content in (*contents, mail.render(git, commit, text, edits)):
        for strip in (None, 1):  # a new folder named llama.cpp would otherwise read as a prefix
            patch = replace(old, content=content, strip=strip, reverse=False, files=files)
            if reproduces(git, patch, commit):
                return patch
    raise ForkctlError(
        f"Commit {commit} would not come back the same from a patch file: its message or author reads "
        "as part of a mail, such as a quoted patch or a first line that starts with `From:`.",
        "Reword it with `git rebase -i`; indenting the quoted lines is enough.",
    )


def reproduces(git: Git, patch: PatchFile, commit: Commit, applied: Commit | None = None) -> bool:
    """`applied` is the commit that was made from the file, perhaps by a forkctl that read its header otherwise."""
    described = patch.mail.description, applied and applied.description
    return commit.description in described and stack.gives(git, patch, commit.parents[0], commit.tree)


def _require_whole(checkout: Checkout, removed: Sequence[str]) -> None:
    """Looking at an earlier patch, or at another branch, is not a wish to delete the rest."""
    branch = checkout.branch()
    if removed and branch != BRANCH and checkout.git.resolve(BRANCH) not in (None, checkout.head()):
        where = f"on the branch `{branch.removeprefix('refs/heads/')}`" if branch else "on no branch"
        raise ForkctlError(
            f"llama.cpp/ is {where}, and an export from there would delete {', '.join(removed)}.",
            "Run `git switch fork` there. To make this commit the end of the series, run `git switch -C fork`.",
        )


def exportable(checkout: Checkout, base: str) -> list[Commit]:
    """The commits on top of the pin, if each can be a patch."""
    git = checkout.git
    if checkout.branch() == UPSTREAM_BRANCH:
        raise ForkctlError(
            "llama.cpp/ is on the branch `upstream`, which marks the pin.", "Run `git switch fork` there."
        )
    if not git.is_ancestor(base, "HEAD"):
        raise ForkctlError(
            f"HEAD of llama.cpp/ does not descend from the pinned commit, {base[:9]}.",
            "Go back to the branch `fork`. To move the pin, use `forkctl rebase REF`.",
        )
    history = commits.since(git, base, "HEAD")
    require_exportable(git, history, "upstream", "export again")
    return history


def require_exportable(git: Git, history: Sequence[Commit], base: str, then: str) -> None:
    """Refuses a commit that cannot be a patch. `base` names the commit below them, for the advice."""
    for commit in history:
        subject = commit.description.subject
        if len(commit.parents) > 1:
            problem, fix = "is a merge", "git rebase --force-rebase"
        elif subject.startswith(commits.UNSQUASHED):
            problem, fix = "is still to be squashed", "git rebase -i --autosquash"
        elif commit.tree == git.tree(commit.parents[0]):
            problem, fix = "is empty", "git rebase --force-rebase --no-keep-empty"
        elif not subject:
            problem, fix = "has no message", "git rebase -i"
        else:
            continue
        raise ForkctlError(f"Commit {commit} {problem}.", f"Run `{fix} {base}` in llama.cpp/, then {then}.")
