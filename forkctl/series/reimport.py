"""Finds the patches that an earlier import of the same origin made, which a new import replaces."""

import re
from collections.abc import Mapping
from pathlib import PurePath

from forkctl.fork import Fork
from forkctl.series import three_way
from forkctl.series.commits import Commit
from forkctl.series.git import Git
from forkctl.series.patches import diffs, headers, mail
from forkctl.series.patches.mail import Mail
from forkctl.series.patches.origins import Original
from forkctl.series.patches.picks import Pick
from forkctl.series.upstream import remote, store
from forkctl.series.upstream.ranges import Range

STANDARD_INPUT = "standard input"


def of_ref(fork: Fork, series: Mapping[str, Commit], origin: str, found: Range) -> list[str]:
    """Those from the same ref of the same repository. A range that starts above one only adds to it."""
    below = (
        store.repository().text("log", "--format=%H %b", found.base, "--")
        if ".." in origin or origin.startswith("llama.cpp#")
        else ""
    )
    return [
        name
        for name, commit in series.items()
        if (old := re.fullmatch(r"(.*#.*), commit:(\w{40})", commit.description.origin))
        and _identity(fork, old[1]) == _identity(fork, origin)
        and old[2] not in below
    ]


def _identity(fork: Fork, origin: str) -> tuple[str, str]:
    """A repository and a ref have several spellings."""
    where, _, ref = origin.rpartition("#")
    url = re.sub(r"/?(\.git)?/*$", "", remote.locate(where, fork.root))
    url = re.sub(r"^(\w+://)?([^/]*@)?([^/:]*):?/?", r"\3/", url)
    return url, re.sub(r"^(refs/)?(heads/)?", "", re.split(r"\.{2,3}", ref)[-1])


def of_file(git: Git, series: Mapping[str, Commit], content: bytes, source: str) -> list[str]:
    """Those that are an earlier version of one in the file, and the others that came in one file with them.

    A name alone shows nothing, since anybody's patch may be called fix.patch.
    """
    mails = [mail.parse(text, source) for text, _ in mail.split(content)]
    batches = {
        name: "".join(re.findall(r", file:\w+", origin)) or name
        for name, commit in series.items()
        if (origin := commit.description.origin)
    }
    found = {
        batch
        for name, batch in batches.items()
        if any(_is_version(git, series[name], m, source) for m in mails)
    }
    return [name for name, batch in batches.items() if batch in found]


def _is_version(git: Git, old: Commit, new: Mail, source: str) -> bool:
    """Amending and rebasing keep a commit's author and date."""
    was, now = old.description, new.description
    if (was.email, was.time, was.subject) == (now.email, now.time, now.subject) and headers.is_dated(now):
        return True
    names = {PurePath(source).name, now.origin.split(", ")[0]} - {""}
    if _unnumbered(was.origin.split(", ")[0]) not in map(_unnumbered, names):
        return False
    before = {
        (PurePath(path).name, line) for path, line in diffs.changed_lines(git, old.parents[0], old.tree)
    }
    after = {
        (PurePath(path).name, line)
        for part in new.parts
        for diff in part
        for path, line in diff.changed_lines
    }
    shares_a_file = not dict(before).keys().isdisjoint(dict(after))
    same_title = source != STANDARD_INPUT and _unnumbered(was.subject) == _unnumbered(now.subject)
    return shares_a_file and (same_title or 2 * len(before & after) >= min(len(before), len(after)))


def _unnumbered(name: str) -> str:
    """Without what git adds to the name of a new version, and a browser to that of a second download."""
    return re.sub(r"^v\d+-| ?\(\d+\)", "", name)


def is_unchanged(git: Git, old: Commit, new: Pick) -> bool:
    """Such a patch stays as it is, with what the user has made of it."""
    if (old.description.origin, old.description.time) != (new.description.origin, new.description.time):
        return False
    return not new.text or (
        diffs.changed_lines(git, old.parents[0], old.tree) == diffs.changed_lines(git, *new.change)
    )


def edits(git: Git, old: Commit, base: str, *, alone: bool) -> Original | None:
    """What the user has changed in an imported patch, if its commit is still to be had.

    The patch is that commit, or all from where the branch left `base`, as it is taken to be if it is `alone`.
    """
    commit = old.description.origin[-40:]
    starts = [
        store.repository().run("merge-base", commit, base, check=False).text,
        store.repository().resolve(f"{commit}^"),
    ]
    merges = [three_way.merge(git, start, old.parents[0], commit, "patch") for start in starts if start]
    if len(merges) < 2 or three_way.Merge(old.tree) in merges:
        return None
    merge = merges[0 if alone else 1]
    return None if merge.conflicts else Original(merge.tree, old.tree)
