"""A small upstream repository and a fork of it, worked on with real git."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from forkctl.fork import Fork
from forkctl.series.apply import apply
from forkctl.series.export import export

IDENTITY = {
    "GIT_AUTHOR_NAME": "Ada",
    "GIT_AUTHOR_EMAIL": "ada@example.com",
    "GIT_AUTHOR_DATE": "1700000000 +0100",
    "GIT_COMMITTER_NAME": "Cy",
    "GIT_COMMITTER_EMAIL": "cy@example.com",
    "GIT_COMMITTER_DATE": "1700000500 +0000",
    "GIT_EDITOR": "true",
    "GIT_CONFIG_GLOBAL": os.devnull,
}


def git(cwd, *args, input=None, check=True, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | IDENTITY | variables
    result = subprocess.run(["git", *map(str, args)], cwd=cwd, env=env, input=input, capture_output=True)
    assert not check or result.returncode == 0, result.stderr
    return result.stdout.decode().strip()


def source(name, **changed):
    """Thirty numbered lines; `l5="x"` replaces the fifth."""
    return "".join(changed.get(f"l{n}", f"{name} line {n}") + "\n" for n in range(1, 31))


def commit(repo, message, files, *options):
    for name, content in files.items():
        path = repo / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    git(repo, "add", "--all")
    git(repo, "commit", "-q", "-m", message, *options)
    return git(repo, "rev-parse", "HEAD")


def files_of(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and ".git" not in p.relative_to(folder).parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def age(folder):
    """Backdate every file, so that `written` can tell which ones are written afterwards."""
    for name in files_of(folder):
        os.utime(folder / name, (1e9, 1e9))


def written(folder):
    return {name for name in files_of(folder) if (folder / name).stat().st_mtime != 1e9}


@dataclass
class World:
    """The fork has pad.patch, which changes line 5 of src/kv.cpp, and pin.patch, line 5 of src/server.cpp."""

    folder: Path

    @classmethod
    def create(cls, folder):
        world = cls(folder)
        git(folder, "init", "-q", "--template=", "-b", "master", "upstream")
        commit(world.upstream, "Start", {"README": "readme\n", ".gitignore": "*.o\n"})
        files = {f"src/{name}.cpp": source(name) for name in ("kv", "server", "other")}
        base = commit(world.upstream, "Add sources", files | {"run.bat": "one\r\ntwo\r\n"})
        world.patches.mkdir(parents=True)
        for name, file, message in (
            ("pad", "kv", "Pad more\n\nWhy.\n\nUpstream-Status: Pending"),
            ("pin", "server", "Pin the thread"),
        ):
            commit(world.upstream, message, {f"src/{file}.cpp": source(file, l5=name)})
            text = git(world.upstream, "format-patch", "-1", "--stdout")
            (world.patches / f"{name}.patch").write_text(text + "\n")
        git(world.upstream, "reset", "-q", "--hard", base)
        world.list("pad.patch", "pin.patch")
        (world.root / "fork.yaml").write_text(
            f"# my fork\nupstream:\n  url: ../upstream\n  commit: {base}  # tested\n"
        )
        return world

    @property
    def upstream(self):
        return self.folder / "upstream"

    @property
    def root(self):
        return self.folder / "fork"

    @property
    def patches(self):
        return self.root / "patches"

    @property
    def checkout(self):
        return self.root / "llama.cpp"

    @property
    def fork(self):
        return Fork.load(self.root)

    def list(self, *lines):
        (self.patches / "series").write_text("".join(f"{line}\n" for line in lines))

    def git(self, *args, **options):
        return git(self.checkout, *args, **options)

    def subjects(self):
        return self.git("log", "--reverse", "--format=%s", "upstream..").splitlines()

    def advance(self, name="kv", message="Upstream moves", **changed):
        return commit(self.upstream, message, {f"src/{name}.cpp": source(name, **changed)})

    def definition(self):
        """fork.yaml and patches/."""
        return files_of(self.patches) | {"fork.yaml": (self.root / "fork.yaml").read_bytes()}

    def saved(self):
        return self.git("for-each-ref", "--format=%(refname)", "refs/forkctl/saved").split()

    def export_and_reapply(self):
        """Export, then make the checkout anew from patches/ alone."""
        result = export(self.fork)
        aside = self.folder / f"aside-{len(list(self.folder.iterdir()))}"
        self.checkout.rename(aside)
        apply(self.fork)
        shown = ("log", "--format=%T %an <%ae> %aI %B", "upstream..")
        assert self.git(*shown) == git(aside, *shown)
        return result
