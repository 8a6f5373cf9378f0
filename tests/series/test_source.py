import os
import shutil
from pathlib import Path

import pytest

from forkctl import storage
from forkctl.errors import InputError
from forkctl.series.source import materialize, read_file, source_tree
from forkctl.series.status import PatchStatus, series_status
from tests.series.world import age, commit, files_of, git, source, written


def test_the_fork_is_applied_when_missing_or_out_of_date(fresh):
    tree = source_tree(fresh.fork)
    assert (tree.tree, tree.unexported) == (fresh.git("rev-parse", "HEAD^{tree}"), False)
    assert (tree.upstream_commit, tree.upstream_time) == (fresh.fork.upstream.commit, 1700000500)
    assert [patch.sha256 for patch in tree.patches] == [storage.sha256_of(p.path) for p in tree.patches]
    fresh.list("pin.patch")
    assert read_file(source_tree(fresh.fork), "src/kv.cpp") == source("kv").encode()


def test_unexported_work_is_included_and_the_index_untouched(world):
    commit(world.checkout, "Mine", {"a": "committed"})
    index = world.checkout / ".git/index"
    os.utime(index, (1e9, 1e9))
    before = index.read_bytes()
    (Path.home() / "ignore").write_text("*.swp\n")
    (Path.home() / ".gitconfig").write_text("[core]\nexcludesFile = ~/ignore\n")
    for name in ("README", "new", "x.o", "x.swp"):
        (world.checkout / name).write_text("mine")
    tree = source_tree(world.fork)
    assert tree.unexported
    contents = [read_file(tree, name) for name in ("a", "README", "new", "x.o", "x.swp", "src")]
    assert contents == [b"committed", b"mine", b"mine", None, None, None]
    (world.checkout / "README").write_text("MINE")
    (world.checkout / "new").unlink()
    tree = source_tree(world.fork)
    assert [read_file(tree, name) for name in ("README", "new")] == [b"MINE", None]
    assert index.read_bytes() == before


def test_stock_and_subsets_need_no_checkout(fresh):
    assert source_tree(fresh.fork, []).tree == git(fresh.upstream, "rev-parse", "HEAD^{tree}")
    assert [p.name for p in source_tree(fresh.fork, ["pin", "pad.patch"]).patches] == [
        "pad.patch",
        "pin.patch",
    ]
    only = source_tree(fresh.fork, ["pin"])
    assert read_file(only, "src/kv.cpp") == source("kv").encode()
    assert read_file(only, "src/server.cpp") == source("server", l5="pin").encode()
    assert not fresh.checkout.exists()
    with pytest.raises(InputError, match=r"Did you mean `pad\.patch`"):
        source_tree(fresh.fork, ["pat.patch"])


def test_materialize_writes_only_what_differs(world, tmp_path):
    dest = tmp_path / "work" / "src"
    materialize(source_tree(world.fork, ["pad"]), dest)
    age(dest)
    commit(world.checkout, "Swap", {"README": None, "README/inner": "x"})
    shutil.rmtree(storage.cache_dir())  # with the previous tree's objects
    materialize(source_tree(world.fork), dest)
    assert files_of(dest) == files_of(world.checkout)
    assert written(dest) == {"src/server.cpp", "README/inner"}


@pytest.mark.parametrize("index", [None, b"torn"])
def test_materialize_mends_whatever_it_finds(world, tmp_path, index):
    dest, tree = tmp_path / "src", source_tree(world.fork)
    materialize(tree, dest)
    age(dest)
    (dest / "src/kv.cpp").write_text("half")
    (dest / "README").unlink()
    (dest / "stray.o").write_text("x")
    git(dest, "init", "-q")
    (tmp_path / ".src.index/index.lock").touch()
    if index:
        (tmp_path / ".src.index/index").write_bytes(index)
    materialize(tree, dest)
    assert files_of(dest) == files_of(world.checkout)
    assert written(dest) == {"src/kv.cpp", "README"}
    assert not (dest / ".git").exists()


def test_status_fetches_and_changes_nothing(fresh):
    fresh.list("pad.patch", "gone.patch")
    before = files_of(fresh.root)
    status = series_status(fresh.fork)
    assert status.patches == (PatchStatus("pad.patch", "Pad more", 1, 1, 1, "Pending", None, None),)
    assert "forkctl apply" in status.checkout
    assert len(status.problems) == 2
    assert files_of(fresh.root) == before
    assert not storage.cache_dir().exists()


def test_status_of_the_checkout(world):
    world.git("rebase", "--force-rebase")  # new ids, same patches
    assert series_status(world.fork).checkout == "up to date"
    commit(world.checkout, "Mine", {"a": "x"})
    (world.checkout / "b").touch()
    status = series_status(world.fork)
    assert (status.unexported_commits, status.uncommitted_files) == (("Mine",), ("b",))
    assert "forkctl export" in status.checkout
    world.list()
    assert "out of date" in series_status(world.fork).checkout
