"""Builds of other refs and of parts of the series."""

import os
import subprocess

import pytest

from forkctl.builds import builder, changes
from forkctl.builds.names import BuildName, Ref, as_file_name
from forkctl.builds.sources import ConflictError
from forkctl.errors import ForkctlError, InputError
from forkctl.series.source import read_file
from tests.builds.history import History

SECOND = "--- /dev/null\n+++ b/NOTES\n@@ -0,0 +1 @@\n+notes\n"
THIRD = "--- a/NOTES\n+++ b/NOTES\n@@ -1 +1 @@\n-notes\n+more notes\n"
OTHER = 'const char * place(void) { return "elsewhere"; }\n'


@pytest.fixture
def fork(make_fork):
    made = make_fork()
    for name, text in (
        ("notes", SECOND),
        ("more", THIRD),
        ("series", "word.patch\nnotes.patch\nmore.patch\n"),
    ):
        (made.patches_dir / (name if name == "series" else f"{name}.patch")).write_text(text)
    return made


@pytest.fixture
def upstream(fork, tmp_path):
    return History(tmp_path / "upstream")


def planned(fork, name):
    source = builder.plan(fork, name).source
    return [patch.name.removesuffix(".patch") for patch in source.patches], source


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("cuda:stock@pypi:0.3.36", ("cuda", "stock", "", Ref("pypi:0.3.36"))),
        ("cuda:upto=a.patch@v1@2", ("cuda", "upto", "a.patch", Ref("v1@2"))),
        ("cuda@git@example.org:a/b.git#main", ("cuda", "", "", Ref("main", "git@example.org:a/b.git"))),
        ("cuda:with=git@example.org:b#x..y", ("cuda", "with", "", Ref("x..y", "git@example.org:b"))),
    ],
)
def test_names_read_back(text, parts):
    assert BuildName.parse(text) == BuildName(*parts) and str(BuildName(*parts)) == text


def test_the_page_of_a_pull_request_is_a_ref():
    assert Ref.parse("https://example.org/a/b/pull/12/files") == Ref(
        "pull/12/head", "https://example.org/a/b"
    )


def test_a_builds_folder_abbreviates_commits():
    assert as_file_name(f"cpu:with={40 * 'a'}..{40 * 'b'}") == "cpu-with-aaaaaaaaa..bbbbbbbbb"


def test_parts_of_the_series(fork):
    assert planned(fork, "cpu:upto=notes")[0] == ["word", "notes"]
    names, source = planned(fork, "cpu:without=word.patch")
    assert names == ["notes", "more"] and b"upstream" in read_file(source, "word.c")
    assert read_file(source, "NOTES") == b"more notes\n" and not fork.checkout.exists()
    with pytest.raises(ConflictError, match=r"patches/more\.patch conflicts in NOTES"):
        builder.plan(fork, "cpu:without=notes")


def test_a_ref_with_and_without_the_series(fork, upstream, tmp_path):
    commit = upstream.branch("pull/7/head", {"other.c": OTHER})
    elsewhere = upstream.clone(tmp_path / "elsewhere").branch("idea", {"LICENSE": "ours\n"})

    names, source = planned(fork, "cpu@pull/7/head")
    assert (len(names), source.upstream_commit) == (3, commit)
    assert b"fork" in read_file(source, "word.c") and b"elsewhere" in read_file(source, "other.c")
    assert planned(fork, "cpu:upto=word@pull/7/head")[0] == ["word"]
    names, source = planned(fork, f"cpu:stock@{tmp_path}/elsewhere#idea")
    assert (names, source.upstream_commit) == ([], elsewhere) and not fork.checkout.exists()


def test_a_change_starts_at_its_merge_base_however_far_upstream_has_gone(fork, upstream):
    base = upstream.commit({"LICENSE": "later\n"})
    head = upstream.branch("idea", {"other.c": "// a start\n"}, {"other.c": OTHER})
    later = [upstream.commit({"count": str(number)}) for number in range(70)]

    assert changes.find(fork, Ref("idea")) == changes.Change(base, head)
    assert changes.find(fork, Ref(later[-1])) == changes.Change(later[-2], later[-1])
    names, source = planned(fork, "cpu:with=idea")
    assert len(names) == 3 and source.upstream_commit == fork.upstream.commit
    assert (read_file(source, "other.c"), read_file(source, "LICENSE")) == (OTHER.encode(), b"MIT\n")


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("cpu@clash", ConflictError, r"patches/word\.patch conflicts in word\.c"),
        ("cpu:with=clash", ConflictError, r"conflicts with the fork in word\.c"),
        ("cpu:stock@absent", InputError, "no commit, tag or branch `absent`"),
        ("cpu:stock@no/such/folder#main", ForkctlError, "Cannot fetch from"),
        ("cpu:upto=note", InputError, "`note` is not in patches/series"),
        ("cpu:stok@clash", InputError, "is not a build"),
        ("cpu@", InputError, "is not a build"),
        ("cpuu@clash", InputError, "Did you mean `cpu`"),
        ("cpu@https://me:hunter2@example.org/a#b", InputError, "holds a user or a token"),
    ],
)
def test_what_cannot_be_built_is_named_before_any_compiling(fork, upstream, name, kind, message):
    upstream.branch("clash", {"word.c": 'const char * word(void) { return "theirs"; }\n'})
    with pytest.raises(kind, match=message) as error:
        builder.plan(fork, name)
    assert "hunter2" not in str(error.value) and not fork.checkout.exists() and not fork.builds_dir.exists()


@pytest.mark.slow
def test_a_ref_compiles_only_what_it_changed_and_is_handed_no_secret(fork, upstream, forkctl, monkeypatch):
    script = (upstream.path / "CMakeLists.txt").read_text() + "execute_process(COMMAND env)\n"
    printer = '#include <stdlib.h>\nint main(void) { return system("env"); }\n'
    upstream.branch("idea", {"CMakeLists.txt": script, "main.c": printer})
    for name in ("HF_TOKEN", "GGML_RPC_TOKEN", "DATABASE_URL"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/office.pem")

    builder.obtain(fork, "cpu:stock@idea")
    upstream.branch("idea", {"other.c": OTHER}, start="idea")
    log = (builder.obtain(fork, "cpu:stock@idea").bin_dir.parent / "build.log").read_text()
    shown = forkctl("exec", "cpu:stock@idea", "--", "llama-server", cwd=fork.root).stdout

    assert [line.rpartition("/")[2] for line in log.splitlines() if "Building C" in line] == ["other.c.o"]
    for seen in (log, shown):
        assert "GGML_SCHED_DEBUG=1" in seen and "office.pem" in seen and "hunter2" not in seen
        assert f"HOME={os.environ['HOME']}\n" not in seen


@pytest.mark.slow
def test_libraries_that_a_fork_leaves_outside_bin_come_along(fork, upstream):
    script = (upstream.path / "CMakeLists.txt").read_text()
    moved = script.replace("LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin", "LIBRARY_OUTPUT_DIRECTORY src")
    upstream.branch("layout", {"CMakeLists.txt": moved})
    program = builder.obtain(fork, "cpu@layout").program("llama-server")
    assert subprocess.check_output([program], env={}, text=True) == "fork\n"
