"""Merges a list of patches one by one, and stops at a conflict. rebase, import and upgrade all work this way.

The fork's files change only at the very end.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork, Upstream
from forkctl.series import apply, commits, export, resolution
from forkctl.series.checkout import journal, move
from forkctl.series.checkout.branches import BRANCH
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import Rebase, State
from forkctl.series.commits import Commit
from forkctl.series.git import Git, scratch
from forkctl.series.patches import folders, mail, merge, quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.three_way import Merge
from forkctl.series.upstream import pin

log = logging.getLogger(__name__)

Seen = tuple[str, str]
"""The checkout's HEAD, and the tree of its tracked files."""


class ConflictError(ForkctlError):
    """The command has stopped, and the checkout holds the conflict."""

    def __init__(self, patch: str, ref: str, files: Sequence[str], command: str = "rebase") -> None:
        self.patch = patch
        self.files = tuple(files)
        super().__init__(
            "\n".join([f"{patch} conflicts with {ref} in:", *(f"  llama.cpp/{file}" for file in files)]),
            f"Resolve the conflict, then run `forkctl {command} --continue`. `--skip` drops this patch, and "
            "`--abort` puts everything back.",
        )


@dataclass(frozen=True)
class Rebased:
    pin: Upstream
    patches: tuple[str, ...]
    dropped: tuple[str, ...]
    changes: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each of the fork's files that changed: `added`, `updated` or `removed`."""


@dataclass(frozen=True)
class Ready:
    """A locked fork whose checkout holds the series and no other work."""

    fork: Fork
    state: State
    seen: Seen

    @property
    def checkout(self) -> Checkout:
        return Checkout(self.fork.checkout)

    def run(self, rebase: Rebase) -> Rebased:
        """The checkout must have the objects of the new pin, and of the commits to merge."""
        return _advance(self.fork, self.state, rebase, self.seen)


@contextlib.contextmanager
def prepare(fork: Fork, *, warn: bool = True) -> Iterator[Ready]:
    """With `warn`, a patch file that the series does not list is pointed out."""
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state = apply.synchronize(fork, quilt.load(fork, warn=warn))
        checkout.require_idle()
        seen = _look(checkout)
        if work := apply.describe_work(checkout, state):
            raise ForkctlError(
                f"llama.cpp/ has {work}.",
                "Commit and `forkctl export` first, or set that work aside with `forkctl apply --force`.",
            )
        yield Ready(fork, state, seen)


def resume(fork: Fork, *, skip: bool = False, command: str = "rebase") -> Rebased:
    """Take the checkout's tracked files as the stopped patch, or with `skip` drop that patch, and go on."""
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state, rebase = _stopped(checkout, command)
        if state.fingerprint != quilt.fingerprint(fork.upstream.commit, quilt.load(fork, warn=False)):
            raise _changed_meanwhile("fork.yaml or patches/", rebase)
        patch, seen = rebase.todo[0], _look(checkout)
        if skip:
            _save_resolution(checkout, rebase)
            if patch.name in rebase.folds:  # these edits are in no file of their own
                checkout.keep(state.head)
            log.info("Dropped %s.", patch.name)
        else:
            taken = [entry.name for entry in (*state.entries, *rebase.done, *rebase.todo)]
            taken += [path.name for path in fork.patches_dir.glob("*")]
            entries = resolution.take(checkout, rebase, taken)
            rebase = replace(rebase, done=(*rebase.done, *entries), resolved=True)
        return _advance(fork, state, replace(rebase, todo=rebase.todo[1:]), seen)


def abort(fork: Fork, *, command: str = "rebase") -> None:
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state, rebase = _stopped(checkout, command)
        step = move.plan(checkout, state.head)
        _save_resolution(checkout, rebase)
        if rebase.resolved and rebase.done:
            checkout.rescue(rebase.head, BRANCH)
        journal.commit(fork, replace(state, rebase=None), to=step)


def _stopped(checkout: Checkout, command: str) -> tuple[State, Rebase]:
    """Any of the commands continues any other."""
    state = checkout.state()
    if not (state and state.rebase):
        raise InputError(
            f"No {command} is in progress.", f"`forkctl {command} --help` tells how to start one."
        )
    checkout.require_idle()
    return state, state.rebase


def _look(checkout: Checkout) -> Seen:
    return checkout.head(), checkout.snapshot(untracked=False)


def _plan(checkout: Checkout, seen: Seen, head: str, files: Merge | None = None) -> move.Move:
    """Fetching and merging take time, in which the developer may have gone on editing."""
    step = move.plan(checkout, head, files.tree, files.stages) if files else move.plan(checkout, head)
    if (step.old_head, step.old_tree) != seen:
        checkout.save()
    return step


