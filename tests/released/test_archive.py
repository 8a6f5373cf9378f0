"""An archive of release 0.2.0 still opens whole. It is stored unpacked, and its one program is a script."""

import subprocess
from pathlib import Path

import pytest

from forkctl.builds import archive, builder
from forkctl.release import package, previous, verify

STORED = Path(__file__).with_name("format1") / "0.2.0" / "archive"


@pytest.fixture
def packed(tmp_path):
    subprocess.run(["tar", "-czf", tmp_path / "old.tar.gz", "-C", STORED.parent, STORED.name], check=True)
    return tmp_path / "old.tar.gz"


def test_it_is_verified(packed):
    with verify.verified(packed) as unpacked:
        assert "All 9 files have their listed hashes; it is 1fcb70126+fork.9a9a51e.v1.0." in unpacked.findings


def test_it_serves_as_a_build(packed, forkctl, small_gguf, tmp_path):
    assert (
        forkctl("serve", small_gguf, "--build", packed, "--", "--port", "0", cwd=tmp_path).stdout == "fork\n"
    )


def test_the_next_release_compares_itself_with_it(packed):
    before = previous.find(None, str(packed), "v1.1")
    assert before.name == "v1.0" and list(before.patches) == ["say-fork.patch", "add-notes.patch"]


def test_packaged_again_it_has_the_same_files(packed, tmp_path):
    again = package.package(builder.obtain(None, str(packed)), tmp_path / "dist")[0]
    top = archive.unpacked(again) / "llama-fork-v1.0-script-cpu-linux-x86_64"
    old, new = archive.contents(STORED), archive.contents(top)
    assert old.keys() == new.keys()
    for name in old.keys() - {package.SBOM, archive.CHECKSUMS}:  # the SBOM's layout is its library's
        assert new[name].read_bytes() == old[name].read_bytes()
