"""The fork of the `world` plays the one that comes with forkctl, so that it can change between two versions."""

import json
import re
import shutil

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.series import init, rebase, sequence, template, upgrade
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.patches import quilt
from forkctl.series.status import series_status
from forkctl.series.upgrade import names, texts
from tests.series.world import World, commit, files_of, source

MATRIX = "rounds: 3\ngenerate: 64\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)


def amend(world, back, files, *options):
    """Changes the patch that is `back` commits below the last."""
    later = world.git("rev-list", "--reverse", f"HEAD~{back}..").split()
    message = world.git("log", "-1", "--format=%B", f"HEAD~{back}")
    world.git("reset", "-q", "--hard", f"HEAD~{back}")
    commit(world.checkout, options[0] if options else message, files, "--amend")
    if later:
        world.git("cherry-pick", *later)
    export(world.fork)


def stored(world):
    ignored = ("llama.cpp/", ".forkctl/", ".git")
    return {name: text for name, text in files_of(world.root).items() if not name.startswith(ignored)}


def read(world, name):
    return (world.checkout / f"src/{name}.cpp").read_text()


def kv(**lines):
    return {"src/kv.cpp": source("kv", **lines)}


@pytest.fixture
def bundle(world, monkeypatch):
    file = world.fork.file
    file.write_text(file.read_text().replace("../upstream", json.dumps(str(world.upstream))))
    write(world.root, {f"matrices/{name}.yaml": MATRIX for name in "abcd"})
    monkeypatch.setattr(template, "bundled_fork", lambda: world.fork)
    return world


@pytest.fixture
def user(bundle):
    mine = World(bundle.folder / "user")
    init.copy_bundled(mine.root)
    shutil.copytree(bundle.checkout, mine.checkout)
    apply(mine.fork)
    return mine


def test_an_untouched_fork_becomes_what_init_now_makes(bundle, user):
    assert upgrade.start(user.fork) is None
    bundle.advance(l7="moved")
    rebase.start(bundle.fork, "master")
    bundle.git("reset", "-q", "--hard", "HEAD~")
    commit(bundle.checkout, "A new one", {"new": "new\n"})
    export(bundle.fork)
    write(bundle.root, {"matrices/a.yaml": "rounds: 5\n", "builds/new.yaml": "backend: cpu\n"})
    (bundle.root / "matrices/b.yaml").unlink()

    result = upgrade.start(user.fork)
    anew = World(bundle.folder / "anew")
    init.copy_bundled(anew.root)
    assert stored(user) == stored(anew)
    assert result.changes["patches/pin.patch"] == result.changes["matrices/b.yaml"] == "removed"
    assert user.git("rev-parse", "HEAD^{tree}") == bundle.git("rev-parse", "HEAD^{tree}")
    assert series_status(user.fork).checkout == "up to date"
    assert upgrade.start(user.fork) is None


