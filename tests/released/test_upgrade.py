"""A fork that the `init` of an earlier release makes is upgraded to today's, on real llama.cpp."""

import os
import re
import subprocess
import sys

import pytest

from forkctl import userfile
from forkctl.builds.profiles import load_profile
from forkctl.fork import Fork
from forkctl.series.patches import quilt
from forkctl.series.template import RECORD, Template, bundled_fork
from forkctl.series.upgrade.names import FOLDED
from tests.conftest import ROOT
from tests.series.world import commit, files_of, git

FIRST, SECOND = "217af84", "e910d44"

pytestmark = pytest.mark.slow


def stored(root):
    files = {name: files_of(root / name) for name in ("patches", "builds", "matrices", ".github")}
    return files | {name: (root / name).read_bytes() for name in ("fork.yaml", RECORD)}


@pytest.fixture(params=[FIRST, SECOND])
def old(request, tmp_path, user_cache):
    """Runs the release itself, from this repository's history."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit of the release, {request.param}")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], cwd=release, input=archive.stdout, check=True)

    def run(*words, status=0):
        command, env = [sys.executable, "-m", "forkctl", *words], os.environ | {"PYTHONPATH": str(release)}
        result = subprocess.run(command, cwd=release, env=env, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.mark.parametrize("options", [[], ["--empty"]])
def test_an_untouched_fork_becomes_what_init_now_makes(old, forkctl, tmp_path, options):
    old("init", root := tmp_path / "old", *options)
    for name, text in Template.of(Fork.load(root)).files.items():
        assert (root / name).read_bytes() == text.encode()
    forkctl("upgrade", cwd=root)
    forkctl("init", tmp_path / "new", *options)
    assert stored(root) == stored(tmp_path / "new")
    assert "up to date" in forkctl("upgrade", cwd=root).stdout


def test_the_users_patch_and_edits_are_kept(old, forkctl, tmp_path):
    old("init", root := tmp_path / "old")
    checkout = root / "llama.cpp"
    old("-C", root, "apply")
    commit(checkout, git(checkout, "log", "-1", "--format=%B"), {"EDIT": "in a bundled patch\n"}, "--amend")
    commit(checkout, "My own", {"OWN": "in my patch\n"})
    old("-C", root, "export")
    names = re.findall(r"(?m)^(\S+)\.patch", (root / "patches/series").read_text())
    known = {*FOLDED, *(patch.name for patch in quilt.load(bundled_fork()))}
    names = [name for name in names if f"{name}.patch" in known]
    (root / "builds/mine.yaml").write_text(f"patches: [{', '.join(names)}]\n")
    (root / "matrices/mine.yaml").write_text(f"build: [{', '.join(f'cpu:upto={name}' for name in names)}]\n")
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
    listed = load_profile(fork, "mine").patches
    assert len(quilt.select(quilt.load(fork), listed)) == len(listed)
    assert userfile.read(root / "matrices/mine.yaml").data["build"] == [f"cpu:upto={name}" for name in listed]
    assert "format 2" in old("-C", root, "apply", status=2).stderr
