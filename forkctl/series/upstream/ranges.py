"""Finds the commits that a branch, a pull request or a range adds, with as little history as will tell."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series.upstream import fetching, remote, store

log = logging.getLogger(__name__)

_STEPS_BACK = re.compile(r"(?:[~^][0-9]{0,6})+\Z")


@dataclass(frozen=True)
class Range:
    """Commits in the store."""

    base: str
    """The latest commit that they share with what is left out."""
    commits: tuple[str, ...]
    """Oldest first, merges included. The last is the tip."""


def find(fork: Fork, url: str, text: str) -> Range:
    """`A..B` is that range, and a commit's id is that commit. A branch is what no main branch or the pin has."""
    *start, end = re.split(r"\.{2,3}", text, maxsplit=1)
    if not end:
        raise InputError(f"`{text}` does not name a last commit.", "Write a branch, or a range as A..B.")
    sources: dict[str, str] = {}
    tip = _fetch(fork, url, end, sources)
    if start:
        others = [_fetch(fork, url, start[0] or "pin", sources)]
    elif len(end) >= 7 and tip.startswith(end.lower()):
        others = [f"{tip}^"]
    else:
        others = [_fetch(fork, url, "pin", sources), *_main_branches(fork, url, tip, sources)]
    git = store.repository()
    _deepen(tip, others, sources)
    if not git.resolve(tip) or not (others := [other for other in others if git.resolve(other)]):
        raise InputError(f"`{text}` reaches back past the first commit.", "Name a later commit.")
    base = git.run("merge-base", tip, *others, check=False).text
    if not base:
        raise InputError(
            f"`{text}` shares no history with {start[0] if start and start[0] else 'the pin or upstream'}.",
            "Name the commits as a range of that repository, such as main..my-branch.",
        )
    ids = git.text("rev-list", "--reverse", "--topo-order", tip, "--not", *others).split()
    if not ids and start:
        raise InputError(f"`{text}` holds no commit.", "Name the older end first: A..B is what B adds to A.")
    if not ids:
        raise InputError(
            f"`{text}` has no commits of its own: the pin or upstream's main branch has them all.",
            f"Name a commit by its id, or a range such as pin..{text}. `forkctl rebase` moves the pin.",
        )
    return Range(base, tuple(ids))


def _fetch(fork: Fork, url: str, revision: str, sources: dict[str, str]) -> str:
    """The revision with an id in place of its name. `sources` notes where that id's history is to be had."""
    name = _STEPS_BACK.sub("", revision)
    if name == "pin":
        commit = fetching.fetch_pin(fork)
        sources.setdefault(commit, remote.locate(fork.upstream.url, fork.root))
    else:
        commit = remote.fetch(url, name)
        sources[commit] = url
    return commit + revision.removeprefix(name)


def _main_branches(fork: Fork, url: str, tip: str, sources: dict[str, str]) -> list[str]:
    """Upstream's, and that of another repository unless the branch is part of it."""
    upstream = remote.locate(fork.upstream.url, fork.root)
    found = []
    if url != upstream and (name := remote.main_branch(url)):
        own = _fetch(fork, url, name, sources)
        _deepen(tip, [own], sources)
        if store.repository().run("merge-base", "--is-ancestor", tip, own, check=False).returncode:
            found.append(own)
    try:
        if name := remote.main_branch(upstream):
            found.append(_fetch(fork, upstream, name, sources))
    except ForkctlError:
        if url == upstream:
            raise
        log.warning("Upstream cannot be reached, so some of its commits may count as the branch's own.")
        if sources[fork.upstream.commit] == upstream:
            del sources[fork.upstream.commit]
    return found


def _deepen(tip: str, others: Sequence[str], sources: Mapping[str, str]) -> None:
    """Fetches history until it shows where the tip and each of the others part."""
    sources = dict(sources)
    for depth in remote.DEPTHS:
        open_ends = [other for other in others if not _is_connected(tip, other)]
        wanted = [other[:40] for other in open_ends if other[:40] in sources]
        if not wanted and len(open_ends) < len(others):
            return
        remote.deepen(sources[tip[:40]], [tip[:40]], depth)
        for commit in dict.fromkeys(wanted):
            try:
                if commit != tip[:40]:
                    remote.deepen(sources[commit], [commit], depth)
            except ForkctlError:
                if commit != others[0][:40]:
                    raise
                del sources[commit]  # a pin that came through PyPI


def _is_connected(one: str, other: str) -> bool:
    """Whether no commit that only one of the two has lacks its parents in the store."""
    result = store.repository().run("rev-list", "--max-parents=0", f"{one}...{other}", "--", check=False)
    return result.returncode == 0 and not result.text
