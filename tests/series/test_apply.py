import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkctl import storage
from forkctl.errors import ForkctlError, InputError
from forkctl.series.apply import apply
from forkctl.series.source import source_tree
from tests.series.world import age, commit, files_of, git, source, written

PLAIN = "--- a/README\n+++ b/README\n@@ -1 +1 @@\n-readme\n+read me\n"


def test_one_commit_a_patch_with_repeatable_ids_and_no_identity(fresh, template):
    assert apply(fresh.fork).changed
    assert fresh.subjects() == ["Pad more", "Pin the thread"]
    assert fresh.git("log", "-1", "--format=%an %aI") == "Ada 2023-11-14T23:13:20+01:00"
    assert fresh.git("rev-parse", "HEAD") == template.git("rev-parse", "HEAD")
    assert fresh.git("status", "--short", "--branch") == "## fork...upstream [ahead 2]"
    fresh.git("fsck", "--strict")


def test_applying_twice_writes_nothing(world):
    age(world.checkout)
    assert not apply(world.fork).changed
    assert not written(world.checkout)


def test_a_failing_patch_leaves_no_checkout(fresh):
    (fresh.patches / "pin.patch").write_text(PLAIN.replace("-readme", "-other"))
    with pytest.raises(ForkctlError, match=r"(?s)pin\.patch does not apply.*README"):
        apply(fresh.fork)
    assert not fresh.checkout.exists()


@pytest.mark.parametrize("content", ["", "Subject: nothing\n\ntext\n", PLAIN[:-9]])
def test_a_broken_patch_is_never_skipped(world, content):
    before = files_of(world.checkout)
    (world.patches / "pin.patch").write_text(content)
    with pytest.raises(ForkctlError, match=r"pin\.patch"):
        apply(world.fork)
    assert files_of(world.checkout) == before


def test_a_changed_series_writes_only_what_differs(world):
    (world.checkout / "notes.txt").write_text("mine")
    age(world.checkout)
    world.list("# opening", "", "pad.patch  # why")
    apply(world.fork)
    assert world.subjects() == ["Pad more"]
    assert written(world.checkout) == {"src/server.cpp"}
    assert world.git("status", "--short") == "?? notes.txt"


def test_work_is_kept_or_saved_and_never_discarded(world, caplog):
    commit(world.checkout, "Mine", {"a": "committed"})
    (world.checkout / "README").write_text("staged")
    world.git("add", "README")
    (world.checkout / "README").write_text("edited")
    assert apply(world.fork).unexported
    world.list("pad.patch")
    with pytest.raises(ForkctlError, match=r"unexported commits and uncommitted changes \(README\)"):
        apply(world.fork)
    assert (world.checkout / "README").read_text() == "edited"

    apply(world.fork, force=True)
    [ref] = world.saved()
    assert ref in caplog.text
    kept = [world.git("show", name) for name in (f"{ref}:README", f"{ref}~:README", f"{ref}~2:a")]
    assert kept == ["edited", "staged", "committed"]
    assert world.subjects() == ["Pad more"]
    assert not world.git("status", "--short")


@pytest.mark.parametrize(("added", "mine"), [("x.o", "x.o"), ("d/x", "d"), ("d", "d/x")])
def test_untracked_and_ignored_files_are_not_overwritten(world, added, mine):
    (world.patches / "new.diff").write_text(f"--- /dev/null\n+++ b/{added}\n@@ -0,0 +1 @@\n+theirs\n")
    world.list("new.diff")
    (world.checkout / mine).parent.mkdir(exist_ok=True)
    (world.checkout / mine).write_text("mine")
    with pytest.raises(ForkctlError, match=f"would be overwritten: {mine}"):
        apply(world.fork, force=True)
    assert (world.checkout / mine).read_text() == "mine"


def test_a_folder_that_forkctl_did_not_make_is_refused(fresh):
    git(fresh.root, "clone", "-q", fresh.upstream, "llama.cpp")
    with pytest.raises(ForkctlError, match="not a checkout that forkctl made"):
        apply(fresh.fork, force=True)


def test_an_enclosing_repository_and_git_variables_are_ignored(fresh, monkeypatch):
    git(fresh.root, "init", "-q")
    fresh.checkout.mkdir()
    monkeypatch.chdir(fresh.checkout.parent)
    monkeypatch.setenv("GIT_DIR", str(fresh.root / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(fresh.root / ".git" / "index"))
    before = files_of(fresh.root / ".git")
    apply(fresh.fork)
    assert (fresh.checkout / "src/kv.cpp").read_text() == source("kv", l5="pad")
    assert files_of(fresh.root / ".git") == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(world, encoding):
    head = world.git("rev-parse", "HEAD")
    for path in world.patches.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    apply(world.fork)
    assert world.git("rev-parse", "HEAD") == head


@pytest.mark.parametrize("diff", [PLAIN, PLAIN.replace(" a/", " ").replace(" b/", " "), PLAIN.rstrip()])
def test_plain_diffs(world, diff):
    (world.patches / "typo.diff").write_text(diff)
    world.list("typo.diff")
    apply(world.fork)
    assert world.subjects() == ["typo"]
    assert (world.checkout / "README").read_text() == "read me\n"


def test_every_problem_of_the_series_file_is_named(world):
    world.list("pad.patch", "gone.patch", "pad.patch", "../fork.yaml")
    with pytest.raises(InputError) as error:
        apply(world.fork)
    for part in (
        ":2: gone.patch is missing",
        ":3: pad.patch is a duplicate",
        "outside",
        "pin.patch is not listed",
    ):
        assert part in error.value.message


def test_the_checkout_outlives_the_cache_and_upstream(world):
    shutil.rmtree(storage.cache_dir())
    shutil.rmtree(world.upstream)
    world.git("fsck")
    assert not source_tree(world.fork).unexported
    world.list("pin.patch")
    apply(world.fork)
    assert world.subjects() == ["Pin the thread"]


def test_concurrent_applies(fresh):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(apply, [fresh.fork] * 3))
    assert sorted(result.changed for result in results) == [False, False, True]


@pytest.mark.parametrize("target", [("upstream",), ("-c", "mine", "HEAD~"), ("--detach", "HEAD~")])
def test_applying_from_another_branch_returns_to_fork_and_loses_neither(world, target):
    mine = commit(world.checkout, "Mine", {"a": "x"})
    world.git("switch", *target)
    others = world.git("for-each-ref", "refs/heads/mine", "refs/heads/upstream")
    world.list("pin.patch")
    apply(world.fork, force=True)
    assert world.git("status", "--short", "--branch") == "## fork...upstream [ahead 1]"
    assert world.git("for-each-ref", "refs/heads/mine", "refs/heads/upstream") == others
    assert f"refs/forkctl/saved/{mine[:9]}" in world.saved()