def test_the_users_patches_and_edits_are_kept(bundle, user):
    amend(user, 1, kv(l5="pad", l15="my edit"), "Pad more\n\nWhy.\n\nUpstream-Status: Denied")
    commit(user.checkout, "Mine", {"mine": "mine\n"})
    export(user.fork)
    (user.patches / "pad.patch").rename(user.patches / "padding.patch")
    user.list("# my series", "padding.patch", "mine.patch")
    write(
        user.root,
        {
            "fork.yaml": user.fork.file.read_text() + "name: ours  # my name\n",
            "matrices/a.yaml": "rounds: 010  # mine\r\ngenerate: 64\r\n".encode("utf-16"),
            "matrices/b.yaml": "rounds: 9\n",
        },
    )
    (user.root / "matrices/c.yaml").unlink()
    apply(user.fork)

    bundle.advance(l7="moved")
    rebase.start(bundle.fork, "master")
    amend(bundle, 1, kv(l5="pad", l7="moved", l25="better"), "Pad better\n\nWhy.\n\nUpstream-Status: Pending")
    commit(bundle.checkout, "A new one", {"new": "new\n"})
    export(bundle.fork)
    write(bundle.root, {f"matrices/{name}.yaml": "rounds: 3\ngenerate: 128\n" for name in "ac"})
    write(bundle.root, {"fork.yaml": bundle.fork.file.read_text() + "variables:\n  NEW: switch\n"})
    (bundle.root / "matrices/b.yaml").unlink()

    upgrade.start(user.fork)
    assert (
        user.patches / "series"
    ).read_text() == "# my series\npadding.patch\na-new-one.patch\nmine.patch\n"
    assert read(user, "kv") == source("kv", l5="pad", l7="moved", l15="my edit", l25="better")
    assert read(user, "server") == source("server")
    assert user.git("log", "-1", "--format=%B", "HEAD~2") == "Pad better\n\nWhy.\n\nUpstream-Status: Denied"
    fork = user.fork
    assert (fork.name, fork.upstream, [*fork.variables]) == ("ours", bundle.fork.upstream, ["NEW"])
    assert "# my name" in fork.file.read_text()
    assert files_of(user.root / "matrices") == {
        "a.yaml": b"rounds: 010  # mine\r\ngenerate: 128\r\n",
        "b.yaml": b"rounds: 9\n",
        "d.yaml": MATRIX.encode(),
    }
    assert not user.export_and_reapply().changes


def test_a_folder_arrives_whole_and_the_users_edit_in_it_is_kept(bundle, user):
    (bundle.checkout / "run").touch(0o755)
    amend(bundle, 0, {"src/new.cu": source("new"), "table.bin": bytes(range(256)), ".clang-tidy": "x\n"})
    (bundle.patches / "pin/src/new.cu~").write_text("an editor's")
    upgrade.start(user.fork)
    anew = World(bundle.folder / "anew")
    init.copy_bundled(anew.root)
    assert stored(user) == stored(anew)
    assert [*sorted(files_of(user.patches / "pin"))] == [".clang-tidy", "run", "src/new.cu", "table.bin"]
    assert (
        quilt.load(anew.fork)[1].files == quilt.load(user.fork)[1].files == quilt.load(bundle.fork)[1].files
    )
    assert upgrade.start(user.fork) is None

    write(user.patches, {"pin/src/new.cu": source("new", l2="mine")})
    amend(bundle, 0, {"src/new.cu": source("new", l20="better"), "table.bin": None})
    assert upgrade.start(user.fork).patches == ("pad.patch", "pin.patch")
    assert (user.patches / "pin/src/new.cu").read_text() == source("new", l2="mine", l20="better")
    assert not (user.patches / "pin/table.bin").exists()


def test_edits_to_a_patch_that_was_folded_into_another_become_a_patch(bundle, user):
    amend(user, 0, {"src/server.cpp": source("server", l5="pin", l15="my edit")})
    fold(bundle)
    assert upgrade.start(user.fork).patches == ("pad.patch", "edits-to-pin.patch")
    assert read(user, "server") == source("server", l5="pin", l15="my edit")


def fold(bundle):
    bundle.git("reset", "-q", "--soft", "HEAD~")
    bundle.git("commit", "-q", "--amend", "--no-edit")
    export(bundle.fork)


def test_a_folded_patch_is_renamed_in_profiles_and_matrices_and_takes_its_edits_along(
    bundle, user, monkeypatch
):
    monkeypatch.setitem(names.FOLDED, "pin.patch", "pad.patch")
    amend(user, 0, {"src/server.cpp": source("server", l5="pin", l15="my edit")})
    files = {
        "builds/a.yaml": (
            "description: pin\npatches: [pin.patch]  # pin\n",
            "description: pin\npatches: [pad.patch]  # pin\n",
        ),
        "builds/b.yaml": (
            "patches:\r\n  - pad  # one\r\n  - pin\r\n  - pins\r\n",
            "patches:\r\n  - pad  # one\r\n  - pins\r\n",
        ),
        "builds/c.yaml": ("patches: pad, pin\n", "patches: pad\n"),
        "matrices/my/m.yaml": (
            "model: pin\nbuild: [cpu:upto=pad, cpu:upto=pin, 'cpu:without=pin@b1']\n",
            "model: pin\nbuild: [cpu:upto=pad, 'cpu:without=pad@b1']\n",
        ),
    }
    write(user.root, {name: old for name, (old, _) in files.items()})
    fold(bundle)
    assert upgrade.start(user.fork).patches == ("pad.patch",)
    assert read(user, "server") == source("server", l5="pin", l15="my edit")
    assert {name: stored(user)[name].decode() for name in files} == {n: new for n, (_, new) in files.items()}


