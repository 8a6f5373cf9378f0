"""Brings a fork that `init` made up to the one that comes with this forkctl.

Everything is a three-way merge of what the fork was made from, the fork as it is, and the bundled fork. The
files that are not patches are merged first, and are written together with the series at the very end.
"""

import logging

from forkctl import __version__
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import FILE_NAME, Fork, Upstream
from forkctl.series import commits, sequence, template
from forkctl.series.checkout import journal
from forkctl.series.checkout.repository import Checkout
from forkctl.series.checkout.state import Rebase
from forkctl.series.sequence import Rebased
from forkctl.series.template import RECORD, Template
from forkctl.series.upgrade import files, names, patches
from forkctl.series.upgrade.files import Conflicts
from forkctl.series.upstream import fetching, store

log = logging.getLogger(__name__)


def start(fork: Fork) -> Rebased | None:
    """None if the fork is up to date."""
    if fork.root == template.bundled_fork().root:
        raise InputError("This is the fork that comes with forkctl.", "Upgrade one that `forkctl init` made.")
    if Conflicts(fork).waiting():
        raise ForkctlError(
            f"An upgrade has stopped at {', '.join(Conflicts(fork).waiting())}.",
            "Resolve it and run `forkctl upgrade --continue`, or give up with `forkctl upgrade --abort`.",
        )
    return _run(fork, skip=False)


def resume(fork: Fork, *, skip: bool = False) -> Rebased | None:
    """With `skip`, the stopped patch is dropped, or the files that still conflict stay as the fork has them."""
    if _at_files(fork):
        return _run(fork, skip=skip)
    result = sequence.resume(fork, skip=skip, command="upgrade")
    Conflicts(fork).clear()
    return result


def abort(fork: Fork) -> None:
    if not _at_files(fork):
        sequence.abort(fork, command="upgrade")
    Conflicts(fork).set_aside()


def _at_files(fork: Fork) -> bool:
    state = Checkout(fork.checkout).state()
    return bool(Conflicts(fork).waiting()) and not (state and state.rebase)


def _run(fork: Fork, *, skip: bool) -> Rebased | None:
    with sequence.prepare(fork) as ready:
        fork = ready.fork
        made_from = Template.of(fork)
        bundled = Template.bundled(empty=made_from.empty)
        if made_from == bundled:
            Conflicts(fork).clear()
            return None
        old, new = made_from.opened(), bundled.opened()
        pin = fork.upstream if made_from.empty else _choose_pin(fork, old.pin, new.pin)
        merged = files.merge(fork, old.files, new.files, pin, skip=skip) | {RECORD: bundled.record()}
        if text := merged.get(FILE_NAME):
            pin = files.as_fork(text).upstream
        plan = patches.plan(ready, old, new)
        merged |= names.rewritten(fork, merged, plan.successors)
        commits.copy(store.repository(), ready.checkout.git, fetching.fetch_other(fork, pin))
        rebase = Rebase(
            f"forkctl {__version__}",
            pin.model_dump(),
            (),
            tuple(plan.todo),
            resolved=False,
            command="upgrade",
            texts=plan.texts,
            folds=plan.folds,
            files={name: (journal.hash_of(fork.root / name), text) for name, text in merged.items()},
        )
        Conflicts(fork).settle()
        result = ready.run(rebase)
        Conflicts(fork).clear()
        return result


def _choose_pin(fork: Fork, old: Upstream, new: Upstream) -> Upstream:
    """The bundled pin, unless only the user has moved theirs, or has moved it further."""
    own = fork.upstream
    if own.commit not in (old.commit, new.commit) and (
        new.commit == old.commit or _time(fork, own) > _time(fork, new)
    ):
        log.info("Keeping your pin, %s. The bundled one is %s.", own.commit[:9], new.commit[:9])
        return own
    return own if own.commit == new.commit else new.at(own.url)


def _time(fork: Fork, pin: Upstream) -> int:
    return commits.read(store.repository(), fetching.fetch_other(fork, pin)).committed
