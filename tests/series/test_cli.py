import json

import pytest
from click.testing import CliRunner

from forkctl.cli.main import cli
from forkctl.errors import ForkctlError
from tests.series.world import commit, source


@pytest.fixture
def run(world, monkeypatch):
    monkeypatch.chdir(world.checkout / "src")
    monkeypatch.setattr("forkctl.cli.terminal.install", lambda verbose: None)

    def run(*args, status=0):
        result = CliRunner().invoke(cli, args, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def test_the_edit_loop(world, run):
    assert "up to date: 2 patches" in run("apply").stdout
    run("export", "--check")
    (world.checkout / "README").write_text("mine")
    assert "README" in run("export", "--check", status=1).stderr
    commit(world.checkout, "Mine", {})
    assert "patches/mine.patch" in run("export", "--check", status=1).stdout
    assert run("export").stdout == "added    patches/mine.patch\nupdated  patches/series\n"


@pytest.mark.slow
def test_check_bisect_and_rebase(world, run):
    new = world.advance(l5="theirs")
    table = run("check", "pin", "master", status=1).stdout.splitlines()
    assert table[2].split() == ["pad.patch", "clean", "conflict"]
    rows = json.loads(run("check", "master", "--json", status=1).stdout)
    expected = {
        "patch": "pad.patch",
        "ref": "master",
        "commit": new,
        "state": "conflict",
        "files": ["src/kv.cpp"],
    }
    assert rows[0] == expected
    assert run("bisect", "pin", "master").stdout.startswith(f"{new} Upstream moves\n")
    assert "llama.cpp/src/kv.cpp" in run("rebase", "master", status=1).stderr
    (world.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
    assert run("rebase", "--continue").stdout == f"Rebased 2 patches onto {new[:9]}.\n"


def test_a_failed_build_fails_the_check(world, run, monkeypatch):
    def fail(fork, source, profile):
        raise ForkctlError(f"no {profile} build of {source.upstream_commit}")

    monkeypatch.setattr("forkctl.builds.builder.build_source", fail)
    new = world.advance(l20="x")
    result = run("check", "--build", "master", status=1)
    assert f"no cpu build of {new}" in result.stderr
    assert result.stdout.split()[-2:] == ["(build)", "failed"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["rebase"], "exactly one"),
        (["rebase", "master", "--abort"], "exactly one"),
        (["check"], "at least one REF"),
        (["init", "--ref", "master"], "need --empty"),
        (["apply", "--from", "pypi", "--force"], "no upstream.pypi"),
        (["bisect", "a", "b", "--run", "make && ./test"], "needs a shell"),
        (["bisect", "a", "b", "--run", "'open"], "quotation"),
    ],
)
def test_bad_usage(run, args, message):
    assert message in run(*args, status=2).stderr