def test_every_folded_patch_went_into_one_that_forkctl_has():
    series = {patch.name for patch in quilt.load(template.bundled_fork())}
    assert series >= set(names.FOLDED.values()) and series.isdisjoint(names.FOLDED)


def test_a_patch_that_the_user_took_out_stays_out_when_it_is_folded_into_another(bundle, user):
    user.git("reset", "-q", "--hard", "HEAD~")
    export(user.fork)
    fold(bundle)
    assert upgrade.start(user.fork).patches == ("pad.patch",)
    assert (read(user, "kv"), read(user, "server")) == (source("kv", l5="pad"), source("server"))


def test_a_file_that_the_user_deleted_stays_out_when_another_patch_adds_it(bundle, user):
    amend(bundle, 1, {"table.bin": b"\0"})
    upgrade.start(user.fork)
    (user.patches / "pad/table.bin").unlink()
    (user.patches / "pad.patch").write_text(
        re.sub("The files that this.*", "", (user.patches / "pad.patch").read_text())
    )
    amend(bundle, 1, {"table.bin": None})
    amend(bundle, 0, {"table.bin": b"\0"})
    upgrade.start(user.fork)
    assert not (user.checkout / "table.bin").exists()


def test_code_that_the_user_took_out_does_not_come_back_in_another_file(bundle, user):
    user.git("reset", "-q", "--hard", "HEAD~")
    export(user.fork)
    bundle.git("reset", "-q", "--hard", "HEAD~")
    amend(bundle, 0, {"src/other.cpp": source("other", l9="pin")})
    with pytest.raises(sequence.ConflictError, match=r"src/other\.cpp"):
        upgrade.start(user.fork)
    assert "<<<<<<< upstream\npin\n=======\n>>>>>>>" in read(user, "other")


def test_a_pin_that_the_user_has_moved_stays(bundle, user):
    later = bundle.advance(l7="moved")
    rebase.start(user.fork, "master")
    amend(bundle, 1, kv(l5="PAD"))
    assert upgrade.start(user.fork).pin.commit == later
    assert (read(user, "kv"), len(user.subjects())) == (source("kv", l5="PAD", l7="moved"), 2)


