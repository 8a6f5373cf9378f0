"""Fetches commits from a git URL or a local repository into the store, with as little history as will do."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkctl import progress
from forkctl.errors import CommandError, ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.series.git import Git, is_disk_full
from forkctl.series.upstream import store
from forkctl.typed import resolve_path

_ALL_HISTORY = 2**31 - 1
DEPTHS = (64, 512, 4096, _ALL_HISTORY)
# A build's tag or a pull request's number. It is hexadecimal too, and by chance may start some commit's id.
_NUMBER = re.compile("[bB][0-9]{1,5}|[0-9]{1,6}")


def locate(url: str, base: Path) -> str:
    """A URL as it is, or a path made absolute. As in git, a colon before any slash makes a URL."""
    return url if re.match(r"[^/]+:", url) else str(resolve_path(url, base))


def of(fork: Fork) -> str:
    return locate(fork.upstream.url, fork.root)


def fetch(url: str, ref: str) -> str:
    """Fetch a commit, tag or branch, and return the id of its commit."""
    if re.fullmatch("[0-9a-fA-F]{40}", ref) and store.holds(ref.lower()):
        return ref.lower()
    with progress.task(f"Fetching {ref} from {public(url)}"), store.receiving() as git:
        if git.run("check-ref-format", f"refs/heads/{ref}", check=False).returncode or ref.startswith("-"):
            raise InputError(f"`{ref}` is not a ref.", "Name a commit, tag or branch, or pypi:VERSION.")
        names = (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}")
        ids = _list(git, url, *names, *(f"{name}^{{}}" for name in names))
        name = next((name for name in names if name in ids), None)
        if name and store.holds(commit := ids.get(f"{name}^{{}}", ids[name])):
            return commit
        if name:
            _fetch(git, url, 1, f"+{name}:refs/fetched/last")
            found = git.resolve("refs/fetched/last^{commit}")
        elif _NUMBER.fullmatch(ref):
            raise InputError(
                f"{public(url)} has no tag or branch `{ref}`.",
                "Not every build number has a tag; `git ls-remote --tags URL` lists them. A pull request is "
                "written pull/N/head, and a commit with at least 7 characters of its id.",
            )
        else:
            found = _fetch_by_id(git, url, ref.lower()) if re.fullmatch("[0-9a-fA-F]{4,40}", ref) else None
        if not found:
            raise InputError(
                f"{public(url)} has no commit, tag or branch `{ref}`.",
                "Check the spelling; `git ls-remote URL` lists the names. A release of llama-cpp-python is "
                "written pypi:VERSION.",
            )
        store.record(found)
        return found


def listed(url: str, *names: str) -> dict[str, str]:
    """The id of each of these refs that the repository has, in the order given."""
    with store.receiving() as git:
        ids = _list(git, url, *names)
    return {name: ids[name] for name in names if name in ids}


def _list(git: Git, url: str, *names: str) -> dict[str, str]:
    rows = _contact(git, url, "ls-remote", "--", url, *names).splitlines()
    return {name: id for id, name in map(str.split, rows)}


def _fetch_by_id(git: Git, url: str, prefix: str) -> str | None:
    if len(prefix) == 40:
        try:
            _fetch(git, url, 1, prefix)
            return git.resolve(f"{prefix}^{{commit}}")
        except ForkctlError as error:
            if "unadvertised object" not in error.message:
                if "not our ref" in error.message:
                    return None
                raise
    elif (known := git.resolve(f"{prefix}^{{commit}}")) and store.holds(known):
        return known
    # A server cannot be asked for an abbreviated id, and an old one not even for a full id.
    for depth in DEPTHS:
        _fetch(git, url, depth, "+refs/heads/*:refs/fetched/heads/*")
        if found := git.resolve(f"{prefix}^{{commit}}"):
            return found
    return None


def history(url: str, good: str, bad: str) -> list[str]:
    """The commits from `good` to `bad`, both included, along first parents where those lead to `good`."""
    with progress.task(f"Fetching history from {public(url)}"), store.receiving() as git:
        for depth in (0, *DEPTHS):
            if depth:
                _fetch(git, url, depth, bad)
            if line := _line(git, good, bad):
                return line
            if _line(git, bad, good):
                break
    raise InputError(
        f"{good[:9]} is not an ancestor of {bad[:9]}.", "Name the older commit first, and the newer second."
    )


def deepen(url: str, refs: Sequence[str], depth: int) -> None:
    """Fetch the last `depth` commits up to each ref."""
    with progress.task(f"Fetching history from {public(url)}"), store.receiving() as git:
        _fetch(git, url, depth, *refs)


def _line(git: Git, old: str, new: str) -> list[str]:
    rows = [
        row.split()
        for row in git.text("rev-list", "--parents", "--ancestry-path", f"{old}..{new}").splitlines()
    ]
    parents = {row[0]: row[1:] for row in rows}
    if new not in parents:
        return []
    line = [new]
    while line[-1] != old:
        line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == old))
    return line[::-1]


def _fetch(git: Git, url: str, depth: int, *refspecs: str) -> None:
    options = ("--quiet", "--no-tags", "--no-recurse-submodules", "--prune", "--keep", f"--depth={depth}")
    _contact(git, url, "fetch", *options, "--", url, *refspecs)


def _contact(git: Git, url: str, *args: str) -> str:
    try:
        stall_limit = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=300")
        return replace(git, user_config=True).text(*stall_limit, *args)
    except CommandError as error:
        if is_disk_full(error.output):
            raise ForkctlError(public(error.message), error.fix) from None
        raise ForkctlError(
            public(f"Cannot fetch from {url}:\n{error.output.strip()}"),
            "Check that URL (upstream's is in fork.yaml) and your access to it. Where only pip has access, use a "
            "pypi:VERSION ref.",
        ) from None


def public(text: str) -> str:
    """Without the passwords and tokens in URLs."""
    return re.sub(r"(https?://)[^/\s]+@", r"\1", text)
