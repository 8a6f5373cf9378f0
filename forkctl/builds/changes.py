"""Fetches the refs that a BUILD names, and finds where a change left upstream."""

from dataclasses import dataclass, replace

from forkctl.builds.names import Ref
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.series import commits
from forkctl.series.upstream import fetching, ranges, remote, store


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
    """`BASE..REF` gives both ends. A branch starts at its merge base, and a commit's id at its parent."""
    start, dots, end = ref.name.partition("..")
    if dots:
        base, head = (fetch(fork, replace(ref, name=name)) for name in (start, end))
    elif ref.name.startswith("pypi:"):  # a release of llama-cpp-python comes without history
        base, head = fetching.fetch_pin(fork), fetch(fork, ref)
    else:
        own = ranges.find(fork, remote.locate(ref.url or fork.upstream.url, fork.root), ref.name)
        base, head = own.base, own.commits[-1]
        with store.receiving():
            store.record(base)
            store.record(head)
    if commits.read(store.repository(), base).tree == commits.read(store.repository(), head).tree:
        raise InputError(f"{ref} changes nothing against {base[:9]}.", "Name both ends, as BASE..REF.")
    return Change(base, head)
