"""The llama.cpp/ folder: an ordinary git repository, in which the developer may be at work."""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath

from forkctl import storage
from forkctl.errors import ForkctlError
from forkctl.series import commits
from forkctl.series.checkout import branches
from forkctl.series.checkout.branches import BRANCH, UPSTREAM_BRANCH
from forkctl.series.checkout.hidden import Hidden
from forkctl.series.checkout.state import State
from forkctl.series.git import Git, create_bare

log = logging.getLogger(__name__)

_EXPORTED = "refs/forkctl/exported"
_TODO = "refs/forkctl/todo"
_LABELS = "refs/remotes/patches/"

# The branch `fork` tracks `upstream`, so that a bare `git rebase -i` offers exactly the patches.
_CONFIG = """\
[core]
\trepositoryformatversion = 0
\tbare = false
\tlogAllRefUpdates = true
\tautocrlf = false
[branch "fork"]
\tremote = .
\tmerge = refs/heads/upstream
[log]
\tdecorate = short
[rebase]
\tautoSquash = true
"""
_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "sequencer": "cherry-pick",
    "BISECT_LOG": "bisect",
}


@dataclass(frozen=True)
class Checkout:
    root: Path

    @property
    def git(self) -> Git:
        return Git(self.root / ".git", self.root)

    @property
    def _private(self) -> Path:
        return self.root / ".git" / "forkctl"

    def create(self) -> None:
        create_bare(self.git.git_dir)
        (self.git.git_dir / "config").write_text(_CONFIG)
        self._private.mkdir()

    def state(self) -> State | None:
        """None unless forkctl made this checkout."""
        path = self._private / "state.json"
        if not path.is_file():
            return None
        try:
            data = json.loads(path.read_text())
            storage.check_format(data["format"], State.format, path)
            return State.from_json(data)
        except (ValueError, KeyError, TypeError):
            raise ForkctlError(
                f"{path} is damaged.", "Move llama.cpp/ aside and run `forkctl apply`."
            ) from None

    def record(self, state: State) -> None:
        old, tip = self.state(), self.git.resolve(UPSTREAM_BRANCH)
        if tip != state.marked_base:
            if tip and tip != (old and old.marked_base):
                self.rescue(tip, UPSTREAM_BRANCH)
            self.git.run("update-ref", UPSTREAM_BRANCH, state.marked_base)
        self.git.run("update-ref", _EXPORTED, state.head)  # keeps it from `git gc`
        if state.rebase and state.rebase.command != "rebase":
            todo = [part for entry in state.rebase.todo for part in ("-p", entry.commit)]
            author = self.git.using(GIT_AUTHOR_NAME="forkctl", GIT_AUTHOR_EMAIL="forkctl@localhost")
            holder = author.text(
                "commit-tree", "--no-gpg-sign", *todo, "-m", "To merge", f"{state.head}^{{tree}}"
            )
            self.git.run("update-ref", _TODO, holder)  # likewise
        elif self.git.resolve(_TODO):
            self.git.run("update-ref", "-d", _TODO)
        self._label(state)
        self.remember(state)

    def _label(self, state: State) -> None:
        """`git log` shows these refs beside the commits, and `git commit --fixup patches/NAME` takes them."""
        entries = state.rebase.done if state.rebase else state.entries
        labels = {_LABELS + re.sub(r"[^\w+-]+", "-", PurePath(name).stem): commit for name, commit in entries}
        stale = set(self.git.text("for-each-ref", "--format=%(refname)", _LABELS).split()) - labels.keys()
        rows = [f"delete {ref}\n" for ref in stale] + [f"update {ref} {id}\n" for ref, id in labels.items()]
        self.git.run("update-ref", "--stdin", input="".join(rows).encode())

    def remember(self, state: State) -> None:
        storage.write_atomically(self._private / "state.json", json.dumps(asdict(state)))

    def require_ready(self, state: State, head: str | None) -> None:
        """Refuses if recording the state, or moving to `head`, would fail or disturb other work."""
        self.require_idle()
        targets = {UPSTREAM_BRANCH: state.marked_base, _EXPORTED: state.head}
        if head:
            targets[BRANCH] = head
        branches.require_unused(self.git, targets)
        branches.require_writable(self.git, targets)

    def head(self) -> str:
        if commit := self.git.resolve("HEAD^{commit}"):
            return commit
        back = "fork" if self.git.resolve(BRANCH) else f"-C fork {_EXPORTED}"
        raise ForkctlError("llama.cpp/ is on a branch that has no commit.", f"Run `git switch {back}` there.")

    def branch(self) -> str:
        """Empty if HEAD is detached."""
        return self.git.run("symbolic-ref", "--quiet", "HEAD", check=False).text

    def operation(self) -> str | None:
        """The git command that the developer is in the middle of."""
        return next((name for file, name in _OPERATIONS.items() if (self.git.git_dir / file).exists()), None)

    def require_idle(self) -> None:
        if name := self.operation():
            leave = "reset" if name == "bisect" else "--abort"
            raise ForkctlError(
                f"A `git {name}` is in progress in llama.cpp/.",
                f"Finish it, or run `git {name} {leave}` there.",
            )

    def uncommitted(self, *, untracked: bool) -> list[str]:
        mode = "--untracked-files=all" if untracked else "--untracked-files=no"
        options = (*self._ignore_rules(), "--no-optional-locks")
        status = (*options, "status", "--porcelain", "-z", "--no-renames", mode)
        if not (hidden := Hidden.find(self.git)).names:
            return [row[3:] for row in self.git.fields(*status)]
        with self.index_copy() as (git, _):
            hidden.reveal(git)
            return [row[3:] for row in git.fields(*status)]

    def unexported_commits(self, state: State) -> list[str] | None:
        """The subjects of new and changed commits; None if the history is as exported, ids apart."""
        head = self.head()
        if head == state.head:
            return None
        ids = self.git.text("rev-list", "--reverse", f"{state.base}..{head}").split()
        now = [(c.tree, c.description) for c in (commits.read(self.git, id) for id in ids)]
        then = [(c.tree, c.description) for c in (commits.read(self.git, e.commit) for e in state.entries)]
        return None if ids and now == then else [item[1].subject for item in now if item not in then]

    def snapshot(self, *, untracked: bool = True) -> str:
        """The tree of the files as they are now. The developer's index is only read."""
        # Git rereads every file that is as new as the index, which in a fresh checkout is most of them.
        # The refreshed copy is therefore kept for as long as the developer's index stays the same.
        index = self.git.git_dir / "index"
        stat = index.stat() if index.exists() else None
        kept = (
            self._private / f"index-{storage.digest(stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size))}"
        )
        with self.index_copy(kept if kept.exists() else index) as (git, copy):
            if stat and not kept.exists() and time.time() > stat.st_mtime + 1:
                git.run("update-index", "-q", "--unmerged", "--refresh", "--force-write-index", check=False)
                for old in self._private.glob("index-*"):
                    old.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    os.link(copy, kept)
            Hidden.find(git).reveal(git)
            whole = ("-c", "core.sparseCheckout=false")
            git.run(*whole, *self._ignore_rules(), "add", "--all" if untracked else "--update")
            return git.text("write-tree")

    def staged(self) -> str:
        """The tree of the index. Empty during a conflict."""
        with self.index_copy() as (git, _):
            return git.run("write-tree", check=False).text

    def save(self) -> None:
        """Put all work under a ref: the commits, then what is staged, then the files."""
        head = self.head()
        for tree, subject in ((self.staged(), "Staged changes"), (self.snapshot(), "Uncommitted changes")):
            if tree and tree != self.git.tree(head):
                about = commits.Description(
                    "forkctl", "forkctl@localhost", int(time.time()), "+0000", subject, ""
                )
                head = commits.write(self.git, tree, head, about)
        self.keep(head)

    def keep(self, commit: str, what: str = "your work") -> None:
        ref = f"refs/forkctl/saved/{commit[:9]}"
        self.git.run("update-ref", ref, commit)
        log.warning("Saved %s in llama.cpp/ as %s; see it with `git log -p %s`.", what, ref, ref)

    def rescue(self, commit: str, branch: str = "") -> None:
        """Keep a commit that no ref would lead to once `branch` has moved."""
        if not branches.is_held(self.git, commit, apart_from=branch):
            self.keep(commit)

    @contextlib.contextmanager
    def index_copy(self, original: Path | None = None) -> Iterator[tuple[Git, Path]]:
        """Git on a copy of the index, so that a kill leaves no lock in the developer's way."""
        with tempfile.TemporaryDirectory(dir=self._private, prefix="tmp-") as folder:
            copy = Path(folder) / "index"
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(original or self.git.git_dir / "index", copy)
            yield self.git.using(GIT_INDEX_FILE=copy), copy

    def remove_leftovers(self) -> None:
        """After forkctl was killed while it moved the checkout."""
        for lock in (self.git.git_dir / "HEAD.lock", *self.git.git_dir.glob("refs/**/*.lock")):
            lock.unlink(missing_ok=True)
        for folder in self._private.glob("tmp-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def ignore(self, name: str) -> bool:
        """Keeps a file at the top out of commits and builds. False if it is tracked, and so not forkctl's."""
        if self.git.text("ls-files", "--", name):
            return False
        path, rule = self.git.git_dir / "info" / "exclude", f"/{name}".encode()
        if rule not in (rules := path.read_bytes().splitlines() if path.exists() else []):
            storage.write_atomically(path, b"\n".join([*rules, rule, b""]))
        return True

    def setting(self, *key: str) -> str:
        """From the user's own git configuration. Empty if it is not set."""
        return replace(self.git, user_config=True).run("config", *key, check=False).text

    def _ignore_rules(self) -> tuple[str, ...]:
        """Their editor's files are not part of the fork."""
        path = self.setting("--path", "core.excludesFile")
        return ("-c", f"core.excludesFile={path}") if path else ()
