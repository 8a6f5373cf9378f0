"""Patches that other people and other tools wrote."""

import re

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.series import rebase
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.patches import mail
from forkctl.series.status import series_status
from tests.series.world import commit, git, source

HUNK = "@@ -9,3 +9,3 @@\n other line 9\n-other line 10\n+ten\n other line 11\n"
NAMES = "--- a/src/other.cpp\n+++ b/src/other.cpp\n"
EDIT = NAMES + HUNK
NEW = "@@ -0,0 +1 @@\n+new\n"
MAIL = "From: Bo <bo@example.org>\nDate: Mon, 2 Feb 2026 08:00:00 +0200\nSubject: [PATCH] Say ten\n\n---\n"


def use(world, text, options=""):
    (world.patches / "x.patch").write_text(text)
    world.list("pad.patch", "pin.patch", f"x.patch {options}")
    apply(world.fork)
    return world.git("show", "--format=", "--name-status", "--no-renames").split()


def other(world):
    return (world.checkout / "src/other.cpp").read_text()


def side_mails(world, *changes, options=()):
    """Mails of commits that upstream's branches do not have."""
    git(world.upstream, "switch", "-q", "--detach", world.fork.upstream.commit)
    for number, files in enumerate(changes):
        commit(world.upstream, f"Step {number}", files)
    text = git(world.upstream, "format-patch", "--stdout", *options, f"-{len(changes)}")
    git(world.upstream, "switch", "-q", "master")
    return f"{text}\n"


def test_a_later_mail_renames_and_deletes_what_an_earlier_one_touched(world):
    edited = source("other", l10="ten")
    text = side_mails(
        world,
        {"src/other.cpp": edited, "draft.txt": "draft\n"},
        {"src/other.cpp": None, "src/moved.cpp": edited, "draft.txt": None},
    )
    assert use(world, text) == ["A", "src/moved.cpp", "D", "src/other.cpp"]
    assert (world.checkout / "src/moved.cpp").read_text() == edited


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("--- /dev/null\n+++ b/n.h\n@@ -0,0 +1 @@\n+one\n+two\n", 5, "counts too few lines"),
        (f"{EDIT}-other line 12\n+twelve\n", 8, "counts too few lines"),
        (f"{MAIL}{EDIT} other line 12\n+more\n-- \n2.40\n", 14, "counts too few lines"),
        (EDIT.replace("+9,3", "+9,9"), 7, "cut short"),
        (EDIT.replace("-9,3 +9,3", "-9,1 +9,3"), 5, "one too many"),
        (EDIT.replace("@@ -9,3 +9,3 @@", "@@"), 3, "lacks its line numbers"),
        (f"{EDIT}...\n{HUNK}", 9, "follows neither"),
        (f"{EDIT}Binary files a/x.png and b/x.png differ\n", 8, "not how"),
        ("*** a/README\n--- b/README\n***************\n*** 1 ****\n! readme\n", 3, "context or normal"),
        ("diff --cc README\n", 1, "merge"),
        ("".join(f"> {line}" for line in EDIT.splitlines(True)), 2, "indented or quoted"),
        (f"--- /dev/null\n+++ b/../up.h\n{NEW}", 1, "outside llama.cpp/"),
        (f"--- /dev/null\n+++ fresh/n.h\n{NEW}", 1, "unclear how much"),
        (f"{EDIT}--- /dev/null\n+++ src/n.h\n{NEW}", 8, "strip level"),
        (f"--- /dev/null\n+++ b/llama.cpp/src/n.h\n{NEW}", 1, "unclear how much"),
        (f"{MAIL}{NAMES}@@ -10,0 +11 @@\n+after ten\n", 8, "no context lines"),
        (f"--- /dev/null\n+++ b/README\n{NEW}", 1, "exists already"),
        (EDIT.replace("line 10", "line  10"), 3, "white space"),
        (EDIT.replace("line 10", "row 10"), 3, "src/other.cpp:10 is 'other line 10'"),
        (EDIT.replace("-other line 10\n+ten", "-ten\n+other line 10"), 3, "reversed"),
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_cause(world, text, line, cause):
    head = world.git("rev-parse", "HEAD")
    with pytest.raises(ForkctlError, match=rf"patches/x\.patch:{line}: .*{re.escape(cause)}"):
        use(world, text)
    assert world.git("rev-parse", "HEAD") == head


