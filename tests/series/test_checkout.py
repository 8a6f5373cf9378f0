"""No state of the checkout costs a commit, and no failure leaves one that forkctl cannot get out of."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from forkctl.errors import ForkctlError
from forkctl.series import rebase, sequence
from forkctl.series.apply import apply
from forkctl.series.checkout import journal, move
from forkctl.series.export import export
from forkctl.series.source import read_file, source_tree
from tests.series.world import commit, files_of, git, source


def an_export(world):
    commit(world.checkout, "New", {"new": "x\n"})
    return lambda: export(world.fork)


def an_apply(world):
    world.list("pin.patch")
    return lambda: apply(world.fork)


def a_rebase(world):
    world.advance(l20="theirs")
    return lambda: rebase.start(world.fork, "master")


def stop(world):
    world.advance(l5="theirs")
    with pytest.raises(sequence.ConflictError):
        rebase.start(world.fork, "master")


def refuses(world, operation, cause):
    def everything():
        refs = world.git("for-each-ref", "refs/heads")
        return world.definition(), files_of(world.checkout), refs, journal.is_interrupted(world.fork)

    before = everything()
    with pytest.raises(ForkctlError, match=cause):
        operation()
    assert everything() == before


@pytest.mark.parametrize("prepare", [an_export, an_apply, a_rebase])
def test_a_commit_on_the_branch_upstream_is_saved(world, prepare, caplog):
    world.git("switch", "upstream")
    mine = commit(world.checkout, "Mine", {"a": "x"})
    world.git("switch", "fork")
    prepare(world)()
    assert world.saved() == [f"refs/forkctl/saved/{mine[:9]}"]
    assert mine[:9] in caplog.text
    assert world.git("rev-parse", "upstream") == world.fork.upstream.commit


@pytest.mark.parametrize("how", [("--detach",), ("-c", "look")])
def test_an_export_from_an_earlier_patch_deletes_nothing(world, how):
    world.git("switch", *how, "HEAD~")
    refuses(world, lambda: export(world.fork), r"would delete pin\.patch")
    world.git("switch", "-C", "fork")
    assert export(world.fork).changes["pin.patch"] == "removed"


def test_commits_exported_from_no_branch_are_not_stranded(world):
    world.git("switch", "--detach")
    mine = commit(world.checkout, "Mine", {"a": "x"})
    export(world.fork)
    assert world.git("rev-parse", *world.saved()) == mine


@pytest.mark.parametrize(("branch", "rebasing"), [("fork", False), ("fork", True), ("upstream", False)])
def test_a_branch_in_another_worktree_is_not_moved(world, branch, rebasing):
    other = world.folder / "other"
    world.git("switch", "--detach")
    world.git("worktree", "add", other, branch)
    if rebasing:
        git(other, "rebase", "--exec", "false", "upstream", check=False)
    operation = a_rebase(world)
    refuses(world, operation, f"`{branch}` of llama.cpp/ is in use")
    shutil.rmtree(other)
    operation()


def test_a_worktree_on_the_pin_does_not_stop_an_export(world):
    world.git("worktree", "add", world.folder / "other", "upstream")
    assert an_export(world)().changes


@pytest.mark.parametrize("lock", ["index.lock", "HEAD.lock", "refs/heads/upstream.lock"])
def test_a_running_git_command_is_not_overrun(world, lock):
    (world.checkout / ".git" / lock).touch()
    refuses(world, a_rebase(world), "lock")


def test_a_branch_that_takes_the_name_of_ours_is_named(world):
    world.git("branch", "-m", "upstream", "upstream/master")
    refuses(world, a_rebase(world), "upstream/master")


def test_a_branch_without_commits_has_a_way_back(world):
    world.git("update-ref", "-d", "refs/heads/fork")
    operation = an_apply(world)
    refuses(world, operation, "git switch -C fork refs/forkctl/exported")
    world.git("switch", "-C", "fork", "refs/forkctl/exported")
    operation()


def test_commits_made_at_a_conflict_become_patches(world):
    stop(world)
    resolved = commit(world.checkout, "Resolved", {"src/kv.cpp": source("kv", l5="both")})
    commit(world.checkout, "A fix\n\nWhy.", {"fix": "x\n"}, "--author", "Bo <bo@example.com>")
    (world.checkout / "README").write_text("whose?")
    refuses(world, lambda: sequence.resume(world.fork), "unclear which patch")
    world.git("restore", "README")
    assert sequence.resume(world.fork).patches == ("pad.patch", "a-fix.patch", "pin.patch")
    assert world.git("log", "-1", "--format=%an %b", "HEAD~") == "Bo Why."
    assert world.git("rev-parse", *world.saved()) == resolved
    assert not world.export_and_reapply().changes


def test_committed_markers_reach_no_patch(world):
    stop(world)
    commit(world.checkout, "Too early", {})
    commit(world.checkout, "Resolved", {"src/kv.cpp": source("kv", l5="both")})
    assert sequence.resume(world.fork).patches == ("pad.patch", "pin.patch")
    assert "-theirs\n+both\n" in (world.patches / "pad.patch").read_text()


def test_abort_saves_the_resolution_of_an_earlier_conflict(world):
    world.advance("server", l5="theirs")
    stop(world)
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
    with pytest.raises(sequence.ConflictError):
        sequence.resume(world.fork)
    sequence.abort(world.fork)
    assert "both" in world.git("show", f"{world.saved()[0]}:src/kv.cpp")


@pytest.mark.parametrize("mark", ["--skip-worktree", "--assume-unchanged"])
def test_a_hidden_edit_is_built_refused_and_saved(world, mark):
    world.git("update-index", mark, "src/kv.cpp", "README")
    marks = world.git("ls-files", "-v")
    (world.checkout / "src/kv.cpp").write_text("mine")
    assert read_file(source_tree(world.fork), "src/kv.cpp") == b"mine"
    operation = a_rebase(world)
    refuses(world, operation, r"`git status` hides src/kv\.cpp")
    apply(world.fork, force=True)
    assert world.git("show", f"{world.saved()[0]}:src/kv.cpp") == "mine"
    operation()
    assert (world.checkout / "src/kv.cpp").read_text() == source("kv", l5="pad", l20="theirs")
    assert world.git("ls-files", "-v") == marks


def test_a_resolution_is_seen_with_ignore_stat(world):
    world.git("config", "core.ignoreStat", "true")
    stop(world)
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="first try"))
    world.git("add", "src/kv.cpp")
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
    sequence.resume(world.fork)
    assert "+both\n" in (world.patches / "pad.patch").read_text()


@pytest.mark.parametrize("index", ["--no-sparse-index", "--sparse-index"])
def test_a_conflict_outside_a_sparse_checkout_deletes_no_file(world, index):
    world.git("sparse-checkout", "set", index, "docs")
    stop(world)
    refuses(world, lambda: sequence.resume(world.fork), "markers remain")
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
    sequence.resume(world.fork)
    assert world.git("diff", "--name-status", "upstream") == "M\tsrc/kv.cpp\nM\tsrc/server.cpp"
    assert "+both\n" in (world.patches / "pad.patch").read_text()
    assert not (world.checkout / "src/other.cpp").exists()


def test_links_stay_links(world):
    world.advance("server", l5="pin")
    links = [world.patches / "pad.patch", world.patches / "series", world.root / "fork.yaml"]
    for link in (*links, world.patches / "pin.patch"):
        link.symlink_to(link.rename(world.folder / link.name))
    a_rebase(world)()
    assert all(link.is_symlink() for link in links)
    assert (world.folder / "series").read_text() == "pad.patch\n"
    assert (world.folder / "pin.patch").exists()
    assert not apply(world.fork).changed


@pytest.mark.parametrize("name", ["patches", "llama.cpp", ".forkctl"])
def test_a_folder_on_another_file_system(fresh, name):
    shared = Path("/dev/shm")
    if not shared.is_dir() or shared.stat().st_dev == fresh.root.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        (fresh.root / name).mkdir(exist_ok=True)
        (fresh.root / name).symlink_to(shutil.move(fresh.root / name, folder))
        apply(fresh.fork)
        an_export(fresh)()
        a_rebase(fresh)()
        assert sorted(files_of(fresh.patches)) == ["new.patch", "new/new", "pad.patch", "pin.patch", "series"]
        assert (fresh.root / name).is_symlink()


def test_a_file_that_is_itself_mounted_is_written_in_place(world, monkeypatch):
    def replace(old, new, replace=Path.replace):
        if new == world.root / "fork.yaml":
            raise OSError(errno.EBUSY, "busy")
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", replace)
    assert a_rebase(world)().pin == world.fork.upstream
    assert not list(world.root.glob(".fork.yaml*"))


@pytest.mark.parametrize("name", ["patches", "llama.cpp/src"])
def test_a_read_only_folder_is_refused_before_anything_changes(world, monkeypatch, name):
    monkeypatch.setattr(os, "access", lambda path, _: path != world.root / name)  # root may write anywhere
    refuses(world, a_rebase(world), "read-only")


def test_an_interrupted_change_waits_for_a_git_rebase(world, monkeypatch):
    operation = a_rebase(world)
    with monkeypatch.context() as patch, pytest.raises(ForkctlError, match="half done"):
        patch.setattr(move, "perform", lambda *_: Path(world.folder).read_bytes())
        operation()
    world.git("rebase", "--exec", "false", "upstream", check=False)
    refuses(world, lambda: apply(world.fork), "in progress")
    world.git("rebase", "--abort")
    apply(world.fork)
    assert (world.checkout / "src/kv.cpp").read_text() == source("kv", l5="pad", l20="theirs")
