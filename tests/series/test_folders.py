"""A patch's new files are real files in patches/NAME/."""

import shutil

import pytest

from forkctl import userfile
from forkctl.errors import ForkctlError, InputError
from forkctl.series import importing, rebase, sequence
from forkctl.series.apply import apply
from forkctl.series.check import check
from forkctl.series.export import export
from forkctl.series.patches import quilt
from forkctl.series.source import read_file, source_tree
from forkctl.series.status import series_status
from forkctl.series.upstream import pin
from tests.series.world import age, commit, files_of, git, source, written

KERNEL = "src/cuda/kernel.cu"


@pytest.fixture
def kernel(world):
    """kernel.patch adds a file, and calls it from one of upstream's."""
    commit(world.checkout, "Kernel", {KERNEL: source("kernel"), "src/other.cpp": source("other", l5="call")})
    export(world.fork)
    return world


def test_the_file_keeps_the_edits_and_the_folder_the_new_files(kernel):
    text = (kernel.patches / "kernel.patch").read_text()
    assert "+call" in text and "kernel.cu" not in text
    assert files_of(kernel.patches / "kernel") == {KERNEL: source("kernel").encode()}
    row = series_status(kernel.fork).patches[-1]
    assert (row.files, row.added, row.removed) == (2, 31, 1)
    assert not kernel.export_and_reapply().changes
    with pytest.raises(InputError, match="has format 2"):
        userfile.read(kernel.fork.file, 1)

    age(kernel.patches)
    commit(kernel.checkout, "Kernel", {KERNEL: source("kernel", l1="better")}, "--amend")
    assert export(kernel.fork).changes == {f"kernel/{KERNEL}": "updated"}
    assert written(kernel.patches) == {f"kernel/{KERNEL}"}

    kernel.git("reset", "--hard", "HEAD~")
    export(kernel.fork)
    assert sorted(path.name for path in kernel.patches.iterdir()) == ["pad.patch", "pin.patch", "series"]


def test_every_kind_of_file_survives_the_forks_own_repository_and_git_am(world):
    real = {
        "dos.bat": b"a\r\nb\r\n",
        "b.bin": bytes(range(256)),
        "empty": b"",
        "ä b/x": b"caf\xe9",
        "run": b"#!\n",
    }
    inline = {"ä b/.gitignore": "y\n", "ä b/.gitattributes": "* text\n", "x.orig": "1\n", "fix.patch": "2\n"}
    (world.checkout / "run").touch(0o755)
    (world.checkout / "link").symlink_to("README")
    commit(world.checkout, "Kinds", real | inline)
    export(world.fork)
    assert files_of(world.patches / "kinds") == real
    tree = world.git("rev-parse", "HEAD^{tree}")

    git(world.root, "init", "-q")
    git(world.root, "add", "fork.yaml", "patches")
    git(world.root, "commit", "-qm", "The fork")
    shutil.rmtree(world.patches)
    git(world.root, "checkout", "--", "patches")
    assert not apply(world.fork).changed
    world.export_and_reapply()
    git(world.upstream, "am", input=b"".join(patch.whole() for patch in quilt.load(world.fork)))
    assert git(world.upstream, "rev-parse", "HEAD^{tree}") == tree


def test_a_patch_may_only_add_files_and_still_quote_a_diff(world):
    commit(world.checkout, "New\n\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b", {"new": "1\n"})
    assert world.export_and_reapply().changes["new/new"] == "added"
    assert not series_status(world.fork).problems


def test_a_file_and_a_folder_swap_places_and_modes_change(kernel):
    shutil.rmtree(kernel.checkout / "src/cuda")
    (kernel.patches / "kernel" / f"{KERNEL}~").touch()
    commit(kernel.checkout, "Kernel", {"src/cuda": "a file\n"}, "--amend")
    kernel.export_and_reapply()
    (kernel.checkout / "src/cuda").unlink()
    commit(kernel.checkout, "Kernel", {KERNEL: "again\n"}, "--amend")
    kernel.export_and_reapply()
    for mode in (0o755, 0o644):
        (kernel.checkout / KERNEL).chmod(mode)
        commit(kernel.checkout, "Kernel", {}, "--amend")
        assert kernel.export_and_reapply().changes == {f"kernel/{KERNEL}": "updated"}


def test_an_edit_in_the_folder_is_built_and_what_editors_leave_is_not(kernel):
    commit(kernel.checkout, "Later", {KERNEL: source("kernel", l10="later")})
    assert export(kernel.fork).changes.keys() == {"later.patch", "series"}
    before, folder = source_tree(kernel.fork), kernel.patches / "kernel/src/cuda"
    for name in ("kernel.cu~", ".kernel.cu.swp", "#kernel.cu#", "kernel.cu.orig", ".DS_Store", "._kernel.cu"):
        (folder / name).write_text("litter")
    (folder / ".#kernel.cu").symlink_to("me@host.1")
    assert source_tree(kernel.fork) == before

    (folder / "kernel.cu").write_text(source("kernel", l8="by hand"))
    (folder / "kernel.h").write_text("new\n")
    after = source_tree(kernel.fork)
    assert read_file(after, KERNEL).decode() == source("kernel", l8="by hand", l10="later")
    assert read_file(after, "src/cuda/kernel.h") == b"new\n"
    assert after.patches[2].sha256 != before.patches[2].sha256 and not after.unexported
    assert read_file(source_tree(kernel.fork, ["pad", "pin"]), KERNEL) is None


