import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest

from forkctl.builds import archive, builder
from forkctl.builds.recipe import Overrides
from forkctl.errors import ForkctlError, InputError
from forkctl.release import package, verify


@pytest.fixture
def release(make_fork, tmp_path):
    return package.package(builder.obtain(make_fork(), "cpu"), tmp_path / "dist")[0]


def check(path):
    with verify.verified(path) as unpacked:
        return " ".join(unpacked.findings)


@pytest.mark.slow
def test_another_folder_cache_time_and_umask_give_the_same_bytes(release, make_fork, monkeypatch, tmp_path):
    monkeypatch.setenv("FORKCTL_CACHE_DIR", str(tmp_path / "another cache"))
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    umask = os.umask(0o077)
    try:
        again = package.package(builder.obtain(make_fork("else where"), "cpu"), tmp_path / "again")[0]
    finally:
        os.umask(umask)
    assert again.read_bytes() == release.read_bytes()

    subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=release.parent, check=True)
    archive.unpack(release, tmp_path / "out")
    (top,) = (tmp_path / "out").iterdir()
    subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=top, check=True)
    manifest = json.loads((top / "manifest.json").read_text())
    assert [patch["name"] for patch in manifest["patches"]] == ["word.patch"]
    assert manifest["requires"]["glibc"].startswith("2.") and manifest["not_fit_for_release"] == []
    assert (top / "licenses/llama.cpp-LICENSE").exists() and (top / "patches/series").exists()


@pytest.mark.slow
def test_damage_is_named(release, tmp_path):
    assert "Every library resolves" in check(release)
    whole = release.read_bytes()
    for size in (len(whole) // 2, len(whole) - 4):
        release.write_bytes(whole[:size])
        with pytest.raises(ForkctlError, match="truncated"):
            check(release)
    release.write_bytes(whole)
    archive.unpack(release, tmp_path / "out")
    (top,) = (tmp_path / "out").iterdir()

    def repacked(**changes):
        files = archive.contents(top) | {f"bin/{name}.so": file for name, file in changes.items()}
        archive.write(release, top.name, {name: file for name, file in files.items() if file}, 0)
        return release

    for changes, cause in [
        ({}, "does not have the hash in the SHA256SUMS beside it"),
        ({"libllama": top / "build.json"}, "bin/libllama.so does not have its listed hash"),
        ({"libllama": None}, "bin/libllama.so is missing"),
        ({"libextra": top / "build.json"}, "bin/libextra.so is not listed"),
    ]:
        with pytest.raises(ForkctlError, match=cause):
            check(repacked(**changes))


@pytest.mark.slow
def test_unfit_builds_are_refused(make_fork, tmp_path):
    fork = make_fork()
    builder.plan(fork, "cpu")
    (fork.checkout / "extra.c").touch()
    native = Overrides(cmake={"GGML_NATIVE": "ON"})
    with pytest.raises(InputError, match=r"GGML_NATIVE.*in no patch"):
        package.require_fit(builder.plan(fork, "cpu", native), package.Wanted())

    build = builder.obtain(fork, "cpu", native)
    assert (
        check(package.package(build, tmp_path, package.Wanted(force=True))[0]).count("Its manifest warns")
        == 2
    )

    (build.bin_dir / "libllama.so").unlink()
    with pytest.raises(ForkctlError, match=r"llama-server needs libllama\.so"):
        check(package.package(build, tmp_path, package.Wanted(force=True))[0])
    shutil.copy(build.bin_dir / "llama-server", build.bin_dir / "libcuda.so.1")
    with pytest.raises(ForkctlError, match="must never ship"):
        package.package(build, tmp_path, package.Wanted(force=True))
    with pytest.raises(ForkctlError, match="outside its own folder"):
        package.package(
            builder.obtain(fork, "cpu", Overrides(cmake={"CMAKE_INSTALL_RPATH": "/opt"})),
            tmp_path,
            package.Wanted(force=True),
        )


def test_nothing_unpacks_outside_the_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with pytest.raises(ForkctlError, match="not safe to unpack"):
        archive.unpack(tmp_path / "a.tar.gz", tmp_path / "inside")
    assert not (tmp_path / "outside").exists()
