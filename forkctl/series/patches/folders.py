"""The files that a patch adds, which lie as real files in patches/NAME/, beside NAME.patch."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from forkctl.errors import ForkctlError
from forkctl.series import commits
from forkctl.series.commits import Commit
from forkctl.series.git import Git, scratch

PLAIN, EXECUTABLE, LINK = "100644", "100755", "120000"

# What editors, file managers and tools leave behind, and patch files, which `series` lists or not.
_NOT_SOURCE = re.compile(
    r".*(~|\.(orig|rej|bak|tmp|patch|diff|kate-swp)|:Zone\.Identifier)|#.*#|\.[#_].*|\..*\.(sw[a-p]|new)"
    r"|\.(DS_Store|git|idea|vscode|cache|directory|nfs\w+)|Thumbs\.db|desktop\.ini|__pycache__",
    re.DOTALL,
)
_STEERS_GIT = (".gitignore", ".gitattributes", ".gitmodules")


class NewFile(NamedTuple):
    path: str
    """In llama.cpp, and in the folder."""
    mode: str
    content: bytes


class TakenError(ForkctlError):
    """The tree has another file where a patch adds one."""


def read(folder: Path) -> tuple[NewFile, ...]:
    return tuple(sorted(_walk(folder, folder))) if folder.is_dir() else ()


def _walk(top: Path, folder: Path) -> Iterator[NewFile]:
    for path in folder.iterdir():
        name = path.relative_to(top).as_posix()
        if _NOT_SOURCE.fullmatch(path.name):
            continue
        if path.is_symlink():
            yield NewFile(name, LINK, os.fsencode(os.readlink(path)))  # noqa: PTH115 (Path would tidy it)
        elif path.is_dir():
            yield from _walk(top, path)
        elif path.is_file():
            yield NewFile(name, EXECUTABLE if path.stat().st_mode & 0o100 else PLAIN, path.read_bytes())


def make_executable(path: Path) -> None:
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)


def split(git: Git, commit: Commit) -> tuple[str, tuple[NewFile, ...]]:
    """The commit's tree without the files that go in a folder, and those files. `git` is a scratch repository.

    What would not come back from the fork's own repository or from a wheel stays in the diff.
    """
    options = ("-r", "-z", "--find-renames", "-l0", "--diff-filter=A")
    items = git.fields("diff-tree", *options, commit.parents[0], commit.tree)
    added = {
        path: (mode, id)
        for (_, mode, _, id, _), path in zip(map(str.split, items[::2]), items[1::2], strict=True)
        if mode in (PLAIN, EXECUTABLE)
        and not any(_NOT_SOURCE.fullmatch(part) or part in _STEERS_GIT for part in path.split("/"))
    }
    if not added:
        return commit.tree, ()
    contents = commits.read_blobs(git, [id for _, id in added.values()])
    files = sorted(NewFile(path, mode, contents[id]) for path, (mode, id) in added.items())
    return git.edit_tree(commit.tree, dict.fromkeys(added)), tuple(files)


def add(git: Git, tree: str, files: Sequence[NewFile]) -> str:
    """The tree with these files. `git` is a scratch repository."""
    if not files:
        return tree
    ids = commits.write_blobs(git, [file.content for file in files])
    result = git.edit_tree(tree, {file.path: (file.mode, id) for file, id in zip(files, ids, strict=True)})
    for taken in (path for path, letter in git.changes(tree, result).items() if letter != "A"):
        new = next(f.path for f in files if _overlap(PurePosixPath(f.path), PurePosixPath(taken)))
        raise TakenError(f"{new} is to be new, but {'it' if new == taken else taken} exists already.")
    return result


def _overlap(one: PurePosixPath, other: PurePosixPath) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def as_diff(files: Sequence[NewFile]) -> bytes:
    """`git am` takes the carriage returns out of text, so a file that has one is written as a binary file."""
    diff = b""
    with scratch() as git:
        empty = git.text("mktree", input=b"")
        for attribute, has_cr in (("!diff", False), ("-diff", True)):
            if group := [file for file in files if (b"\r" in file.content) == has_cr]:
                (git.git_dir / "info" / "attributes").write_text(f"* {attribute}\n")
                diff += git.run(
                    "diff-tree", "-r", "--binary", "--full-index", empty, add(git, empty, group)
                ).stdout
    return diff
