import re
import shutil

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.series import importing, rebase, sequence
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.patches import picks
from forkctl.series.status import series_status
from forkctl.series.upstream import remote
from tests.series.world import commit, git, source

BO = "--author=Bo <bo@example.org>"


def branch(repo, *changes, name="topic", start="master"):
    git(repo, "switch", "-q", "-c", name, start)
    ids = [commit(repo, message, files, BO) for message, files in changes]
    git(repo, "switch", "-q", "master")
    return ids


def other(**lines):
    return {"src/other.cpp": source("other", **lines)}


def read(world, name="other"):
    return (world.checkout / f"src/{name}.cpp").read_text()


def added(world):
    return world.subjects()[2:]


def pin_to(world, commit):
    world.fork.file.write_text(world.fork.file.read_text().replace(world.fork.upstream.commit, commit))


@pytest.fixture
def topic(world):
    """Two commits, made on an upstream that has moved since the pin and has moved on since."""
    world.advance("other", l8="later")
    ids = branch(
        world.upstream,
        ("Say ten\n\nWhy.\n\nSigned-off-by: Bo", other(l8="later", l10="ten")),
        ("Say it louder", other(l8="later", l10="TEN")),
    )
    git(world.upstream, "update-ref", "refs/pull/7/head", ids[-1])
    world.advance("kv", l25="latest")
    return ids


@pytest.mark.parametrize("name", ["topic", "pull/7/head", "master..topic", "topic~2..topic"])
def test_only_the_branchs_own_commits_come_with_their_authors_and_origin(world, topic, name):
    before = world.definition()
    result = importing.start(world.fork, name)
    assert read(world) == source("other", l10="TEN")
    assert world.git("log", "-1", "--format=%an|%B", "HEAD~") == (
        f"Bo|Say ten\n\nWhy.\n\nSigned-off-by: Bo\nOrigin: ../upstream#{name}, commit:{topic[0]}"
    )
    assert [*result.changes] == ["patches/say-ten.patch", "patches/say-it-louder.patch", "patches/series"]
    assert {name for name, content in before.items() if world.definition()[name] != content} == {"series"}
    if name == "topic":
        world.git("fsck", "--strict")
        assert not world.export_and_reapply().changes
        assert not importing.start(world.fork, name).changes


def test_a_commit_id_is_that_commit_alone(world, topic):
    importing.start(world.fork, git(world.upstream, "rev-parse", "--short=10", "master"), name="backport")
    assert (read(world, "kv"), read(world)) == (source("kv", l5="pad", l25="latest"), source("other"))
    assert (world.patches / "backport.patch").exists()


def test_a_branch_that_left_upstream_before_the_pin_and_far_below_its_tip(world, monkeypatch):
    monkeypatch.setattr(remote, "DEPTHS", (2, 3, 100))
    branch(world.upstream, ("Old work", {"old": "x\n"}), start="master~")
    for number in range(5):
        world.advance("other", l1=str(number))
    branch(world.upstream, ("New work", {"new": "x\n"}), name="new", start="master~3")
    importing.start(world.fork, "new")
    importing.start(world.fork, "topic")
    assert added(world) == ["New work", "Old work"]


@pytest.mark.parametrize("reachable", [True, False])
def test_a_branch_of_another_repository(world, monkeypatch, reachable):
    git(world.folder, "clone", "-q", "upstream", "clone")
    world.advance("other", l1="later")
    git(world.folder / "clone", "fetch", "-q")  # its master stays behind
    branch(world.folder / "clone", ("Mine", {"mine": "x\n"}), start="origin/master")
    if not reachable:
        shutil.rmtree(world.upstream)
    monkeypatch.chdir(world.folder)
    importing.start(world.fork, "clone#topic")
    assert added(world) == ["Mine"]
    assert series_status(world.fork).patches[-1].origin.startswith(f"{world.folder}/clone#topic, commit:")


