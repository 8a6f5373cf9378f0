import re
import shutil
from pathlib import Path

import pytest
import yaml

from forkctl import storage
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import PypiPin, Upstream
from forkctl.series import rebase, sequence
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.source import source_tree
from forkctl.series.status import series_status
from forkctl.series.upstream import fetching, pin
from tests.series.world import age, commit, files_of, source, written


@pytest.fixture
def stopped(world):
    world.advance(l5="theirs")
    before = world.definition()
    with pytest.raises(sequence.ConflictError) as conflict:
        rebase.start(world.fork, "master")
    assert (conflict.value.patch, conflict.value.files) == ("pad.patch", ("src/kv.cpp",))
    assert world.definition() == before
    return world


def test_merges_between_commits_with_no_common_history(world):
    new = world.advance(l3="theirs")
    age(world.root)
    assert rebase.start(world.fork, "master").patches == ("pad.patch", "pin.patch")
    assert world.git("rev-list", "upstream") == new
    assert (world.checkout / "src/kv.cpp").read_text() == source("kv", l3="theirs", l5="pad")
    assert {name for name in written(world.root) if not name.startswith(".forkctl")} == {
        "fork.yaml",
        "patches/pad.patch",
        "llama.cpp/src/kv.cpp",
    }
    assert (
        world.fork.file.read_text()
        == f"# my fork\nupstream:\n  url: ../upstream\n  commit: {new}  # tested\n"
    )
    assert not world.export_and_reapply().changes


def test_follows_a_renamed_file(world):
    commit(world.upstream, "Move", {"src/server.cpp": None, "tools/server.cpp": source("server", l30="x")})
    rebase.start(world.fork, "master")
    assert (world.checkout / "tools/server.cpp").read_text() == source("server", l5="pin", l30="x")


@pytest.mark.slow
def test_a_new_file_follows_its_folder_if_the_developer_agrees(world):
    commit(world.checkout, "New", {"src/new.cpp": "x\n"})
    export(world.fork)
    (world.upstream / "src").rename(world.upstream / "lib")
    commit(world.upstream, "Move", {})
    with pytest.raises(sequence.ConflictError, match=r"lib/new\.cpp"):
        rebase.start(world.fork, "master")
    world.git("add", "lib/new.cpp")
    sequence.resume(world.fork)
    assert world.git("show", "--format=", "--name-status") == "A\tlib/new.cpp"


@pytest.mark.slow
def test_a_binary_conflict_waits_for_a_choice(world):
    commit(world.checkout, "Logo", {"logo": b"\0mine"})
    export(world.fork)
    commit(world.upstream, "Logo", {"logo": b"\0theirs"})
    with pytest.raises(sequence.ConflictError):
        rebase.start(world.fork, "master")
    with pytest.raises(ForkctlError, match="Still in conflict: logo"):
        sequence.resume(world.fork)
    world.git("checkout", "--theirs", "logo")
    world.git("add", "logo")
    sequence.resume(world.fork)
    assert not world.export_and_reapply().changes
    assert (world.checkout / "logo").read_bytes() == b"\0mine"


def test_a_patch_that_upstream_squashed_in_is_dropped(world, caplog):
    world.advance(l5="pad", l20="and more")
    assert rebase.start(world.fork, "master").dropped == ("pad.patch",)
    assert "Dropped pad.patch: upstream already has it" in caplog.text
    assert sorted(files_of(world.patches)) == ["pin.patch", "series"]
    assert (world.patches / "series").read_text() == "pin.patch\n"


@pytest.mark.slow
def test_patches_that_upstream_squashed_together_are_dropped(world):
    commit(world.checkout, "Rework", {"src/kv.cpp": source("kv", l5="pad, better")})
    export(world.fork)
    world.advance(l5="pad, better")
    world.advance("server", l5="pin")
    assert rebase.start(world.fork, "master").dropped == ("pad.patch", "pin.patch", "rework.patch")


def test_conflict_and_continue(stopped):
    path = stopped.checkout / "src/kv.cpp"
    assert "<<<<<<< upstream\ntheirs\n=======\npad\n>>>>>>> pad.patch\n" in path.read_text()
    assert stopped.git("status", "--short") == "UU src/kv.cpp"
    assert "stopped at pad.patch" in series_status(stopped.fork).checkout
    for blocked in (apply, export, source_tree):
        with pytest.raises(ForkctlError, match="has stopped"):
            blocked(stopped.fork)
    stopped.git("add", "src/kv.cpp")
    with pytest.raises(ForkctlError, match=r"markers remain in src/kv\.cpp"):
        sequence.resume(stopped.fork)
    path.write_text(source("kv", l5="both"))
    shutil.rmtree(storage.cache_dir())
    stopped.git("gc", "--prune=now")
    sequence.resume(stopped.fork)
    assert stopped.subjects() == ["Pad more", "Pin the thread"]
    assert "-theirs\n+both\n" in (stopped.patches / "pad.patch").read_text()
    assert not stopped.export_and_reapply().changes