@pytest.mark.parametrize(
    ("names", "options", "path"),
    [
        ("--- /dev/null\n+++ src/n.h\n", "", "src/n.h"),
        ("diff --git src/n.h src/n.h\nnew file mode 100644\n--- /dev/null\n+++ src/n.h\n", "", "src/n.h"),
        ("diff --git new/n.h new/n.h\nnew file mode 100644\n--- /dev/null\n+++ new/n.h\n", "", "new/n.h"),
        ("--- src/n.h.orig\t1970-01-01 00:00:00 +0000\n+++ src/n.h\n", "", "src/n.h"),
        ("--- /dev/null\n+++ llama.cpp-b6000/src/n.h\n", "", "src/n.h"),
        ("--- /dev/null\n+++ fresh/n.h\n", "-p0", "fresh/n.h"),
        ("--- /dev/null\n+++ b/vendor/x/src/n.h\n", "-p 3  # theirs", "src/n.h"),
    ],
)
def test_a_new_file_lands_in_its_own_folder(world, names, options, path):
    assert use(world, names + NEW, options) == ["A", path]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (EDIT, "-p1"),
        (EDIT.replace("/src", "/llama.cpp/src"), ""),
        (EDIT.replace("/src", "/x/y/src"), "--strip=3"),
        (EDIT.replace("-other line 10\n+ten", "-ten\n+other line 10"), "-p1 -R"),
        (f"Index: src/other.cpp\n{'=' * 67}\n--- src/other.cpp.orig\n+++ src/other.cpp\n{HUNK}", ""),
        (f"{NAMES}@@ -10 +10 @@\n-other line 10\n+ten\n", ""),
    ],
)
def test_strip_levels_quilt_options_and_no_context(world, text, options):
    use(world, text, options)
    assert other(world) == source("other", l10="ten")
    assert not export(world.fork).changes


def test_the_advice_on_a_strip_level_works(world):
    text = EDIT.replace("/src", "/third_party/src")
    with pytest.raises(ForkctlError) as error:
        use(world, text)
    use(world, text, re.search(r"`(-p\d)` after the patch's name", error.value.fix)[1])
    assert other(world) == source("other", l10="ten")


def test_an_unknown_quilt_option_is_named(world):
    with pytest.raises(InputError, match=r"series:3: the option `-F3` is not supported"):
        use(world, EDIT, "-F3")


def test_a_rewritten_patch_loses_the_options_that_no_longer_hold(world):
    use(world, EDIT.replace("/src", "/x/y/src"), "-p3  # from x")
    commit(world.checkout, "Ten and more", {"src/other.cpp": source("other", l10="TEN")}, "--amend")
    world.export_and_reapply()
    assert (world.patches / "series").read_text().splitlines()[-1] == "x.patch  # from x"


HEADERS = {
    "debian": "Description: Say ten\n Why.\nAuthor: Bo <bo@example.org>\nOrigin: vendor, example.org/10\n---\n",
    "yocto": MAIL.replace("\n---\n", "\nUpstream-Status: Backport [example.org/10]\n---\n"),
    "suse": MAIL.replace("\n\n", "\nPatch-mainline: example.org/10\n\n"),
    "notes": f"{MAIL}Taken from example.org/10\n\n",
    "comments": "# Description: Say ten\n# Author: Bo <bo@example.org>\n# Origin: example.org/10\n",
    "git log": f"commit {'1' * 40}\nAuthor: Bo <bo@example.org>\n\n    Say ten\n\n    See example.org/10\n\n",
    "hg": "# HG changeset patch\n# User Bo <bo@example.org>\n# Date 1770012000 0\nSay ten\n\nexample.org/10\n\n",
}


@pytest.mark.parametrize("form", HEADERS)
def test_the_author_origin_and_notes_survive_a_rebase_and_an_export(world, form):
    use(world, HEADERS[form] + EDIT)
    shown = ("log", "-1", "--format=%an <%ae> %s")
    assert world.git(*shown) == "Bo <bo@example.org> Say ten"
    world.advance("other", l8="theirs")
    rebase.start(world.fork, "master")
    text = (world.patches / "x.patch").read_text()
    assert " theirs\n" in text
    assert text.count("example.org/10") == 1
    if form in ("debian", "notes"):
        commit(
            world.checkout, "Reworded", {"src/other.cpp": source("other", l8="theirs", l10="X")}, "--amend"
        )
        world.export_and_reapply()
        assert world.git(*shown) == "Bo <bo@example.org> Reworded"
        assert (world.patches / "x.patch").read_text().count("example.org/10") == 1


def test_a_patch_for_other_code_is_merged_with_blobs_from_upstreams_history(world, caplog):
    world.advance("other", l8="later")
    commit(world.upstream, "Say ten", {"src/other.cpp": source("other", l8="later", l10="ten")})
    text = git(world.upstream, "format-patch", "--stdout", "-1") + "\n"
    git(world.upstream, "reset", "-q", "--hard", "HEAD~")
    use(world, text)
    assert other(world) == source("other", l10="ten")
    assert "merged three-way" in caplog.text
    assert export(world.fork).changes == {"x.patch": "updated"}


def test_status_shows_a_fault_without_applying(world):
    (world.patches / "pin.patch").write_text(f"{EDIT}+more\n")
    [problem] = series_status(world.fork).problems
    assert problem.startswith("patches/pin.patch:8: ")


@pytest.mark.parametrize("encoding", ["quoted-printable", "base64"])
def test_an_encoded_mail(encoding):
    from email.message import EmailMessage

    message = EmailMessage()
    message["From"], message["Subject"] = "Zoë <z@example.org>", "[PATCH v2 3/4] Größe"
    message.set_content(f"a = b\n---\n{EDIT}", cte=encoding)
    parsed = mail.parse(bytes(message), "x")
    about = parsed.description
    assert (about.author, about.subject, about.body) == ("Zoë", "Größe", "a = b")
    assert parsed.diff.decode() == EDIT