def test_upstreams_commits_are_not_imported_because_it_cannot_be_reached(world, monkeypatch):
    git(world.folder, "clone", "-q", "upstream", "clone")
    branch(
        world.folder / "clone", ("server : go faster (#123)", other(l1="later")), ("Mine", {"mine": "x\n"})
    )
    shutil.rmtree(world.upstream)
    monkeypatch.chdir(world.folder)
    with pytest.raises(InputError, match="go faster") as error:
        importing.start(world.fork, "clone#topic")
    importing.start(world.fork, "clone#" + error.value.fix.split()[1])
    assert added(world) == ["Mine"]


def test_a_branch_of_the_checkout(world):
    world.git("switch", "-q", "-c", "idea", "HEAD~")
    commit(world.checkout, "An idea", other(l10="idea"))
    world.git("switch", "-q", "fork")
    importing.start(world.fork, "idea")
    assert added(world) == ["An idea"]


@pytest.mark.parametrize("own_change", [False, True])
def test_what_a_merge_in_a_pull_request_changed_is_not_lost(world, topic, own_change):
    git(world.upstream, "switch", "-q", "topic")
    git(world.upstream, "merge", "-q", "--no-commit", "master")
    commit(world.upstream, "Merge master", {"fix": "made in the merge\n"} if own_change else {})
    importing.start(world.fork, "topic")
    assert added(world) == ["Say ten", "Say it louder"][: 2 - own_change]
    assert (world.checkout / "fix").exists() == own_change
    assert (read(world), read(world, "kv")) == (source("other", l10="TEN"), source("kv", l5="pad"))


def test_squashing_credits_every_author(world, topic):
    git(world.upstream, "switch", "-q", "topic")
    commit(world.upstream, "fixup! Say ten", other(l8="later", l10="Ten"))
    with pytest.raises(InputError, match="--squash"):
        importing.start(world.fork, "topic")
    importing.start(world.fork, "topic", squash=True, name="ten")
    text = (world.patches / "ten.patch").read_text()
    assert "From: Bo" in text and "Co-authored-by: Ada <ada@example.com>" in text and "Say it louder" in text


def test_a_message_that_quotes_a_mail_is_kept(world):
    quoted = git(world.upstream, "format-patch", "--stdout", "-1")
    branch(world.upstream, (f"Answer\n\n{quoted}", other(l10="ten")))
    importing.start(world.fork, "topic")
    world.export_and_reapply()
    assert "Subject: [PATCH] Add sources" in world.git("log", "-1")
    assert series_status(world.fork).patches[-1].origin


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_mailbox_gives_a_patch_for_each_mail(world, topic, encoding):
    text = git(world.upstream, "format-patch", "--stdout", "--cover-letter", "master..topic")
    text = text.replace("\n---\n", "\n---\nA note.\n", 1).replace("*** BLURB HERE ***", "The letter.")
    (world.folder / "7.patch").write_bytes(f"{text}\n".replace("\n", "\r\n").encode(encoding))
    importing.start(world.fork, str(world.folder / "7.patch"))
    assert (added(world), read(world)) == (["Say ten", "Say it louder"], source("other", l10="TEN"))
    first = (world.patches / "say-ten.patch").read_text()
    assert all(part in first for part in ("A note.", "The letter.", f"Origin: 7.patch, commit:{topic[0]}"))
    assert not world.export_and_reapply().changes


@pytest.fixture
def stopped(world):
    """The second of three commits conflicts."""
    changes = ("First", {"a": "a\n"}), ("Clash", {"src/kv.cpp": source("kv", l5="x")}), ("Last", {"z": "z\n"})
    branch(world.upstream, *changes)
    before = world.definition()
    with pytest.raises(
        sequence.ConflictError, match=r"(?s)clash\.patch.*src/kv\.cpp.*forkctl import --continue"
    ):
        importing.start(world.fork, "topic")
    assert world.definition() == before
    return world


