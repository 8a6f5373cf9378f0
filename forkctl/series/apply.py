"""Makes llama.cpp/ hold the pin and one commit for each patch."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forkctl import progress
from forkctl.errors import ForkctlError
from forkctl.fork import Fork
from forkctl.series import commits
from forkctl.series.checkout import journal, move
from forkctl.series.checkout.hidden import Hidden
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import State
from forkctl.series.git import Git
from forkctl.series.patches import quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.upstream import fetching, store


@dataclass(frozen=True)
class Applied:
    state: State
    changed: bool
    unexported: bool
    """Whether the checkout also holds work of the developer's."""


def apply(fork: Fork, *, origin: fetching.Origin | None = None, force: bool = False) -> Applied:
    """All or nothing. With `force`, unexported work is saved under a ref and taken out of the checkout."""
    with journal.exclusive(fork) as fork:
        checkout = Checkout(fork.checkout)
        before = checkout.state()
        state = synchronize(fork, quilt.load(fork), origin=origin, force=force)
        changed = force or not before or replace(before, reader=state.reader) != state
        return Applied(state, changed, describe_work(checkout, state) is not None)


def synchronize(
    fork: Fork, series: Sequence[PatchFile], *, origin: fetching.Origin | None = None, force: bool = False
) -> State:
    """`apply`, for a caller that holds `journal.exclusive`."""
    checkout = Checkout(fork.checkout)
    old = checkout.state()
    fingerprint = quilt.fingerprint(fork.upstream.commit, series)
    if old:
        require_no_rebase(old)
        if old.fingerprint == fingerprint and old.reader == stack.READER and not force:
            return old
    elif fork.checkout.exists() and (not fork.checkout.is_dir() or any(fork.checkout.iterdir())):
        raise ForkctlError(
            f"{fork.checkout} is not a checkout that forkctl made.", "Move it elsewhere and try again."
        )
    base = fetching.fetch_pin(fork, origin)
    state = State(base, stack.build(base, series, fork=fork), fingerprint)
    if not old:
        _create(fork, state)
        return state

    reread = old.fingerprint == fingerprint and not force
    if reread and _trees(checkout.git, old) == _trees(store.repository(), state):
        state = replace(old, reader=stack.READER)
        checkout.remember(state)
        return state
    checkout.require_idle()
    work = describe_work(checkout, old)
    if work and not force:
        cause = "An earlier forkctl misread a patch" if reread else "fork.yaml or patches/ has changed"
        raise ForkctlError(
            f"{cause}, and llama.cpp/ has {work}.",
            "`forkctl apply --force` saves that work under a git ref, from which you can cherry-pick it.",
        )
    _copy_commits(checkout, state)
    step = move.plan(checkout, state.head)
    if work:
        checkout.save()
    journal.commit(fork, state, to=step)
    return state


def require_no_rebase(state: State) -> None:
    if state.rebase:
        command = f"forkctl {state.rebase.command}"
        raise ForkctlError(
            f"A{state.rebase.stop[1:]}.",
            f"Resolve it and run `{command} --continue`, or give up with `{command} --abort`.",
        )


def describe_work(checkout: Checkout, state: State) -> str | None:
    """What moving the checkout would destroy. Untracked files stay where they are, so they do not count."""
    found = ["unexported commits"] if checkout.unexported_commits(state) is not None else []
    if files := checkout.uncommitted(untracked=False):
        more = f" and {len(files) - 3} more" if len(files) > 3 else ""
        found.append(f"uncommitted changes ({', '.join(files[:3])}{more})")
        if hidden := sorted(Hidden.find(checkout.git).names.intersection(files)):
            found[-1] += f", of which `git status` hides {hidden[0]}: it is skip-worktree or assume-unchanged"
    return " and ".join(found) or None


def _trees(git: Git, state: State) -> str:
    return git.text(
        "rev-parse", *(f"{commit}^{{tree}}" for commit in (state.base, *dict(state.entries).values()))
    )


def _copy_commits(checkout: Checkout, state: State) -> None:
    commits.copy(store.repository(), checkout.git, state.base, [entry.commit for entry in state.entries])


def _create(fork: Fork, state: State) -> None:
    # llama.cpp/ or .forkctl/ may be a link to another disk, from which no rename leads.
    home = fork.checkout.resolve()
    if home.is_mount():
        raise ForkctlError(
            f"{home} is a mount point, which forkctl cannot fill in one step.",
            "Mount it elsewhere, and make llama.cpp a symbolic link to a folder in it.",
        )
    near = home.parent == fork.root and not (fork.state_dir.is_symlink() or fork.state_dir.is_mount())
    checkout = Checkout(
        fork.state_dir / "checkout.partial" if near else home.with_name(f".{home.name}.partial")
    )
    shutil.rmtree(checkout.root, ignore_errors=True)
    try:
        with progress.task("Checking out llama.cpp"):
            checkout.create()
            _copy_commits(checkout, state)
            checkout.git.run("read-tree", "--reset", "-u", state.head)
            checkout.git.run("update-ref", "-m", "forkctl", "HEAD", state.head)
            checkout.record(state)
        checkout.root.replace(home)
    finally:
        shutil.rmtree(checkout.root, ignore_errors=True)
