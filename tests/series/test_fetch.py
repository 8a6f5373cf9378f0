import http.server
import io
import shutil
import tarfile
import threading
import zlib
from pathlib import Path

import pytest

from forkctl import storage
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork, PypiPin
from forkctl.series import init, rebase
from forkctl.series.apply import apply
from forkctl.series.check import check
from forkctl.series.upstream import fetching, pypi
from tests.series.world import git

BACKEND = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "llama_cpp_python-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama_cpp_python\\nVersion: 1.0\\n")
    return info.name
"""


@pytest.fixture
def publish(fresh, monkeypatch):
    """Makes release 1.0 of a package laid out like llama-cpp-python, in a folder that real pip reads."""
    index = fresh.folder.parent / "index"
    index.mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))

    def publish():
        path = index / "llama_cpp_python-1.0.tar.gz"
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        with tarfile.open(path, "w:gz") as archive:
            archive.add(fresh.upstream / ".git", "package/.git/modules/vendor/llama.cpp")
            for name, text in (("pyproject.toml", project), ("backend.py", BACKEND)):
                member = tarfile.TarInfo(f"package/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        return PypiPin(version="1.0", sha256=storage.sha256_of(path))

    return publish


def pin_to(world, release):
    with world.fork.file.open("a") as file:
        file.write(f"  pypi:\n    version: {release.version}\n    sha256: '{release.sha256}'\n")


def test_every_kind_of_ref(fresh):
    tagged, abbreviated, full, tip = (fresh.advance(l20=str(n)) for n in range(4))
    git(fresh.upstream, "tag", "-a", "-m", "Release", "b100", tagged)
    git(fresh.upstream, "update-ref", "refs/pull/7/head", full)
    refs = {"b100": tagged, full: full, "master": tip, abbreviated[:8]: abbreviated, "pull/7/head": full}
    assert {ref: fetching.fetch_ref(fresh.fork, ref).commit for ref in refs} == refs
    moved = fresh.advance(l21="x")
    assert fetching.fetch_ref(fresh.fork, "HEAD").commit == moved


@pytest.mark.parametrize(
    "ref", ["nope", "f" * 40, "abcdef1", "--upload-pack=x", "a:b", "*", "", "pypi:1 -e ."]
)
def test_bad_refs(fresh, ref):
    with pytest.raises(InputError, match=r"is not a|has no commit"):
        fetching.fetch_ref(fresh.fork, ref)


@pytest.mark.parametrize("ref", ["b9999", "B9999", "b12345", "9999", "12345"])
def test_a_missing_build_tag_or_a_number_is_not_taken_for_a_commit(fresh, ref):
    with pytest.raises(InputError, match=f"has no tag or branch `{ref}`"):
        fetching.fetch_ref(fresh.fork, ref)
    assert not list(storage.cache_dir().rglob("*.pack"))


def test_fetching_keeps_the_users_git_settings(fresh):
    (Path.home() / ".gitconfig").write_text(
        f'[url "{fresh.upstream}"]\ninsteadOf = mirror:llama\n[protocol]\nversion = 0\n'
    )
    old = fresh.fork.upstream.commit
    fresh.advance(l20="x")  # protocol 0 serves only the tips of refs
    assert fetching.resolve("mirror:llama", old, fresh.root).commit == old


@pytest.mark.parametrize("credentials", ["", "me:secret@"])
def test_a_server_that_wants_a_password_gets_no_prompt(tmp_path, monkeypatch, credentials):
    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(ForkctlError, match="Cannot fetch") as error:
            fetching.resolve(f"http://{credentials}127.0.0.1:{server.server_port}/x", "master", tmp_path)
        server.shutdown()
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_a_pypi_pin_needs_no_git_server_and_takes_only_objects(fresh, publish):
    git(fresh.upstream, "gc", "-q")
    git(fresh.upstream, "config", "user.name", "From the package")
    release = publish()
    pin_to(fresh, release)
    shutil.rmtree(fresh.upstream)
    with pytest.raises(ForkctlError, match="Cannot fetch"):
        apply(fresh.fork, origin="git")
    apply(fresh.fork)
    assert fresh.subjects() == ["Pad more", "Pin the thread"]
    assert not fresh.git("config", "user.name", check=False)
    pypi.source_package(release).write_text("damaged")
    assert storage.sha256_of(pypi.source_package(release)) == release.sha256


@pytest.mark.slow
def test_a_wrong_hash_or_commit_is_refused(fresh, publish):
    fresh.advance(l20="x")
    pin_to(fresh, publish())
    with pytest.raises(ForkctlError, match="does not have the pinned sha256"):
        pypi.source_package(PypiPin(version="1.0", sha256="0" * 64))
    with pytest.raises(InputError, match=r"llama-cpp-python 1\.0 holds"):
        apply(fresh.fork)


@pytest.mark.slow
def test_an_object_that_is_not_what_its_id_says_is_refused(fresh, publish):
    blob = git(fresh.upstream, "rev-parse", "HEAD:README")
    path = fresh.upstream / ".git/objects" / blob[:2] / blob[2:]
    path.unlink()
    path.write_bytes(zlib.compress(b"blob 5\0other"))
    with pytest.raises(ForkctlError, match="does not hold an intact copy"):
        pypi.vendored_commit(publish())


@pytest.mark.slow
def test_a_rebase_adds_and_removes_the_pypi_entry(fresh, publish):
    fresh.advance(l20="x")
    release = publish()
    rebase.start(fresh.fork, "pypi:1.0")
    assert fresh.fork.upstream.pypi == release
    fresh.advance(l20="y")
    rebase.start(fresh.fork, "master")
    assert fresh.fork.upstream.pypi is None


@pytest.mark.slow
def test_the_bundled_series_on_real_llama_cpp(user_cache, tmp_path):
    fork: Fork = init.copy_bundled(tmp_path)
    ref = f"pypi:{fork.upstream.pypi.version}" if fork.upstream.pypi else "pin"
    assert {fit.state for fit in check(fork, [ref])[ref].fits} == {"clean"}
    state = apply(fork).state
    assert git(fork.checkout, "rev-parse", f"HEAD~{len(state.entries)}") == fork.upstream.commit
    assert not git(fork.checkout, "status", "--short")