def test_abort_restores_everything_and_saves_the_resolution(stopped, template):
    (stopped.checkout / "src/kv.cpp").write_text("half done")
    sequence.abort(stopped.fork)
    assert files_of(stopped.checkout) == files_of(template.checkout)
    assert stopped.git("rev-parse", "HEAD", "upstream") == template.git("rev-parse", "HEAD", "upstream")
    assert not stopped.git("status", "--short")
    assert stopped.git("show", f"{stopped.saved()[0]}:src/kv.cpp") == "half done"
    with pytest.raises(InputError, match="No rebase"):
        sequence.abort(stopped.fork)


def test_skip(stopped):
    assert sequence.resume(stopped.fork, skip=True).dropped == ("pad.patch",)
    assert (stopped.checkout / "src/kv.cpp").read_text() == source("kv", l5="theirs")
    assert not stopped.saved()


@pytest.mark.slow
def test_a_resolution_that_was_committed_and_a_second_conflict(world):
    world.advance(l5="theirs")
    commit(world.upstream, "Remove", {"src/server.cpp": None})
    with pytest.raises(sequence.ConflictError):
        rebase.start(world.fork, "master")
    commit(world.checkout, "Resolved", {"src/kv.cpp": source("kv", l5="both")})
    with pytest.raises(sequence.ConflictError, match=r"pin\.patch"):
        sequence.resume(world.fork)
    with pytest.raises(ForkctlError, match=r"Still in conflict: src/server\.cpp"):
        sequence.resume(world.fork)
    world.git("rm", "src/server.cpp")
    assert sequence.resume(world.fork).dropped == ("pin.patch",)
    assert world.subjects() == ["Pad more"]


def test_patches_edited_during_a_rebase_are_not_overwritten(stopped):
    stopped.list("pad.patch")
    with pytest.raises(ForkctlError, match="changed during the rebase"):
        sequence.resume(stopped.fork, skip=True)


def test_an_edit_made_during_the_fetch_is_saved(world, monkeypatch):
    def fetch_and_edit(fork, ref, fetch=fetching.fetch_ref):
        (world.checkout / "README").write_text("mine")
        return fetch(fork, ref)

    world.advance(l20="x")
    monkeypatch.setattr(fetching, "fetch_ref", fetch_and_edit)
    rebase.start(world.fork, "master")
    assert world.git("show", f"{world.saved()[0]}:README") == "mine"


def test_unexported_work_is_refused(world):
    world.advance(l20="x")
    (world.checkout / "README").write_text("mine")
    with pytest.raises(ForkctlError, match="uncommitted changes"):
        rebase.start(world.fork, "master")
    world.git("commit", "-am", "Mine")
    with pytest.raises(ForkctlError, match="unexported commits"):
        rebase.start(world.fork, "master")


@pytest.mark.parametrize("pypi", [None, PypiPin(version="0.30", sha256="d" * 64)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# é\nupstream:\n    commit: 'a'  # one\n    url: u\nname: n",
        "upstream:\r\n  url: u\r\n  commit: a\r\n  pypi:  # one\r\n"
        "    version: 1 # two\r\n    sha256: b\r\n# end\r\n",
        "upstream:\n  pypi: {version: 1, sha256: b}  # one\n  url: u\n  commit: a\n",
        "upstream:\n  url: u\n  pypi:  # one\n  commit: a\n",
        "upstream: {url: u, commit: a}  # one\n",
        '{"upstream": {"url": "u",\n  "commit": "a"}}',
        "# top\n---\n  upstream:\n     url: u\n     # why\n     commit: >-\n       a\n  name: n\n...\n",
        "name: &n u\nupstream:\n  url: *n  # one\n  commit: a\n  pypi: null\n",
    ],
)
def test_the_pin_is_rewritten_with_comments_kept(text, encoding, pypi):
    target = Upstream(url="u", commit="c" * 40, pypi=pypi)
    result = pin.rewrite(text.encode(encoding), target).decode(encoding)
    assert yaml.load(result, yaml.BaseLoader)["upstream"] == target.model_dump(exclude_none=True)
    assert result.count("#") == text.count("#")
    assert result.count("\r") == (result.count("\n") if "\r" in text else 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_rest_of_fork_yaml_stays_byte_for_byte(encoding):
    text = (
        "\ufeff# top\n---\nname:   010\nupstream:\n    url: 'u'\n    commit: COMMIT  # tested\n\n"
        "# about these\nvariables:\n  A:   { default: off,\n         values: [0.30, ~] }\nlist:\n- null\n"
    )
    before, after = (text.replace("COMMIT", digit * 40).encode(encoding) for digit in "a1")
    assert pin.rewrite(before, Upstream(url="u", commit="1" * 40)) == after


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_markers_show_the_base_if_the_users_git_asks_for_it(world, scope):
    own = str(Path.home() / ".gitconfig")
    world.git("config", scope, "merge.conflictStyle", "diff3", GIT_CONFIG_GLOBAL=own)
    world.advance(l5="theirs")
    with pytest.raises(sequence.ConflictError):
        rebase.start(world.fork, "master")
    file = world.checkout / "src/kv.cpp"
    assert re.search(r"theirs\n\|{7} .*\nkv line 5\n={7}\npad\n", file.read_text())
    file.write_text(re.sub(r"(?m)^[<=>]{7}.*\n", "", file.read_text()))
    with pytest.raises(ForkctlError, match="markers remain"):
        sequence.resume(world.fork)
