"""Moves the series to another upstream commit. fork.yaml and patches/ change only at the very end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork, Upstream
from forkctl.series import apply, commits, export, resolution
from forkctl.series.checkout import journal, move
from forkctl.series.checkout.branches import BRANCH
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import Rebase, State
from forkctl.series.git import Git, scratch
from forkctl.series.patches import mail, merge, quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.upstream import fetching, pin, store

log = logging.getLogger(__name__)

Seen = tuple[str, str]
"""The checkout's HEAD, and the tree of its tracked files."""


class ConflictError(ForkctlError):
    """The rebase has stopped, and the checkout holds the conflict."""

    def __init__(self, patch: str, ref: str, files: Sequence[str]) -> None:
        self.patch = patch
        self.files = tuple(files)
        super().__init__(
            "\n".join([f"{patch} conflicts with {ref} in:", *(f"  llama.cpp/{file}" for file in files)]),
            "Resolve the conflict, then run `forkctl rebase --continue`. `--skip` drops this patch, and "
            "`--abort` puts everything back.",
        )


@dataclass(frozen=True)
class Rebased:
    pin: Upstream
    patches: tuple[str, ...]
    dropped: tuple[str, ...]


def start(fork: Fork, ref: str) -> Rebased:
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state = apply.synchronize(fork, quilt.load(fork))
        checkout.require_idle()
        seen = _look(checkout)
        if work := apply.describe_work(checkout, state):
            raise ForkctlError(
                f"llama.cpp/ has {work}.",
                "Commit and `forkctl export` first, or set that work aside with `forkctl apply --force`.",
            )
        target = fetching.fetch_ref(fork, ref)
        if target.commit == state.base and not target.pypi:
            target = fork.upstream
        if target.commit != state.base:
            commits.copy(store.repository(), checkout.git, target.commit)
        return _advance(
            fork, state, Rebase(ref, target.model_dump(), (), state.entries, resolved=False), seen
        )


def resume(fork: Fork, *, skip: bool = False) -> Rebased:
    """Take the checkout's tracked files as the stopped patch, or with `skip` drop that patch, and go on."""
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state, rebase = _stopped(checkout)
        if state.fingerprint != quilt.fingerprint(fork.upstream.commit, quilt.load(fork)):
            raise ForkctlError(
                "fork.yaml or patches/ has changed during the rebase.",
                "Undo that change, or run `forkctl rebase --abort` and start again.",
            )
        patch, seen = rebase.todo[0], _look(checkout)
        if skip:
            _save_resolution(checkout, rebase)
            log.info("Dropped %s.", patch.name)
        else:
            taken = [entry.name for entry in (*state.entries, *rebase.done, *rebase.todo)]
            taken += [path.name for path in fork.patches_dir.glob("*")]
            entries = resolution.take(checkout, rebase, taken)
            rebase = replace(rebase, done=(*rebase.done, *entries), resolved=True)
        return _advance(fork, state, replace(rebase, todo=rebase.todo[1:]), seen)


def abort(fork: Fork) -> None:
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        state, rebase = _stopped(checkout)
        step = move.plan(checkout, state.head)
        _save_resolution(checkout, rebase)
        if rebase.resolved and rebase.done:
            checkout.rescue(rebase.head, BRANCH)
        journal.commit(fork, replace(state, rebase=None), to=step)


def _stopped(checkout: Checkout) -> tuple[State, Rebase]:
    state = checkout.state()
    if not (state and state.rebase):
        raise InputError("No rebase is in progress.", "Start one with `forkctl rebase REF`.")
    checkout.require_idle()
    return state, state.rebase


def _look(checkout: Checkout) -> Seen:
    return checkout.head(), checkout.snapshot(untracked=False)


def _plan(checkout: Checkout, seen: Seen, head: str, files: merge.Merge | None = None) -> move.Move:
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
        for step in merge.replay(git, rebase.todo, rebase.head):
            if conflicts := step.merge.conflicts:
                tree = step.merge.tree
                rebase = replace(rebase, tree=tree, marked=resolution.with_markers(git, tree, conflicts))
                to = _plan(checkout, seen, rebase.head, step.merge)
                journal.commit(fork, replace(state, rebase=rebase), to=to)
                raise ConflictError(step.old.name, rebase.ref, conflicts)
            if step.commit:
                rebase = replace(rebase, done=(*rebase.done, Entry(step.old.name, step.commit)))
            else:
                log.info("Dropped %s: upstream already has it.", step.old.name)
            rebase = replace(rebase, todo=rebase.todo[1:])
        return _finish(fork, git, state, rebase, seen)


def _finish(fork: Fork, git: Git, state: State, rebase: Rebase, seen: Seen) -> Rebased:
    target = Upstream.model_validate(rebase.pin | {"url": fork.upstream.url})
    old = quilt.load(fork, warn=False)
    files_of = {patch.name: patch for patch in old}
    before = {entry.name: commits.read(git, entry.commit) for entry in state.entries}
    new = []
    for name, id in rebase.done:
        commit, patch = commits.read(git, id), files_of.get(name)
        unchanged = name in before and mail.render(git, commit) == mail.render(git, before[name])
        if not (patch and unchanged and stack.gives(git, patch, commit.parents[0], commit.tree)):
            patch = export.rewrite(git, commit, patch or PatchFile.of(fork, name, b""))
        new.append(patch)
    files = export.changed_files(fork, old, new)
    if target != fork.upstream:
        files[fork.file] = pin.rewrite(fork.file.read_bytes(), target)
    state = State(target.commit, rebase.done, quilt.fingerprint(target.commit, new))
    journal.commit(fork, state, files, _plan(Checkout(fork.checkout), seen, state.head))
    names = tuple(patch.name for patch in new)
    return Rebased(target, names, tuple(name for name in files_of if name not in names))
