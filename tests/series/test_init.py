import pytest

from forkctl.errors import InputError
from forkctl.series import init, template
from forkctl.series.apply import apply
from forkctl.series.patches import quilt
from tests.series.world import files_of, git


def test_copies_the_bundled_fork(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    fork, bundled = init.copy_bundled(tmp_path), template.bundled_fork()
    assert fork.upstream == bundled.upstream
    assert [p.sha256 for p in quilt.load(fork)] == [p.sha256 for p in quilt.load(bundled)]
    assert (tmp_path / ".github/workflows/upstream.yml").exists()
    assert (tmp_path / ".gitignore").read_text().startswith("mine\n/llama.cpp/\n")
    assert not fork.builds_dir.exists()


@pytest.mark.parametrize("name", ["fork.yaml", "patches/series"])
def test_never_overwrites(tmp_path, name):
    (tmp_path / "patches").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="already"):
        init.copy_bundled(tmp_path)
    assert files_of(tmp_path) == {name: b"mine"}


def test_an_empty_fork_of_a_local_repository(fresh, monkeypatch):
    monkeypatch.chdir(fresh.folder)
    folder = fresh.folder / "deep" / "new"
    with pytest.raises(InputError):
        init.start_empty(folder, "upstream", "nope")
    assert not folder.exists()
    fork = init.start_empty(folder, "upstream", "master")
    assert (fork.upstream.url, fork.upstream.commit) == (str(fresh.upstream), fresh.fork.upstream.commit)
    assert apply(fork).state.entries == ()
    git(folder, "init", "-q")
    assert git(folder, "check-ignore", "llama.cpp", ".forkctl").split() == ["llama.cpp", ".forkctl"]
