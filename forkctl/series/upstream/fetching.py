"""Turns the pin, or a ref that the user typed, into a commit in the store."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from forkctl.errors import InputError
from forkctl.fork import Fork, Upstream
from forkctl.series import commits
from forkctl.series.checkout.repository import Checkout
from forkctl.series.upstream import remote, store

Origin = Literal["git", "pypi"]


def fetch_pin(fork: Fork, origin: Origin | None = None) -> str:
    """Make sure that the store holds the pinned commit."""
    pin = fork.upstream
    if origin == "pypi" and not pin.pypi:
        raise InputError("fork.yaml has no upstream.pypi entry.", "Leave out `--from pypi`.")
    if store.holds(pin.commit):
        return pin.commit
    checkout = Checkout(fork.checkout)
    if (state := checkout.state()) and state.base == pin.commit:  # the cache was emptied
        with store.receiving() as git:
            commits.copy(checkout.git, git, pin.commit)
            store.record(pin.commit)
    elif pin.pypi and origin != "git":
        from forkctl.series.upstream import pypi  # not needed by a build that has nothing to do

        if (found := pypi.vendored_commit(pin.pypi)) != pin.commit:
            raise InputError(
                f"fork.yaml pins commit {pin.commit}, but {pypi.PACKAGE} {pin.pypi.version} holds {found}.",
                "Remove the `pypi` entry, or restore the commit and move the pin with `forkctl rebase REF`.",
            )
    elif (found := remote.fetch(remote.of(fork), pin.commit)) != pin.commit:
        raise InputError("upstream.commit in fork.yaml is the id of a tag.", f"Write its commit, {found}.")
    return pin.commit


def fetch_other(fork: Fork, pin: Upstream) -> str:
    """The pin of another version of the fork, from where this one has its upstream."""
    return fetch_pin(replace(fork, upstream=pin.at(fork.upstream.url)))


def fetch_ref(fork: Fork, ref: str) -> Upstream:
    """`resolve` at the fork's upstream, where `pin` also names the pinned commit."""
    if ref in ("pin", fork.upstream.commit):
        fetch_pin(fork)
        return fork.upstream
    return resolve(fork.upstream.url, ref, fork.root)


def resolve(url: str, ref: str, base: Path) -> Upstream:
    """Fetch a commit, tag or branch of `url`, or `pypi:VERSION`. Returns the pin that names it."""
    from forkctl.series.upstream import pypi

    if ref.startswith("pypi:"):
        release = pypi.pin_of(ref.removeprefix("pypi:"))
        return Upstream(url=url, commit=pypi.vendored_commit(release), pypi=release)
    return Upstream(url=url, commit=remote.fetch(remote.locate(url, base), ref))
