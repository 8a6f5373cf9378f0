import re
from pathlib import Path

import pytest

from forkctl.errors import ForkctlError
from forkctl.series import rebase
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.patches import mail, quilt
from tests.series.world import age, commit, files_of, git, source, written

HOSTILE = """
[core]
    autocrlf = true
    abbrev = 5
    quotePath = false
[diff]
    noprefix = true
    context = 9
    algorithm = patience
    renames = false
    suppressBlankEmpty = true
    external = false
[format]
    signature = hello
    subjectPrefix = RFC
[apply]
    whitespace = fix
[color]
    ui = always
[commit]
    gpgSign = true
"""


def test_unchanged_patches_are_not_rewritten_even_after_reordering(world):
    world.list("# opening", "pad.patch", "", "# about pin", "pin.patch # inline")
    pad, pin = world.git("rev-list", "--reverse", "upstream..").split()
    age(world.patches)
    assert not export(world.fork).changes
    world.git("reset", "--hard", "upstream")
    world.git("cherry-pick", pin, pad)
    assert world.export_and_reapply().changes == {"series": "updated"}
    assert written(world.patches) == {"series"}
    assert (
        world.patches / "series"
    ).read_text() == "# opening\n\n# about pin\npin.patch # inline\npad.patch\n"


def test_names_survive_rewording_and_fixups(world):
    commit(world.checkout, "Quite new words", {"src/server.cpp": source("server", l5="else")}, "--amend")
    commit(world.checkout, "fixup! Pad more", {"src/kv.cpp": source("kv", l5="pad", l20="more")})
    with pytest.raises(ForkctlError, match="still to be squashed"):
        export(world.fork)
    world.git("rebase", "-i")
    assert world.export_and_reapply().changes == {"pad.patch": "updated", "pin.patch": "updated"}
    assert "Subject: [PATCH] Quite new words" in (world.patches / "pin.patch").read_text()


def test_dropping_and_adding(world):
    (world.patches / "cuda-go-faster.patch").write_text("unlisted")
    world.git("reset", "--hard", "HEAD~")
    commit(world.checkout, "[cuda] Go faster!", {"new": "x\n"})
    expected = {"cuda-go-faster-2.patch": "added", "pin.patch": "removed", "series": "updated"}
    expected["cuda-go-faster-2/new"] = "added"
    before = world.definition()
    assert export(world.fork, check=True).changes == expected
    assert world.definition() == before
    assert export(world.fork).changes == expected
    assert (world.patches / "cuda-go-faster.patch").read_text() == "unlisted"
    assert not export(world.fork, check=True).changes
    assert not apply(world.fork).changed


def test_every_kind_of_change_round_trips(world):
    (world.checkout / "README").chmod(0o755)
    (world.checkout / "link").symlink_to("README")
    world.git("mv", "src/other.cpp", "src/ändere datei.cpp")
    files = {
        "blob.bin": bytes(range(256)),
        "run.bat": "one\r\n2\r\n",
        "latin1": b"caf\xe9 \n\n",
        "empty": "",
        "no-newline": "x",
        ".gitignore": None,
    }
    message = "[cuda] Größe 速度\n\nBefore\n---\nafter\n\n--- a/x\n+++ b/x\n\ndiff --git a/x b/x\nFrom here"
    commit(
        world.checkout, message, files, "--author", "Zoë (Z), Jr <z@example.com>", "--date=1600000000 -0330"
    )
    world.export_and_reapply()
    assert world.git("log", "-1", "--format=%B") == message


def test_git_am_reads_an_export(world):
    commit(world.checkout, "Größe\n\nWhy.", {"b": b"\0\1"}, "--author", "Zoë <z@example.com>")
    export(world.fork)
    git(world.upstream, "am", input=b"".join(patch.whole() for patch in quilt.load(world.fork)))
    shown = ("log", "-3", "--format=%T %an %aI %B")
    assert git(world.upstream, *shown) == world.git(*shown)


