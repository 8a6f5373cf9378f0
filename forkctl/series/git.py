"""Runs git so that no configuration, hook, attribute or variable of the user changes the result."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from forkctl import process
from forkctl.errors import CommandError, ForkctlError

_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    f"core.attributesFile={os.devnull}",
    "core.autocrlf=false",
    "core.fsmonitor=false",
    "core.ignoreStat=false",
    "core.splitIndex=false",
    "gc.auto=0",
    "maintenance.auto=false",
)
_VERBATIM = "* -text -filter -ident -working-tree-encoding\n"

# What reaching a server may need: proxies, certificates, keys and credential helpers.
_NETWORK_VARIABLES = (
    "GIT_ALLOW_PROTOCOL",
    "GIT_ASKPASS",
    "GIT_CONFIG",
    "GIT_HTTP",
    "GIT_PROXY",
    "GIT_SSH",
    "GIT_SSL",
)


@dataclass(frozen=True)
class Git:
    """A repository. It is always named, never discovered, so an enclosing one is never mistaken for it."""

    git_dir: Path
    work_tree: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    user_config: bool = False
    """Whether the user's own configuration holds, as it must for fetching."""

    @property
    def objects(self) -> Path:
        return Path(self.variables.get("GIT_OBJECT_DIRECTORY", self.git_dir / "objects"))

    def using(self, **variables: str | Path) -> Self:
        return replace(self, variables={**self.variables, **{k: str(v) for k, v in variables.items()}})

    def run(self, *args: str | Path, input: bytes | None = None, check: bool = True) -> process.Result:
        settings = [part for setting in _SETTINGS for part in ("-c", setting)]
        try:
            return process.run(
                ["git", *settings, *args],
                cwd=self.work_tree or self.git_dir,
                env=self._environment(),
                input=input,
                check=check,
            )
        except CommandError as error:
            if not shutil.which("git"):
                raise ForkctlError("git is not installed.", "Install git 2.32 or later.") from None
            failure = CommandError(["git", *map(str, args)], error.returncode, error.output)
            if is_disk_full(error.output):
                failure.fix = "Free some disk (`forkctl clean` shows what can go), then try again."
            raise failure from None

    def text(self, *args: str | Path, input: bytes | None = None) -> str:
        return self.run(*args, input=input).text

    def fields(self, *args: str | Path) -> list[str]:
        """The output of a command that was given `-z`."""
        return [os.fsdecode(item) for item in self.run(*args).stdout.split(b"\0") if item]

    def resolve(self, revision: str) -> str | None:
        result = self.run("rev-parse", "--quiet", "--verify", "--end-of-options", revision, check=False)
        return result.text if result.returncode == 0 else None

    def tree(self, revision: str) -> str:
        return self.text("rev-parse", f"{revision}^{{tree}}")

    def is_ancestor(self, commit: str, of: str) -> bool:
        return not self.run("merge-base", "--is-ancestor", commit, of, check=False).returncode

    def changes(self, old: str, new: str) -> dict[str, str]:
        """The paths that differ between two trees, each with its letter: A, D, M or T."""
        items = self.fields("diff-tree", "-r", "-z", "--no-renames", "--name-status", old, new)
        return dict(zip(items[1::2], items[::2], strict=True))

    def edit_tree(self, tree: str, entries: Mapping[str, tuple[str, str] | None]) -> str:
        """The tree with a mode and an id at each path, or with None no file. Uses the index."""
        rows = (f"{' '.join(entry or ('0', '0' * 40))}\t{path}\0" for path, entry in entries.items())
        self.run("read-tree", tree)
        self.run("update-index", "-z", "--index-info", input=os.fsencode("".join(rows)))
        return self.text("write-tree")

    def _environment(self) -> dict[str, str]:
        kept = _NETWORK_VARIABLES if self.user_config else ()
        env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith(kept)}
        if not self.user_config:
            env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        if self.work_tree:
            env["GIT_WORK_TREE"] = str(self.work_tree)
        return env | {
            "GIT_DIR": str(self.git_dir),
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_COMMITTER_NAME": "forkctl",
            "GIT_COMMITTER_EMAIL": "forkctl@localhost",
            "GIT_TERMINAL_PROMPT": "0",
            "GCM_INTERACTIVE": "never",
            "SSH_ASKPASS": "false",  # with the next line, ssh fails where it would ask
            "SSH_ASKPASS_REQUIRE": "force",
            "LC_ALL": "C",
            **self.variables,
        }


def is_disk_full(output: str) -> bool:
    causes = ("No space left on device", "Disk quota exceeded", "Out of diskspace", "File too large")
    return any(cause in output for cause in causes)


def create_bare(git_dir: Path) -> Git:
    """An empty repository that converts no file. Unlike `git init`, it owes nothing to git's defaults."""
    for folder in ("objects/pack", "refs", "info"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    (git_dir / "info" / "attributes").write_text(_VERBATIM)
    (git_dir / "HEAD").write_text("ref: refs/heads/fork\n")
    return Git(git_dir)


@contextlib.contextmanager
def scratch(objects: Path | None = None) -> Iterator[Git]:
    """A repository with no settings and an index of its own, which reads and writes another's objects."""
    with tempfile.TemporaryDirectory(prefix="forkctl-") as folder:
        empty = Path(folder).resolve() / "tree"
        empty.mkdir()
        git = replace(create_bare(empty.with_name("git")), work_tree=empty)
        yield git.using(GIT_OBJECT_DIRECTORY=objects) if objects else git


@contextlib.contextmanager
def borrowing(*others: Git) -> Iterator[Git]:
    """A scratch repository that reads the objects of several others, and writes to none of them."""
    with scratch() as git:
        (git.objects / "info").mkdir()
        paths = (os.fsencode(other.objects) + b"\n" for other in others if other.objects.is_dir())
        (git.objects / "info" / "alternates").write_bytes(b"".join(paths))
        yield git
