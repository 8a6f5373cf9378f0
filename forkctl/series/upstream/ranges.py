"""Finds the commits that a branch, a pull request or a range adds, with as little history as will tell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series.upstream import fetching, remote, store

_MAIN = ("refs/heads/master", "refs/heads/main", "HEAD")
_FETCHED = [
    f"refs/remotes/{name}/{branch}" for name in ("origin", "upstream") for branch in ("master", "main")
]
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
        others = [_fetch(fork, url, "pin", sources), *_main_branches(fork, url, end, tip, sources)]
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
            f"`{text}` has no commits of its own: the pin or a main branch has them all.",
            f"Name a commit by its id, or a range such as pin..{text}. `forkctl rebase` moves the pin.",
        )
    return Range(base, tuple(ids))


def _fetch(fork: Fork, url: str, revision: str, sources: dict[str, str]) -> str:
    """The revision with an id in place of its name. `sources` notes where that id's history is to be had."""
    name = _STEPS_BACK.sub("", revision)
    if name == "pin":
        commit = fetching.fetch_pin(fork)
        sources.setdefault(commit, remote.of(fork))
    else:
        commit = remote.fetch(url, name)
        sources[commit] = url
    return commit + revision.removeprefix(name)


def _main_branches(fork: Fork, url: str, ref: str, tip: str, sources: dict[str, str]) -> list[str]:
    """What the ref may have been made against: upstream's main branch, and those of its own repository.

    A fork may leave `master` behind and develop on another default branch. GitHub's trial merge of a pull
    request starts from the branch that it is for.
    """
    git, upstream = store.repository(), remote.of(fork)
    pull = re.fullmatch(r"(?:refs/)?(pull/\d+)/head", ref)
    heads = remote.listed(url, *_MAIN, *([f"refs/{pull[1]}/merge"] if pull else []))
    first = next(iter(heads), None)
    found = [_fetch(fork, url, f"{name}^", sources) for name in heads if name not in _MAIN]
    for name in dict.fromkeys(name for name in (first, "HEAD") if name in _MAIN and name in heads):
        own = _fetch(fork, url, name, sources)
        _deepen(tip, [own], sources)
        if (
            (name == first and (pull or url == upstream))
            or not git.is_ancestor(tip, own)
            or (pull and own != tip)
        ):
            found.append(own)
    try:
        for name in [*remote.listed(upstream, *_MAIN)][:1] if url != upstream else ():
            found.append(_fetch(fork, upstream, name, sources))
    except ForkctlError:
        # A clone remembers what it has fetched from there.
        known = [_fetch(fork, url, name, sources) for name in remote.listed(url, *_FETCHED)]
        for commit in known:
            _deepen(tip, [commit], sources)
        found += [commit for commit in known if not git.is_ancestor(tip, commit)]
        if sources[fork.upstream.commit] == upstream:
            del sources[fork.upstream.commit]
        _require_none_merged(ref, tip, [fork.upstream.commit, *found], sources)
    head = heads.get("HEAD")
    if not pull and head in found and head != heads.get(first or "") and Path(url, ".git").exists():
        _require_unshared(ref, tip, head, [fork.upstream.commit, *(o for o in found if o != head)], sources)
    return found


def _require_none_merged(ref: str, tip: str, others: Sequence[str], sources: Mapping[str, str]) -> None:
    """Without upstream's branch, its later commits are known by the pull request that ends their subjects."""
    _deepen(tip, others, sources)
    git = store.repository()
    own = git.text("log", "--topo-order", "--format=%H %s", tip, "--not", *others, "--")
    if merged := re.search(r"(?m)^(\w{40}) (.*\(#\d+\))$", own):
        raise InputError(
            f"Upstream cannot be reached, and `{ref}` has a commit that looks like one of upstream's: {merged[2]}.",
            f"Write {merged[1]}..{ref} for what follows it, or pin..{ref} to take it too.",
        )


def _require_unshared(
    ref: str, tip: str, head: str, others: Sequence[str], sources: Mapping[str, str]
) -> None:
    """The HEAD of a developer's clone is any branch: the one that the ref is for, or one made from a part of it."""
    _deepen(tip, others, sources)
    git = store.repository()
    base = git.run("merge-base", tip, head, check=False).text
    if base and not any(git.is_ancestor(base, other) for other in others):
        raise InputError(
            f"`{ref}` shares commits with the branch that its repository is on, so it is unclear where it starts.",
            f"Write HEAD..{ref} to leave them out, or a range such as master..{ref} to take them.",
        )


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
