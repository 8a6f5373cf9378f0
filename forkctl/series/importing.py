"""Adds a branch, a range, a pull request or a patch file to the series, in place of any earlier version."""

import logging
import os
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.series import commits, reimport, sequence
from forkctl.series.checkout.state import Rebase
from forkctl.series.commits import Commit
from forkctl.series.git import Git, borrowing
from forkctl.series.patches import folders, mail, naming, picks
from forkctl.series.patches.picks import Pick
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry, tip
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
            squash = True
        fetching.fetch_pin(fork)
        with borrowing(store.repository(), ready.checkout.git) as git:
            series = {entry.name: commits.read(git, entry.commit) for entry in state.entries}
            if content is None:
                origin, own = _range(ready, source)
                earlier = reimport.of_ref(fork, series, origin, own)
                found = picks.of_commits(git, own, origin, squash=squash)
            else:
                earlier = reimport.of_file(git, series, content, source)
                tree = commits.read(git, series[earlier[0]].parents[0] if earlier else state.head).tree
                found = picks.of_file(fork, git, tree, content, source, squash=squash, strip=strip)
            place, alone = [*series].index(earlier[0]) if earlier else len(series), len(earlier) == 1
            while earlier and found and reimport.is_unchanged(git, series[earlier[0]], found[0]):
                log.info("%s is as it was imported before.", earlier[0])
                place, found = [*series].index(earlier.pop(0)) + 1, found[1:]
            replaced = {old: series[old] for old in earlier}
            taken -= {*replaced, *(old.removesuffix(".patch") for old in replaced)}
            wanted = _checked(name, taken) if name and found else unlisted
            names = _names(found, wanted, taken, replaced)
            done, rest = state.entries[:place], state.entries[place:]
            todo = [
                Entry(n, _commit(git, pick, tip(state.base, done)))
                for n, pick in zip(names, found, strict=True)
            ]
            folds = {}
            for old, commit in replaced.items() if content is None else ():
                if change := reimport.edits(git, commit, own.base, alone=alone):
                    about = replace(commit.description, subject=f"Edits to {Path(old).stem}", body="")
                    label = naming.new_name(about.subject, [*taken, *dict(todo)])
                    todo.append(Entry(label, change.commit(git, state.base, about)))
                    folds[label] = names[-1] if names else ""
                    log.info("Your edits to %s are merged into the new version.", old)
            made = [revision for _, commit in todo for revision in (commit, f"{commit}^")]
            commits.copy(git, ready.checkout.git, state.base, made)
        if replaced:
            ready.checkout.keep(series[earlier[-1]].id, f"the earlier import, {', '.join(replaced)},")
        todo += [entry for entry in rest if entry.name not in replaced]
        texts = {n: commits.decode(pick.text) for n, pick in zip(names, found, strict=True) if pick.text}
        pin, shown = fork.upstream.model_dump(), remote.public(source)
        return ready.run(
            Rebase(shown, pin, done, tuple(todo), resolved=False, command="import", texts=texts, folds=folds)
        )


def _whole(fork: Fork, path: Path) -> bytes:
    """A patch of this fork's or another's comes with its folder."""
    patch = PatchFile(path.name, path, path.read_bytes())
    if name := _name_in_patches(fork, path):
        patch = PatchFile.read(fork, name)
    elif mail.has_folder(patch.content):
        patch = replace(patch, files=folders.read(path.with_suffix("")))
    return patch.whole()


def _range(ready: Ready, source: str) -> tuple[str, ranges.Range]:
    """The origin as a patch names it, and its commits."""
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
        url = remote.of(fork)
        origin = f"{remote.public(fork.upstream.url)}#{ref}"
    return origin, ranges.find(fork, url, ref)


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


def _names(
    found: Sequence[Pick], name: str | None, taken: Collection[str], replaced: Mapping[str, Commit]
) -> list[str]:
    """A new version of a patch keeps its name, which profiles and matrices may use."""
    if name and len(found) > 1:
        raise InputError(f"--name is for one patch, and this makes {len(found)}.", "Add --squash.")
    if len(found) == len(replaced) == 1:
        name = name or next(iter(replaced))
    known = {commit.description.subject: old for old, commit in replaced.items()}
    names: list[str] = []
    for subject in (pick.description.subject for pick in found):
        if not subject or subject.startswith(commits.UNSQUASHED):
            problem = f"`{subject}` is still to be squashed" if subject else "A commit has no message"
            raise InputError(f"{problem}, so it cannot be a patch.", "Add --squash, or name a shorter range.")
        names.append(
            name or known.pop(subject, None) or naming.new_name(subject, [*taken, *names, *replaced])
        )
    return names


def _commit(git: Git, pick: Pick, onto: str) -> str:
    """The change as a commit that needs none of its own history. A quoted mail in its message is indented."""
    about = pick.description
    commit = pick.change.commit(git, onto, about)
    if mail.parse(mail.render(git, commits.read(git, commit)), "").description.body == about.body:
        return commit
    body = re.sub(r"(?m)^ {4}(Origin: .*)\Z", r"\1", textwrap.indent(about.body, "    "))
    return pick.change.commit(git, onto, replace(about, body=body))
