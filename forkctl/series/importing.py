"""Adds a branch, a range, a pull request or a patch file to the end of the series."""

import logging
import os
import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.series import commits, sequence
from forkctl.series.checkout.state import Rebase
from forkctl.series.git import Git, borrowing
from forkctl.series.patches import folders, mail, naming, picks
from forkctl.series.patches.picks import Pick
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.sequence import Ready, Rebased
from forkctl.series.upstream import fetching, ranges, remote, store

log = logging.getLogger(__name__)

_PULL_PAGE = re.compile(r"^(https?://[^#]+)/pull/(\d+)(/files|/commits|/|\.patch|\.diff)?$")
_NOT_A_REF = re.compile(r"^([/~]|\.\.?/)|:|\.(patch|diff|mbox)$")


def start(
    fork: Fork,
    source: str,
    *,
    name: str | None = None,
    squash: bool = False,
    strip: int | None = None,
    content: bytes | None = None,
) -> Rebased:
    """`content` is the patch, if `source` only names where it came from. A path is from the current folder."""
    if content is None and os.path.exists(source) and not os.path.isdir(source):  # noqa: PTH110, PTH112 (a long name)
        content = _whole(fork, Path(source))
    elif content is None and strip is not None:
        raise InputError(f"-p is for a patch file, and there is no file {source}.", "Check the path.")
    if content and mail.has_folder(content):
        raise InputError(
            f"{source} is only a part of its patch, and the folder with the files that it adds is not beside it.",
            "Import the file from its place in patches/, or take the whole patch from a release.",
        )
    with sequence.prepare(fork, warn=False) as ready:
        fork, state = ready.fork, ready.state
        taken = {entry.name for entry in state.entries} | {path.name for path in fork.patches_dir.glob("*")}
        unlisted = None if content is None else _name_in_patches(fork, Path(source))
        if unlisted in dict(state.entries):
            raise InputError(f"patches/{unlisted} is in the series already.", "Name another patch.")
        if unlisted and not name:
            name, squash, taken = unlisted, True, taken - {unlisted}
        elif name:
            name = _checked(name, taken)
        fetching.fetch_pin(fork)
        with borrowing(store.repository(), ready.checkout.git) as git:
            if content is None:
                found = _of_ref(ready, git, source, squash)
            else:
                tree = commits.read(git, state.head).tree
                found = picks.of_file(fork, git, tree, content, source, squash=squash, strip=strip)
            names = _names(found, name, taken)
            todo = [Entry(n, _commit(git, pick, state.head)) for n, pick in zip(names, found, strict=True)]
            made = [revision for _, commit in todo for revision in (commit, f"{commit}^")]
            commits.copy(git, ready.checkout.git, state.base, made)
        texts = {n: commits.decode(pick.text) for n, pick in zip(names, found, strict=True) if pick.text}
        pin, shown = fork.upstream.model_dump(), remote.public(source)
        return ready.run(
            Rebase(shown, pin, state.entries, tuple(todo), resolved=False, command="import", texts=texts)
        )


def _whole(fork: Fork, path: Path) -> bytes:
    """A patch of this fork's or another's comes with its folder."""
    patch = PatchFile(path.name, path, path.read_bytes())
    if name := _name_in_patches(fork, path):
        patch = PatchFile.read(fork, name)
    elif mail.has_folder(patch.content):
        patch = replace(patch, files=folders.read(path.with_suffix("")))
    return patch.whole()


def _of_ref(ready: Ready, git: Git, source: str, squash: bool) -> list[Pick]:
    fork = ready.fork
    source = _PULL_PAGE.sub(r"\1#pull/\2/head", source)
    where, mark, ref = source.rpartition("#")
    if not mark and _NOT_A_REF.search(source):
        raise InputError(
            f"`{remote.public(source)}` is neither a file here nor a ref.",
            "Name a patch file, a branch, A..B or pull/N/head. A ref of another repository is URL#REF.",
        )
    if mark and not where:
        raise InputError(
            f"`{source}` names no repository.", "Write URL#REF, or pull/N/head for a pull request."
        )
    if where:
        url = remote.locate(where, Path.cwd())
        origin = f"{remote.public(url)}#{ref}"
    elif ready.checkout.git.resolve(f"refs/heads/{ref}") and ".." not in ref:
        log.info("Taking the branch %s of llama.cpp/.", ref)
        url, origin, ref = str(fork.checkout), f"llama.cpp#{ref}", f"HEAD..heads/{ref}"
    else:
        url = remote.locate(fork.upstream.url, fork.root)
        origin = f"{remote.public(fork.upstream.url)}#{ref}"
    found = picks.of_commits(git, ranges.find(fork, url, ref), origin, squash=squash)
    if squash:
        return found
    # A pull request is imported again when it has grown.
    known = [commits.read(git, entry.commit).description for entry in ready.state.entries]
    if again := [pick for pick in found if pick.description in known]:
        log.info("Left out %d of the %d commits, which were imported before.", len(again), len(found))
    return [pick for pick in found if pick not in again]


def _name_in_patches(fork: Fork, path: Path) -> str | None:
    """An unlisted file in patches/ keeps its name, and is brought up to date in place."""
    folder, path = fork.patches_dir.resolve(), path.parent.resolve() / path.name
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) and path.is_file() else None


def _checked(name: str, taken: Collection[str]) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"`{name}` cannot be a patch's name.", "Use up to 100 letters, digits and dashes.")
    name = name if name.endswith((".patch", ".diff")) else f"{name}.patch"
    if name.lower() in {other.lower() for other in taken}:
        raise InputError(f"patches/{name} exists already.", "Choose another name.")
    return name


def _names(found: Sequence[Pick], name: str | None, taken: Collection[str]) -> list[str]:
    if name and len(found) > 1:
        raise InputError(f"--name is for one patch, and this makes {len(found)}.", "Add --squash.")
    names: list[str] = []
    for subject in (pick.description.subject for pick in found):
        if not subject or subject.startswith(commits.UNSQUASHED):
            problem = f"`{subject}` is still to be squashed" if subject else "A commit has no message"
            raise InputError(f"{problem}, so it cannot be a patch.", "Add --squash, or name a shorter range.")
        names.append(name or naming.new_name(subject, [*taken, *names]))
    return names


def _commit(git: Git, pick: Pick, onto: str) -> str:
    """The change as a commit that needs none of its own history. A quoted mail in its message is indented."""
    about = pick.description
    parent = commits.write(git, pick.before, onto, about)
    commit = commits.write(git, pick.after, parent, about)
    if mail.parse(mail.render(git, commits.read(git, commit)), "").description.body == about.body:
        return commit
    body = re.sub(r"(?m)^ {4}(Origin: .*)\Z", r"\1", textwrap.indent(about.body, "    "))
    return commits.write(git, pick.after, parent, replace(about, body=body))
