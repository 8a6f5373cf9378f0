"""Moves the series to another upstream commit."""

from forkctl.fork import Fork
from forkctl.series import commits, sequence
from forkctl.series.checkout.state import Rebase
from forkctl.series.sequence import Rebased
from forkctl.series.upstream import fetching, store


def start(fork: Fork, ref: str) -> Rebased:
    with sequence.prepare(fork) as ready:
        fork, state = ready.fork, ready.state
        target = fetching.fetch_ref(fork, ref)
        if target.commit == state.base and not target.pypi:
            target = fork.upstream
        if target.commit != state.base:
            commits.copy(store.repository(), ready.checkout.git, target.commit)
        return ready.run(Rebase(ref, target.model_dump(), (), state.entries, resolved=False))