def test_no_git_configuration_changes_an_export_or_a_tree(world, monkeypatch):
    world.git("mv", "src/other.cpp", "src/ö.cpp")
    commit(world.checkout, "New", {"src/kv.cpp": source("kv", l5="pad", l20="space  ", l21="")})
    state = world.checkout / ".git/forkctl/state.json"
    before = state.read_bytes()
    export(world.fork)
    expected = files_of(world.patches), files_of(world.checkout)

    state.write_bytes(before)
    world.list("pad.patch", "pin.patch")
    (world.patches / "new.patch").unlink()
    (Path.home() / ".gitconfig").write_text(HOSTILE)
    (Path.home() / ".config/git").mkdir(parents=True)
    (Path.home() / ".config/git/attributes").write_text("* -diff eol=crlf\n")
    with (world.checkout / ".git/config").open("a") as config:
        config.write(HOSTILE)
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u1")
    monkeypatch.setenv("FORKCTL_CACHE_DIR", str(world.folder / "another cache"))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    export(world.fork)
    world.checkout.rename(world.folder / "aside")
    apply(world.fork)
    assert (files_of(world.patches), files_of(world.checkout)) == expected


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ([("commit", "--allow-empty", "-m", "Nothing")], "is empty"),
        ([("commit", "--amend", "-m", "Subject\n\nFrom: X <x@example.com>\n\nText")], "would not come back"),
        ([("reset", "--hard", "HEAD~"), ("merge", "--no-ff", "ORIG_HEAD")], "is a merge"),
        ([("checkout", "--orphan", "new"), ("commit", "-m", "Root")], "does not descend"),
        ([("switch", "upstream")], "marks the pin"),
        ([("rebase", "--exec", "false", "upstream")], "`git rebase` is in progress"),
    ],
)
def test_what_cannot_be_a_series_is_refused(world, commands, cause):
    before = world.definition()
    for command in commands:
        world.git(*command, check=False)
    with pytest.raises(ForkctlError, match=cause):
        export(world.fork)
    assert world.definition() == before


def test_an_export_does_not_undo_a_change_to_patches(world):
    world.list("pad.patch")
    with pytest.raises(ForkctlError, match="would undo"):
        export(world.fork)


def test_a_git_branch_becomes_a_series(world):
    """The recipe in docs/patches.md."""
    git(world.upstream, "checkout", "-b", "mine")
    commit(world.upstream, "[cuda] One", {"a": "1\n"})
    commit(world.upstream, "Two", {"a": "2\n"})
    world.list()
    apply(world.fork)
    world.git("fetch", world.upstream, "mine")
    world.git("cherry-pick", "upstream..FETCH_HEAD")
    world.export_and_reapply()
    assert (world.patches / "series").read_text() == "cuda-one.patch\ntwo.patch\n"


def test_a_mail_from_a_mail_program():
    content = (
        b"From: List <list@example.com>\n"
        b"Subject: [RFC PATCH v2 1/3] [cuda] =?UTF-8?q?Gr=C3=B6=C3=9Fe?=\n folded\n"
        b"Date: nonsense\nContent-Transfer-Encoding: quoted-printable\n\n"
        b"From: Zo=C3=AB <z@example.com>\n\nUpstream-Status: Submitted\n [link]\n---\nv2: notes\n\n"
        b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+a =3D b\n"
    )
    patch = mail.parse(content, "x.patch")
    assert (patch.description.author, patch.description.subject) == ("Zoë", "[cuda] Größe folded")
    assert patch.description.field("Upstream-Status") == ["Submitted [link]"]
    assert "notes" not in patch.description.body
    assert patch.diff == b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+a = b\n"


def test_a_commit_shows_its_patchs_name(world):
    commit(world.checkout, "New", {"a": "1\n"})
    export(world.fork)
    (world.patches / "pin.patch").rename(world.patches / "the pin.patch")
    world.list("pad.patch", "the pin.patch", "new.patch")
    apply(world.fork)
    names = re.findall(r"patches/([\w-]+)", world.git("log", "--oneline"))
    assert names == ["new", "the-pin", "pad"]
    assert world.git("rev-parse", "patches/pad") == world.git("rev-parse", "HEAD~2")


def test_the_diff_of_an_export_is_one_of_the_source(world, forkctl):
    def shown(*revision):
        return forkctl("export", "--diff", *revision, cwd=world.root).stdout

    assert shown() == "Nothing has changed in the source tree since the last export.\n"
    git(world.root, "init", "-q")
    git(world.root, "add", "fork.yaml", "patches")
    git(world.root, "commit", "-qm", "The fork")
    world.git("reset", "--soft", "HEAD~")
    world.git("commit", "--amend", "--no-edit")
    assert (
        shown()
        == "Nothing has changed in the source tree since HEAD.\nchanged  pad.patch\nremoved  pin.patch\n"
    )
    assert not git(world.root, "status", "--short", "patches")

    world.git("reset", "--hard", "patches/pin")
    world.advance(l7="moved")
    rebase.start(world.fork, "master")
    commit(world.checkout, "Pin the thread", {"src/server.cpp": source("server", l5="PIN")}, "--amend")
    export(world.fork)
    git(world.root, "commit", "-qam", "Rebase")
    lines = shown("HEAD~").splitlines()
    assert lines[0].startswith("The pin has moved") and lines[1] == "changed  pin.patch"
    assert [line for line in lines if re.match(r"[+-]\w", line)] == ["-pin", "+PIN"]
    assert "no fork.yaml" in forkctl("export", "--diff", "v9", cwd=world.root, status=2).stderr