def _save_resolution(checkout: Checkout, rebase: Rebase) -> None:
    if _look(checkout) != (rebase.head, rebase.tree) or checkout.staged() not in ("", rebase.tree):
        checkout.save()


def _advance(fork: Fork, state: State, rebase: Rebase, seen: Seen) -> Rebased:
    checkout = Checkout(fork.checkout)
    with scratch(checkout.git.objects) as git:
        for step in merge.replay(
            git, rebase.todo, rebase.head, checkout.setting("merge.conflictStyle") or "merge"
        ):
            if conflicts := step.merge.conflicts:
                tree = step.merge.tree
                rebase = replace(rebase, tree=tree, marked=resolution.with_markers(git, tree, conflicts))
                to = _plan(checkout, seen, rebase.head, step.merge)
                journal.commit(fork, replace(state, rebase=rebase), to=to)
                other = "the series" if rebase.command == "import" else rebase.ref
                raise ConflictError(step.old.name, other, conflicts, rebase.command)
            if step.commit:
                rebase = replace(rebase, done=(*rebase.done, Entry(step.old.name, step.commit)))
            else:
                holder = "upstream" if rebase.command == "rebase" else "the fork"
                log.info("Dropped %s: %s already has it.", step.old.name, holder)
            rebase = replace(rebase, todo=rebase.todo[1:])
        return _finish(fork, git, state, rebase, seen)


def _finish(fork: Fork, git: Git, state: State, rebase: Rebase, seen: Seen) -> Rebased:
    old = {patch.name: patch for patch in quilt.load(fork, warn=False)}
    before = {entry.name: commits.read(git, entry.commit) for entry in state.entries}
    entries = _folded(git, rebase)
    new = []
    for name, id in entries:
        commit = commits.read(git, id)
        if name in rebase.texts:
            patch = PatchFile.of(fork, name, commits.encode(rebase.texts[name]))
            holds = export.reproduces(git, patch, commit)
            if not holds and patch.folder:  # a bundled patch comes without its folder
                patch = replace(patch, files=folders.split(git, commit)[1])
                holds = export.reproduces(git, patch, commit)
        else:
            patch = old.get(name) or PatchFile.of(fork, name, b"")
            holds = name in before and _still_holds(git, patch, before[name], commit)
        new.append(patch if holds else export.rewrite(git, commit, patch))
    files = export.changed_files(fork, list(old.values()), new) | _other_files(fork, rebase)
    target = Upstream.model_validate(rebase.pin)
    if fork.file not in files:
        target = target.at(fork.upstream.url)
        if target != fork.upstream:
            files[fork.file] = pin.rewrite(fork.file.read_bytes(), target)
    text = files.get(fork.file)
    files |= export.raised_format(fork, new, text if isinstance(text, bytes) else None)
    changes = export.describe(files, fork.root)
    state = State(target.commit, entries, quilt.fingerprint(target.commit, new))
    journal.commit(fork, state, files, _plan(Checkout(fork.checkout), seen, state.head))
    names = tuple(patch.name for patch in new)
    return Rebased(target, names, tuple(name for name in old if name not in names), changes)


def _still_holds(git: Git, patch: PatchFile, old: Commit, new: Commit) -> bool:
    return new == old or (
        mail.render(git, new) == mail.render(git, old) and stack.gives(git, patch, new.parents[0], new.tree)
    )


def _folded(git: Git, rebase: Rebase) -> tuple[Entry, ...]:
    if not rebase.folds:
        return rebase.done
    entries: list[Entry] = []
    for name, id in rebase.done:
        commit = commits.read(git, id)
        about = commit.description
        if entries and rebase.folds.get(name) == entries[-1].name:
            name, earlier = entries.pop()
            about = commits.read(git, earlier).description
        parent = stack.tip(rebase.pin["commit"], entries)
        if commit.tree != git.tree(parent):
            entries.append(Entry(name, commits.write(git, commit.tree, parent, about)))
    return tuple(entries)


def _other_files(fork: Fork, rebase: Rebase) -> dict[Path, bytes | None]:
    files = {}
    for name, (old_hash, text) in rebase.files.items():
        if journal.hash_of(fork.root / name) != old_hash:
            raise _changed_meanwhile(name, rebase)
        files[fork.root / name] = None if text is None else commits.encode(text)
    return files


def _changed_meanwhile(what: str, rebase: Rebase) -> ForkctlError:
    return ForkctlError(
        f"{what} has changed during the {rebase.command}.",
        f"Undo that change, or run `forkctl {rebase.command} --abort` and start again.",
    )
