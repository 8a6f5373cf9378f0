"""A fork that the `init` of release 0.1.0 makes is upgraded to today's, on real llama.cpp."""

import os
import subprocess
import sys

import pytest

from forkctl.fork import Fork
from forkctl.series.template import RECORD, Template, bundled_fork
from tests.conftest import ROOT
from tests.series.world import commit, files_of, git

RELEASE = "217af84"

pytestmark = pytest.mark.slow


def stored(root):
    files = {name: files_of(root / name) for name in ("patches", "builds", "matrices", ".github")}
    return files | {name: (root / name).read_bytes() for name in ("fork.yaml", RECORD)}


@pytest.fixture
def old_init(tmp_path, user_cache):
    """Runs the release itself, from this repository's history."""
    release = tmp_path / "release"
    release.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)

    def run(folder, *options):
        if archive.returncode:
            pytest.skip("this clone lacks the commit of release 0.1.0")
        subprocess.run(["tar", "-x"], cwd=release, input=archive.stdout, check=True)
        command = [sys.executable, "-m", "forkctl", "init", folder, *options]
        subprocess.run(command, cwd=release, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
        assert not (folder / RECORD).exists()
        return folder

    return run


@pytest.mark.parametrize("options", [[], ["--empty"]])
def test_an_untouched_fork_becomes_what_init_now_makes(old_init, forkctl, tmp_path, options):
    root = old_init(tmp_path / "old", *options)
    for name, text in Template.of(Fork.load(root)).files.items():
        assert (root / name).read_bytes() == text.encode()
    forkctl("upgrade", cwd=root)
    forkctl("init", tmp_path / "new", *options)
    assert stored(root) == stored(tmp_path / "new")
    assert "up to date" in forkctl("upgrade", cwd=root).stdout


def test_the_users_patch_and_edits_are_kept(old_init, forkctl, tmp_path):
    root = old_init(tmp_path / "old")
    checkout = root / "llama.cpp"
    forkctl("apply", cwd=root)
    commit(checkout, git(checkout, "log", "-1", "--format=%B"), {"EDIT": "in a bundled patch\n"}, "--amend")
    commit(checkout, "My own", {"OWN": "in my patch\n"})
    forkctl("export", cwd=root)
    with (root / "fork.yaml").open("a") as file:
        file.write("name: mine\n")
    forkctl("upgrade", cwd=root)
    forkctl("export", "--check", cwd=root)

    forkctl("init", tmp_path / "new")
    forkctl("apply", cwd=tmp_path / "new")
    assert git(checkout, "log", "-1", "--format=%s") == "My own"
    git(checkout, "rm", "-q", "EDIT", "OWN")
    assert git(checkout, "write-tree") == git(tmp_path / "new/llama.cpp", "rev-parse", "HEAD^{tree}")
    fork, bundled = Fork.load(root), bundled_fork()
    assert (fork.name, fork.upstream, fork.variables) == ("mine", bundled.upstream, bundled.variables)
