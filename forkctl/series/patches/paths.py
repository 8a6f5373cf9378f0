"""Works out which files a diff means, from its names and the tree, before any hunk is tried.

Trying one strip level after another would be simpler, but a diff that only adds files applies at all of them.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from forkctl.series.patches.diffs import FileDiff, Parts, PatchError

_OWN_FOLDER = re.compile(r"llama[._-]cpp([._-].*)?", re.IGNORECASE)
_WHERE = "after the patch's name in patches/series or as an option of `forkctl import`"
_GIT_PREFIXES = frozenset("abciow12")


def locate(parts: Parts, tree: Collection[str], strip: int | None) -> Parts:
    """The diffs with their paths in the tree, in groups to apply one after the other.

    Within one diff of git's, renames and copies start from the files as they were before that whole diff.
    """
    files = set(tree)
    groups: list[list[FileDiff]] = []
    for part in parts:
        level = _level(part, files) if strip is None else strip
        before = set(files)
        groups.append([])
        for written in part:
            diff = _stripped(written, level, files)
            if any(_builds_on(diff, earlier, before) for earlier in groups[-1]):
                before = set(files)
                groups.append([])
            groups[-1].append(diff)
            if diff.kind in ("delete", "rename") and all(other.new != diff.old for other in groups[-1][:-1]):
                files.discard(diff.old)
            if diff.kind != "delete":
                files.add(diff.new)
    return groups


def better_level(part: Sequence[FileDiff], tree: Collection[str], line: int) -> str | None:
    """Advises the lowest strip level at which the tree has every file that the part changes.

    None unless the first of those is at `line`: the level in use is right for those before it.
    """
    needed = [diff for diff in part if diff.kind != "create"]
    for level in range(len(_split(needed[0].old))) if needed and needed[0].line == line else ():
        if all(_exists(diff, level, tree) for diff in needed):
            meant = _stripped(needed[0], level, tree).old
            how = f"`forkctl import -p{level}`, or `-p{level}` after the patch's name in patches/series"
            return f"If it means {meant}, give the strip level: {how}."
    return None


def _builds_on(diff: FileDiff, earlier: FileDiff, before: Collection[str]) -> bool:
    """Whether two diffs were put together, and the second needs the result of the first."""
    if diff.kind in ("modify", "delete"):
        return diff.old == earlier.new or (diff.old == earlier.old and earlier.kind != "copy")
    if earlier.kind == "delete":
        return False
    if diff.kind == "create" or diff.old != earlier.new:
        return diff.new == earlier.new
    edited = (
        diff.kind == "rename" and earlier.kind == "modify" and "dissimilarity index" not in earlier.fields
    )
    return edited or diff.old not in before or (diff.ids[0] == earlier.ids[1] != "")


def _split(name: str) -> list[str]:
    return re.split("/+", name)


def _at(name: str, level: int) -> str:
    return "/".join(part for part in _split(name)[level:] if part != ".")


def _exists(diff: FileDiff, level: int, files: Collection[str]) -> bool:
    names = (diff.old,) if diff.fields else (diff.old, diff.new)
    return diff.kind != "create" and any(_at(name, level) in files for name in names)


def _stripped(diff: FileDiff, level: int, files: Collection[str]) -> FileDiff:
    old, new = _at(diff.old, level), _at(diff.new, level)
    names = [name for name in (old, new) if name]
    if not names or (diff.kind in ("rename", "copy") and len(names) < 2):
        cause = f"-p{level} leaves nothing of the name {diff.new or diff.old}."
        raise PatchError(diff.line, cause, f"Correct the strip level, {_WHERE}.")
    if diff.kind in ("modify", "create", "delete"):
        if diff.fields and len(set(names)) > 1:
            cause = f"{old} becomes {new}, but there are no `rename from` and `rename to` lines."
            raise PatchError(diff.line, cause, "Add them, or give both the same name.")
        # As in GNU patch, of `x.orig` and `x` the one that exists is meant, or else the simpler.
        names = [name for name in names if name in files] or names
        old = new = min(names, key=lambda name: (name.count("/"), len(name.rpartition("/")[2]), len(name)))
        only_adds = not (diff.fields or diff.hunks[0].start or diff.hunks[0].old)
        if diff.kind == "modify" and old not in files and only_adds:
            diff = replace(diff, kind="create")
    for name in (old, new):
        if {"", "..", ".git"} & set(name.lower().split("/")):
            cause = f"{name} is outside llama.cpp/, or inside its .git."
            raise PatchError(
                diff.line, cause, f"Correct the name, or give a strip level such as -p2, {_WHERE}."
            )
    return replace(diff, old=old, new=new)


def _level(part: Sequence[FileDiff], files: Collection[str]) -> int:
    top = {name.partition("/")[0] for name in files}
    votes = {level: diff for diff in reversed(part) for level in _vote(diff, files, top)}
    if len(votes) == 1:
        return next(iter(votes))
    name = part[0].new or part[0].old
    unprefixed = all(diff.fields and diff.old == diff.new for diff in part)
    if not votes and unprefixed and not _OWN_FOLDER.match(name):
        return 0  # git diff --no-prefix
    if votes:
        (low, one), (high, other) = sorted(votes.items())[:2]
        line = max(one.line, other.line)
        cause = f"{one.new or one.old} needs the strip level -p{low}, but {other.new or other.old} needs -p{high}."
        fix = "Give all names the same prefix, and take out the files that are not llama.cpp's."
        raise PatchError(line, cause, fix)
    folders = _split(name)[:-1]
    if not any(diff.kind == "create" or not any(hunk.old for hunk in diff.hunks) for diff in part):
        return min(1, len(folders))  # no file is there, which is the better message
    choices = ", ".join(f"-p{level} for {_at(name, level)}" for level in range(len(folders) + 1)[-4:])
    raise PatchError(
        part[0].line,
        f"it is unclear how much of {name} is a prefix to strip.",
        f"Give the strip level, {_WHERE}: {choices}.",
    )


def _vote(diff: FileDiff, files: Collection[str], top: Collection[str]) -> Iterator[int]:
    """The strip level that one file's names show, if they do."""
    level = _prefix_length(diff, files, top)
    folders = _split(diff.new or diff.old)[:-1]
    own = next(
        (i for i, name in enumerate(folders) if i >= (level or 0) and _OWN_FOLDER.fullmatch(name)), None
    )
    if own is None or folders[level or 0] in top or (level is not None and _exists(diff, level, files)):
        yield from () if level is None else (level,)
    elif _exists(diff, own + 1, files) or (level is None and own == 0):
        yield own + 1  # made in a repository that holds llama.cpp as a folder


def _prefix_length(diff: FileDiff, files: Collection[str], top: Collection[str]) -> int | None:
    if "prefix" in diff.fields:
        return diff.fields["prefix"].count("/")
    names = [_split(name) for name in (diff.old, diff.new) if name]
    firsts = {name[0] for name in names}
    nested = all(len(name) > 1 for name in names)
    two_prefixes = len(firsts) == 2 and (diff.fields or firsts <= _GIT_PREFIXES)
    if nested and two_prefixes and names[0][1:] == names[1][1:]:
        return 1
    if nested and firsts <= {"a", "b"} and (len(names) == 1 or not firsts & set(top)):
        return 1
    if not nested or firsts & set(top):
        return 0
    if "." in firsts or _exists(diff, 1, files):
        return 1
    if len(names) == 2 and len(names[0]) == len(names[1]):
        differing = [i for i, (old, new) in enumerate(zip(*names, strict=True), 1) if old != new]
        return max((i for i in differing if i < len(names[0])), default=None)
    return None
