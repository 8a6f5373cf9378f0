"""Fetches the refs that a BUILD names, and finds where a change left upstream."""

from dataclasses import dataclass, replace

from forkctl.build.names import Ref
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.series import commits
from forkctl.series.upstream import fetching, remote, store

_DEPTHS = (64, 512, 4096, 2**31 - 1)


@dataclass(frozen=True)
class Change:
    """Two commits in the store."""

    base: str
    head: str


def fetch(fork: Fork, ref: Ref) -> str:
    if ref.url:
        return remote.fetch(remote.locate(ref.url, fork.root), ref.name)
    return fetching.fetch_ref(fork, ref.name).commit


def find(fork: Fork, ref: Ref) -> Change:
    """`BASE..REF` gives both ends. A ref alone starts at its merge base with upstream's default branch."""
    start, dots, end = ref.name.partition("..")
    if dots:
        base, head = (fetch(fork, replace(ref, name=name)) for name in (start, end))
    else:
        head = fetch(fork, ref)
        # A release of llama-cpp-python comes without history.
        base = fetching.fetch_pin(fork) if ref.name.startswith("pypi:") else _merge_base(fork, ref, head)
    if commits.read(store.repository(), base).tree == commits.read(store.repository(), head).tree:
        raise InputError(f"{ref} changes nothing against {base[:9]}.", "Name both ends, as BASE..REF.")
    return Change(base, head)


def _merge_base(fork: Fork, ref: Ref, head: str) -> str:
    """For a commit that upstream has already, its parent."""
    git, upstream = store.repository(), remote.locate(fork.upstream.url, fork.root)
    tip = remote.fetch(upstream, "HEAD")
    for depth in _DEPTHS:
        remote.deepen(upstream, [tip], depth)
        remote.deepen(remote.locate(ref.url, fork.root) if ref.url else upstream, [head], depth)
        found = git.run("merge-base", tip, head, check=False).text
        if base := git.resolve(f"{head}^") if found == head else found:
            with store.receiving():
                store.record(base)
            return base
    raise InputError(f"{ref} has no earlier commit in common with upstream.", "Name both ends, as BASE..REF.")