def test_a_conflict_waits_even_through_a_garbage_collection(stopped):
    assert "an import of topic has stopped at clash.patch" in series_status(stopped.fork).checkout
    with pytest.raises(ForkctlError, match="forkctl import --abort"):
        export(stopped.fork)
    stopped.git("gc", "-q", "--prune=now")
    (stopped.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
    sequence.resume(stopped.fork)
    assert stopped.git("log", "-3", "--format=%an %s").splitlines() == ["Bo Last", "Bo Clash", "Bo First"]
    assert not stopped.export_and_reapply().changes


def test_abort_takes_out_every_commit(stopped, template):
    sequence.abort(stopped.fork)
    assert stopped.git("rev-parse", "HEAD") == template.git("rev-parse", "HEAD")
    assert (stopped.git("status", "--short"), stopped.definition()) == ("", template.definition())


def test_the_advice_for_a_plain_diff_that_does_not_fit_works(world, monkeypatch):
    (world.patches / "theirs.diff").write_text(
        "Author: Bo <bo@example.org>\n\n--- a/src/kv.cpp\n+++ b/src/kv.cpp\n"
        "@@ -15,3 +15,3 @@\n kv line 5\n-kv line 6\n+six\n kv line 7\n"
        "@@ -29,3 +29,3 @@\n kv line 19\n-kv line 20\n+twenty\n kv line 21\n"
    )
    world.list("pad.patch", "pin.patch", "theirs.diff")
    with pytest.raises(ForkctlError) as error:
        apply(world.fork)
    world.list("pad.patch", "pin.patch")
    monkeypatch.chdir(world.root)
    with pytest.raises(sequence.ConflictError):
        importing.start(world.fork, re.search(r"`forkctl import (\S+)`", error.value.fix)[1])
    marked = "<<<<<<< upstream\nkv line 6\n=======\nsix\n>>>>>>> theirs.diff"
    assert read(world, "kv") == source("kv", l5="pad", l6=marked, l20="twenty")
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="pad", l6="six", l20="twenty"))
    assert sequence.resume(world.fork).patches[-1] == "theirs.diff"
    assert not world.export_and_reapply().changes
    assert world.git("log", "-1", "--format=%an") == "Bo"


def test_a_plain_diff_twice_is_imported_once(world):
    diff = b"--- x/y/README\n+++ x/y/README\n@@ -1 +1 @@\n-readme\n+read me\n"
    with pytest.raises(ForkctlError, match="forkctl import -p2"):
        importing.start(world.fork, "typo.diff", content=diff)
    assert importing.start(world.fork, "typo.diff", content=diff, strip=2).changes
    assert not importing.start(world.fork, "typo.diff", content=diff, strip=2).changes


def test_what_cannot_be_imported_leaves_the_fork_as_it_was(world, topic, monkeypatch):
    monkeypatch.chdir(world.folder)
    (world.folder / "empty.patch").write_text("Hello\n")
    good = git(world.upstream, "format-patch", "--stdout", "-1", "master")
    bad = re.sub("index .*\n", "", good).replace("src/kv", "src/gone")
    (world.folder / "bad.patch").write_text(f"{good}\n\n{bad}\n")
    git(world.folder, "init", "-q", "-b", "master", "stranger")
    commit(world.folder / "stranger", "Unrelated", {"x": "x"})
    before = world.definition(), world.git("rev-parse", "HEAD")
    for name, options, cause in [
        ("nothing", {}, "no commit, tag or branch `nothing`"),
        ("master", {}, "no commits of its own"),
        ("topic..topic~", {}, "holds no commit"),
        ("topic..", {}, "last commit"),
        ("topic~9..topic", {}, "past the first commit"),
        ("#7", {}, "pull/N/head"),
        ("nowhere#topic", {}, "Cannot fetch"),
        ("stranger#master", {}, "shares no history"),
        ("missing.patch", {}, "neither a file"),
        ("empty.patch", {}, "holds no diff"),
        ("bad.patch", {}, r"bad\.patch:3\d: there is no file src/gone"),
        ("topic", {"name": "x"}, "--squash"),
        ("topic", {"name": "pad", "squash": True}, "exists already"),
        ("topic", {"name": "../x", "squash": True}, "cannot be a patch's name"),
        ("fork/patches/pad.patch", {}, "in the series already"),
    ]:
        with pytest.raises(ForkctlError, match=cause):
            importing.start(world.fork, name, **options)
    monkeypatch.setattr(picks, "MAX_PATCHES", 1)
    with pytest.raises(InputError, match="at most 1"):
        importing.start(world.fork, "topic")
    assert (world.definition(), world.git("rev-parse", "HEAD")) == before


