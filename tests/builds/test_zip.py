import stat
import zipfile

import pytest

from forkctl.builds import archive
from forkctl.errors import ForkctlError


def zipped(path, links, files):
    with zipfile.ZipFile(path, "w") as bundle:
        for name, target in links.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK | 0o777) << 16
            bundle.writestr(entry, target)
        for name in files:
            bundle.writestr(name, "library")
    return path


def test_links_stay_links(tmp_path):
    links = {"bin/libllama.so": "libllama.so.0", "bin/libllama.so.0": "../lib/real", "lib64": "lib"}
    folder = archive.unpacked(zipped(tmp_path / "b.zip", links, ["lib/real"]))
    assert {name: str((folder / name).readlink()) for name in links} == links
    assert (folder / "bin/libllama.so").read_text() == "library"


@pytest.mark.parametrize(
    ("links", "files"),
    [
        ({"a": "../beside"}, []),
        ({"a": "/beside"}, []),
        ({"b": "d/up/..", "d/up": ".."}, []),
        ({"a": ".."}, ["a/beside"]),
    ],
)
def test_no_link_leads_out_of_the_archive(tmp_path, links, files):
    with pytest.raises(ForkctlError, match="not safe to unpack"):
        archive.unpack(zipped(tmp_path / "b.zip", links, files), tmp_path / "out")
    assert not [path for path in tmp_path.rglob("*") if path.is_symlink() or path.name == "beside"]
