"""What the series hands to a build: a git tree, and a way to put it in a folder."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.errors import CommandError
from forkctl.fork import Fork
from forkctl.series import apply, commits
from forkctl.series.checkout import journal
from forkctl.series.checkout.repository import Checkout
from forkctl.series.git import Git, create_bare
from forkctl.series.patches import quilt, stack
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.upstream import fetching, store


@dataclass(frozen=True)
class SourceTree:
    git_dir: Path
    """A repository that holds `tree` and `upstream_commit`."""
    tree: str
    upstream_commit: str
    upstream_time: int
    patches: tuple[PatchFile, ...]
    unexported: bool
    """Whether the files differ from what `patches` make of upstream."""


def source_tree(fork: Fork, patches: Sequence[str] | None = None) -> SourceTree:
    """The fork as the developer has it, or else upstream with only the named patches."""
    with journal.exclusive(fork) as fork:
        if patches is None:
            series = quilt.load(fork)
            state = apply.synchronize(fork, series)
            checkout = Checkout(fork.checkout)
            exported = source_at(checkout.git, state.base, state.head, series)
            tree = checkout.snapshot()
            return replace(exported, tree=tree, unexported=tree != exported.tree)
        chosen = quilt.select(quilt.load(fork, warn=False), patches) if patches else ()
        base = fetching.fetch_pin(fork)
        entries = stack.build(
            base, chosen, fork=fork, fix="If it builds on an earlier patch, name that one too."
        )
        return source_at(store.repository(), base, stack.tip(base, entries), chosen)


def source_at(git: Git, base: str, head: str, patches: Sequence[PatchFile]) -> SourceTree:
    return SourceTree(
        git.git_dir, git.tree(head), base, commits.read(git, base).committed, tuple(patches), False
    )


def read_file(source: SourceTree, path: str) -> bytes | None:
    """None if the tree has no such file."""
    result = Git(source.git_dir).run("cat-file", "blob", f"{source.tree}:{path}", check=False)
    return result.stdout if result.returncode == 0 else None


def materialize(source: SourceTree, dest: Path) -> None:
    """Make `dest` hold exactly the tree, and write only the files that differ. The caller holds a lock.

    The index beside `dest` only spares reading unchanged files, so any state that a kill leaves is mended.
    """
    dest = dest.resolve()
    dest.mkdir(parents=True, exist_ok=True)
    git = replace(create_bare(dest.with_name(f".{dest.name}.index")), work_tree=dest)
    git = git.using(GIT_OBJECT_DIRECTORY=source.git_dir / "objects")
    (git.git_dir / "index.lock").unlink(missing_ok=True)
    if (dest / ".git").is_dir() and not (dest / ".git").is_symlink():
        shutil.rmtree(dest / ".git")
    (dest / ".git").unlink(missing_ok=True)
    try:
        git.run("read-tree", "--reset", source.tree)
    except CommandError:
        (git.git_dir / "index").unlink(missing_ok=True)
        git.run("read-tree", source.tree)
    git.run("update-index", "-q", "--refresh", check=False)
    git.run("clean", "-ffdxq")
    git.run("checkout-index", "--all", "--force", "--index")