def test_a_new_version_takes_the_place_the_name_and_the_edits_of_the_old_one(world):
    branch(world.upstream, ("Speed up", other(l10="fast", l20="unsafe")))
    importing.start(world.fork, "topic", name="theirs")
    commit(world.checkout, world.git("log", "-1", "--format=%B"), {"fix": "my fix\n"}, "--amend")
    commit(world.checkout, "Mine", other(l10="fast", l20="unsafe", l28="mine"))
    export(world.fork)
    git(world.upstream, "branch", "-D", "topic")
    branch(world.upstream, ("Speed up safely", other(l10="fast")))
    result = importing.start(world.fork, f"{world.upstream}/#refs/heads/topic")
    assert result.patches[2:] == ("theirs.patch", "mine.patch")
    assert read(world) == source("other", l10="fast", l28="mine")
    assert world.git("show", "patches/theirs:fix") == "my fix"
    assert "unsafe" in world.git("show", f"{world.saved()[0]}:src/other.cpp")
    assert not world.export_and_reapply().changes


def test_what_only_shares_a_name_with_an_earlier_import_replaces_nothing(world, topic):
    for word in ("kv", "server"):
        hunk = f"@@ -19,3 +19,3 @@\n {word} line 19\n-{word} line 20\n+fixed\n {word} line 21\n"
        diff = f"--- a/src/{word}.cpp\n+++ b/src/{word}.cpp\n{hunk}"
        importing.start(world.fork, "fix.diff", content=diff.encode())
    git(world.upstream, "branch", "growing", "topic~")
    importing.start(world.fork, "growing~..growing")
    git(world.upstream, "branch", "-f", "growing", "topic")
    importing.start(world.fork, "growing~..growing")
    assert added(world) == ["fix", "fix", "Say ten", "Say it louder"]


@pytest.mark.parametrize("options", [(), ("--reverse",), ("--format=email",)])
@pytest.mark.parametrize("squash", [False, True])
def test_git_log_is_taken_oldest_first(world, options, squash):
    steps = ("Try", other(l10="bad")), ("Take it back", other()), ("Do it well", other(l20="good"))
    branch(world.upstream, *steps)
    text = git(world.upstream, "log", "-p", *options, "master..topic") + "\n"
    importing.start(world.fork, "log.patch", content=text.encode(), squash=squash)
    assert read(world) == source("other", l20="good")
    assert len(added(world)) == 1 if squash else added(world) == [subject for subject, _ in steps]


def test_the_dates_order_a_revert_of_what_the_fork_has(world):
    commit(world.checkout, "Ten", other(l10="ten"))
    export(world.fork)
    git(world.upstream, "switch", "-qc", "topic")
    commit(world.upstream, "Ten", other(l10="ten"), "--date=2026-01-01T10:00")
    commit(world.upstream, "Take it back", other(), "--date=2026-01-02T10:00")
    importing.start(
        world.fork, "x", content=git(world.upstream, "log", "-p", "--reverse", "-2").encode() + b"\n"
    )
    assert read(world) == source("other")


def test_a_pull_request_that_was_rebased_is_replaced_after_the_fork_was(world):
    branch(world.upstream, ("Speed up", other(l10="fast", l20="unsafe")))
    importing.start(world.fork, "topic", squash=True)
    world.advance("other", l1="moved")
    rebase.start(world.fork, "master")
    world.advance("other", l1="moved", l30="not pinned")
    git(world.upstream, "branch", "-D", "topic")
    branch(world.upstream, ("Speed up", other(l1="moved", l10="fast", l30="not pinned")))
    importing.start(world.fork, "topic")
    assert (added(world), read(world)) == (["Speed up"], source("other", l1="moved", l10="fast"))