@pytest.mark.parametrize("way", ["continue", "skip", "abort"])
def test_a_conflict_in_a_file_and_then_one_in_a_patch(bundle, user, way):
    for fork, word in ((user, "mine"), (bundle, "theirs")):
        amend(fork, 1, kv(l5=word))
        write(fork.root, {"matrices/a.yaml": f"{MATRIX}model: {word}\n"})
    write(bundle.root, {"matrices/b.yaml": "rounds: 5\n"})
    before, head = stored(user), user.git("rev-parse", "HEAD")
    for attempt in (upgrade.start, upgrade.resume):
        with pytest.raises(ForkctlError, match=r"\.forkctl/upgrade/matrices/a\.yaml"):
            attempt(user.fork)
    assert "an upgrade has stopped at matrices/a.yaml" in series_status(user.fork).checkout
    copy = user.root / ".forkctl/upgrade/matrices/a.yaml"
    assert (
        copy.read_text() == f"{MATRIX}<<<<<<< yours\nmodel: mine\n=======\nmodel: theirs\n>>>>>>> forkctl\n"
    )
    if way != "skip":
        copy.write_text("model: both\n")
    with pytest.raises(sequence.ConflictError, match=r"(?s)edits-to-pad\.patch.*forkctl upgrade --continue"):
        upgrade.resume(user.fork, skip=way == "skip")
    assert stored(user) == before

    write(user.checkout, kv(l5="both"))
    if way == "abort":
        upgrade.abort(user.fork)
        assert (stored(user), user.git("rev-parse", "HEAD")) == (before, head)
        assert [p.read_text() for p in user.root.glob(".forkctl/upgrade-*/*/a.yaml")] == ["model: both\n"]
        return
    write(user.root, {"matrices/b.yaml": "rounds: 7\n"})
    with pytest.raises(ForkctlError, match=r"b\.yaml has changed during the upgrade"):
        upgrade.resume(user.fork)
    write(user.root, {"matrices/b.yaml": MATRIX})
    assert upgrade.resume(user.fork, skip=way == "skip").patches == ("pad.patch", "pin.patch")
    line, matrix = ("theirs", f"{MATRIX}model: mine\n") if way == "skip" else ("both", "model: both\n")
    assert (read(user, "kv"), stored(user)["matrices/a.yaml"].decode()) == (source("kv", l5=line), matrix)
    assert (f"refs/forkctl/saved/{head[:9]}" in user.saved()) == (way == "skip")
    assert upgrade.start(user.fork) is None


def test_a_fork_that_began_empty_gets_no_patches_and_keeps_its_pin(bundle):
    later = bundle.advance(l7="moved")
    bundle.fork.file.write_text(bundle.fork.file.read_text().replace(bundle.fork.upstream.commit, "f" * 40))
    mine = World(bundle.folder / "empty")
    init.start_empty(mine.root, str(bundle.upstream), "master")
    apply(mine.fork)
    commit(mine.checkout, "Mine", kv(l7="mine"))
    export(mine.fork)
    write(bundle.root, {"matrices/a.yaml": "rounds: 5\n"})
    result = upgrade.start(mine.fork)
    assert (result.patches, result.pin.commit) == (("mine.patch",), later)
    assert result.changes.keys() == {"matrices/a.yaml", template.RECORD}


def test_what_is_refused_changes_nothing(bundle, user):
    commit(bundle.checkout, "Extra", {"extra": "theirs\n"})
    export(bundle.fork)
    with pytest.raises(InputError, match="comes with forkctl"):
        upgrade.start(bundle.fork)
    commit(user.checkout, "Extra!", {"other": "mine\n"})
    with pytest.raises(ForkctlError, match="unexported commits"):
        upgrade.start(user.fork)
    export(user.fork)
    record = user.root / template.RECORD
    text = record.read_text()
    for damaged, cause in [
        (text, "another patch of that name"),
        (text[:99], "damaged"),
        (text.replace('"matrices/a', '"../a'), "damaged"),
        (json.dumps(json.loads(text) | {"version": "99.0"}), "later than this one"),
    ]:
        record.write_text(damaged)
        before = stored(user)
        with pytest.raises(InputError, match=cause):
            upgrade.start(user.fork)
        assert stored(user) == before


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        ("a: 2\nb: 1\n", "a: 1\nb: 0.30\n", "a: 2\nb: 0.30\n"),
        ("v: {x: on}\na: 1\nb: 1\n", "a: 1\nb: 1\nv: {y: off}\n", "v: {x: on, y: off}\na: 1\nb: 1\n"),
        ("a: 2\nb: 1\n", "a: 1\n", "a: 2\n"),
        ("v: 1\na: 1\nb: 1\n", "a: 1\nb: 1\nv: 2\n", None),
        ("a: 1\nb: 2\n", "a: 1\n", None),
        ("a: 1\n# mine\nb: 2\n", "b: 1\n", None),
    ],
)
def test_yaml_is_merged_by_key_where_lines_do_not_do(ours, theirs, merged):
    result = texts.of_yaml("a: 1\nb: 1\n", ours, theirs)
    assert result == texts.Merged(merged, True) if merged else not result.clean and "<<<<<<<" in result.text