def test_an_edit_in_the_folder_and_one_in_the_checkout_are_both_safe(kernel):
    (kernel.patches / "kernel" / KERNEL).write_text("here\n")
    commit(kernel.checkout, "Kernel", {KERNEL: "there\n"}, "--amend")
    for command in (apply, export):
        with pytest.raises(ForkctlError, match="has changed"):
            command(kernel.fork)
    assert (kernel.patches / "kernel" / KERNEL).read_text() == "here\n"


def test_a_link_in_a_folder_is_a_link_and_is_never_written_through(kernel):
    (target := kernel.folder / "target").write_text("mine")
    (kernel.patches / "kernel/link").symlink_to(target)
    apply(kernel.fork)
    assert (kernel.checkout / "link").readlink() == target
    (kernel.checkout / "link").unlink()
    commit(kernel.checkout, "Kernel", {"link": "a file\n"}, "--amend")
    kernel.export_and_reapply()
    assert target.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("src/kv.cpp", "but it exists"), ("README/x", "README exists"), ("src", "src/.* exists")],
)
def test_a_folder_replaces_none_of_upstreams_files(kernel, name, cause):
    (kernel.patches / "pin" / name).parent.mkdir(parents=True)
    (kernel.patches / "pin" / name).write_text("x\n")
    with pytest.raises(ForkctlError, match=cause):
        apply(kernel.fork)


def test_half_a_patch_is_refused(kernel):
    (kernel.patches / "kernel.patch").rename(kernel.patches / "other.patch")
    kernel.list("pad.patch", "pin.patch", "other.patch")
    with pytest.raises(InputError, match="patches/other/, and there are none"):
        apply(kernel.fork)
    kernel.list("pad.patch", "pin.patch")
    with pytest.raises(InputError, match="only a part"):
        importing.start(kernel.fork, str(kernel.patches / "other.patch"))
    (kernel.patches / "kernel").rename(kernel.patches / "other")
    kernel.list("pad.patch", "pin.patch", "other.patch")
    kernel.fork.file.write_text(kernel.fork.file.read_text().replace("format: 2\n", ""))
    with pytest.raises(InputError, match="format: 2"):
        apply(kernel.fork)


def test_a_folder_of_patches_or_of_other_files_is_not_taken_over(world):
    (world.patches / "pad").mkdir()
    (world.patches / "pad/README").write_text("About these\n")
    (world.patches / "pin.patch").rename(world.patches / "pad/pin.patch")
    (world.patches / "notes").mkdir()
    (world.patches / "notes/todo").write_text("mine\n")
    world.list("pad/pin.patch", "pad.patch")
    apply(world.fork)
    commit(world.checkout, "Pad more", {"new": "1\n"}, "--amend")
    commit(world.checkout, "Notes", {"more": "1\n"})
    assert world.export_and_reapply().changes.keys() == {
        "pad.patch",
        "notes-2.patch",
        "notes-2/more",
        "series",
    }
    assert (world.checkout / "README").read_text() == "readme\n"


def test_a_whole_patch_stays_whole_until_it_is_written_again(kernel):
    whole = quilt.load(kernel.fork)[-1].whole()
    shutil.rmtree(kernel.patches / "kernel")
    (kernel.patches / "kernel.patch").write_bytes(whole)
    apply(kernel.fork)
    assert not export(kernel.fork).changes
    assert export(kernel.fork, anew=True).changes[f"kernel/{KERNEL}"] == "added"


def test_check_and_rebase_take_the_folder_along(kernel):
    kernel.advance(l20="moved")
    assert [fit.state for fit in check(kernel.fork, ["master"])["master"].fits] == ["clean"] * 3
    git(kernel.upstream, "mv", "src", "lib")
    commit(kernel.upstream, "Move", {})
    with pytest.raises(sequence.ConflictError, match="lib/cuda/kernel"):
        rebase.start(kernel.fork, "master")
    kernel.git("add", "lib")
    sequence.resume(kernel.fork)
    assert not kernel.export_and_reapply().changes
    assert files_of(kernel.patches / "kernel") == {"lib/cuda/kernel.cu": source("kernel").encode()}


@pytest.mark.parametrize("home", ["patches", "elsewhere"])
def test_an_import_takes_the_folder_beside_the_file(kernel, home):
    tree = kernel.git("rev-parse", "HEAD^{tree}")
    kernel.list("pad.patch", "pin.patch")
    if home != "patches":
        (kernel.root / home).mkdir()
        for name in ("kernel", "kernel.patch"):
            (kernel.patches / name).rename(kernel.root / home / name)
    importing.start(kernel.fork, str(kernel.root / home / "kernel.patch"))
    assert kernel.git("rev-parse", "HEAD^{tree}") == tree
    assert files_of(kernel.patches / "kernel").keys() == {KERNEL}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# mine\r\nname: x\r\n", "# mine\r\nformat: 2\r\nname: x\r\n"),
        ("---\n  name: x\n", "---\n  format: 2\n  name: x\n"),
        ("name: x\nformat: '1'  # old\n", "name: x\nformat: 2  # old\n"),
        ('{"name": "x"}', '{format: 2, "name": "x"}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_format_changes_in_fork_yaml(before, after, encoding):
    assert pin.allow_folders(before.encode(encoding)) == after.encode(encoding)