@pytest.mark.parametrize("names", [("7.diff", "7 (1).diff"), ("standard input",) * 2])
def test_a_plain_diff_replaces_its_earlier_version(world, names):
    for name, lines in zip(names, ({"l10": "fast", "l20": "unsafe"}, {"l10": "fast"}), strict=True):
        (world.upstream / "src/other.cpp").write_text(source("other", **lines))
        importing.start(world.fork, name, content=git(world.upstream, "diff").encode() + b"\n")
    assert (len(added(world)), read(world)) == (1, source("other", l10="fast"))


def test_a_log_whose_order_cannot_be_told_is_refused(world):
    world.advance("other", l1="not the fork's file")
    branch(
        world.upstream,
        ("Try", other(l1="not the fork's file", l10="bad")),
        ("Undo", other(l1="not the fork's file")),
    )
    with pytest.raises(InputError, match="oldest or newest first"):
        importing.start(
            world.fork, "x", content=git(world.upstream, "log", "-p", "-2", "topic").encode() + b"\n"
        )


@pytest.mark.parametrize("base", ["default", "other", "merged"])
def test_a_pull_request_comes_without_the_branch_that_it_is_for(world, base):
    clone = world.folder / "clone"
    git(world.folder, "clone", "-q", "upstream", "clone")
    branch(clone, ("Their product", {"product": "x\n"}), name="product")
    [tip] = branch(clone, ("A fix", other(l10="fixed")), start="product")
    merge = git(clone, "commit-tree", "-m", "Merge", "-p", "product", "-p", tip, f"{tip}^{{tree}}")
    git(clone, "update-ref", "refs/pull/7/head", tip)
    if base == "other":
        git(clone, "update-ref", "refs/pull/7/merge", merge)
    else:
        git(clone, "switch", "-qC", "product", merge if base == "merged" else "product")
    if base == "merged":
        with pytest.raises(InputError, match="no commits of its own"):
            importing.start(world.fork, f"{clone}#pull/7/head")
        return
    if base == "default":
        with pytest.raises(InputError, match="unclear where it starts"):
            importing.start(world.fork, f"{clone}#topic")
    importing.start(world.fork, f"{clone}#pull/7/head")
    assert added(world) == ["A fix"]


def in_pin(world):
    return {patch.name: patch.in_pin for patch in series_status(world.fork).patches if patch.in_pin}


def test_status_says_when_upstream_has_squashed_the_patches_in(world, topic):
    importing.start(world.fork, "pull/7/head")
    old = world.fork.upstream.commit
    assert not in_pin(world)
    pin_to(world, remote.fetch(str(world.upstream), "master"))
    assert not in_pin(world)
    pin_to(world, world.advance("other", l8="later", l10="TEN", l12="more"))
    with pytest.raises(ForkctlError):
        apply(world.fork)
    assert in_pin(world).keys() == {"say-ten.patch", "say-it-louder.patch"}
    pin_to(world, old)
    assert rebase.start(world.fork, "master").dropped == ("say-ten.patch", "say-it-louder.patch")


def test_status_knows_a_pull_request_that_upstream_merged_in_another_form(world, topic):
    importing.start(world.fork, "pull/7/head", squash=True)
    merged = world.advance("other", "Say ten elsewhere (#7)", l20="TEN")
    rebase.start(world.fork, "master")
    assert in_pin(world) == {"say-ten.patch": f"upstream merged its pull request as {merged[:9]}"}


def test_the_command(world, topic, forkctl):
    shown = forkctl("import", "topic", "--squash", cwd=world.root).stdout
    assert shown == "added    patches/say-ten.patch\nupdated  patches/series\n"
    assert f"Origin: ../upstream#topic, commit:{topic[1]}" in forkctl("status", cwd=world.root).stdout
    assert "No import is in progress" in forkctl("import", "--continue", cwd=world.root, status=2).stderr
