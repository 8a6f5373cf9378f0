"""Writes archives that are the same bytes everywhere, and unpacks them safely."""

import gzip
import lzma
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from forkctl import storage
from forkctl.build.tar import tarfile
from forkctl.errors import ForkctlError

SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar", ".zip")
CHECKSUMS = "SHA256SUMS"

_FETCH_AGAIN = "Copy or download it again."


def write(archive: Path, top: str, files: Mapping[str, Path], time: int) -> None:
    """Only names, contents, link targets and the executable bit reach the archive."""
    partial = archive.with_name(f".{archive.name}.{os.getpid()}.partial")
    try:
        with (
            partial.open("wb") as raw,
            gzip.GzipFile("", "wb", 6, raw, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as tar,
        ):
            for name, file in sorted(files.items()):
                member = tarfile.TarInfo(f"{top}/{name}")
                member.mtime = time
                if file.is_symlink():
                    member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(file.readlink()), 0o777
                    tar.addfile(member)
                    continue
                member.size = file.stat().st_size
                member.mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
                with file.open("rb") as content:
                    tar.addfile(member, content)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)


def unpack(archive: Path, folder: Path) -> None:
    """Nothing lands outside `folder`, whatever the archive says."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as bundle:
                for entry in bundle.infolist():
                    Path(bundle.extract(entry, folder)).chmod(0o755)  # zipfile drops the modes
            return
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
            # The compression's own checksum comes after the last member, where tarfile stops reading.
            while tar.fileobj.read(1 << 20):
                pass
    except tarfile.FilterError as error:
        raise ForkctlError(f"{archive} is not safe to unpack: {error}.", "Do not use it.") from None
    except EOFError:
        raise ForkctlError(f"{archive} is truncated.", _FETCH_AGAIN) from None
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise ForkctlError(f"{archive} is damaged, truncated or no archive: {cause}.", _FETCH_AGAIN) from None


def unpacked(archive: Path) -> Path:
    """Its contents in the cache, checked against its own checksums if it has any."""
    folder = storage.cache_dir() / "archives" / storage.sha256_of(archive)[:16]
    with storage.locked(folder, archive.name):
        if not folder.exists():
            with storage.staged(folder) as staging:
                unpack(archive, staging)
                for checksums in staging.glob(f"*/{CHECKSUMS}"):
                    check_contents(checksums.parent, archive.name)
    return folder


def format_checksums(hashes: Mapping[str, str]) -> str:
    return "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(hashes.items()))


def read_checksums(file: Path) -> dict[str, str]:
    lines = file.read_text(errors="replace").splitlines() if file.is_file() else []
    return {line[66:]: line[:64] for line in lines if line}


def contents(folder: Path) -> dict[str, Path]:
    """Files and links, by their names in it."""
    return {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_symlink() or not p.is_dir()}


def check_contents(folder: Path, archive_name: str) -> int:
    """Every file is listed and has its hash; a link has that of its target. Returns how many there are."""
    listed = read_checksums(folder / CHECKSUMS)
    present = {name: file for name, file in contents(folder).items() if name != CHECKSUMS}
    for name in sorted(listed.keys() | present.keys()):
        if name not in listed:
            problem = f"is not listed in {CHECKSUMS}"
        elif name not in present or not present[name].is_file():
            problem = "is missing"
        elif storage.sha256_of(present[name]) != listed[name]:
            problem = "does not have its listed hash"
        else:
            continue
        raise ForkctlError(f"{archive_name} was altered: {name} {problem}.", _FETCH_AGAIN)
    return len(listed)
