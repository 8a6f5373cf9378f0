"""Writes archives that are the same bytes everywhere, and unpacks them safely."""

import gzip
import lzma
import os
import stat
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from forkctl import storage
from forkctl.builds.tar import tarfile
from forkctl.errors import ForkctlError

SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar", ".zip")
CHECKSUMS = "SHA256SUMS"
COMPANION = "-cudart.tar.gz"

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
            _add(tar, {f"{top}/{name}": file for name, file in files.items()}, time)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)


def write_plain(archive: Path, files: Mapping[str, Path], time: int, empty: Sequence[str] = ()) -> None:
    """Uncompressed, with no top folder, and with an entry for each folder. Anyone may write in the `empty` ones."""
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    with tarfile.open(archive, "w") as tar:
        for name in sorted({*folders, *empty}):
            member = tarfile.TarInfo(name)
            member.type, member.mtime, member.mode = tarfile.DIRTYPE, time, 0o1777 if name in empty else 0o755
            tar.addfile(member)
        _add(tar, files, time)


def _add(tar: tarfile.TarFile, files: Mapping[str, Path], time: int) -> None:
    for name, file in sorted(files.items()):
        member = tarfile.TarInfo(name)
        member.mtime = time
        if file.is_symlink():
            member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(file.readlink()), 0o777
            tar.addfile(member)
            continue
        member.size = file.stat().st_size
        member.mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
        with file.open("rb") as content:
            tar.addfile(member, content)


def unpack(archive: Path, folder: Path) -> None:
    """Nothing lands outside `folder`, whatever the archive says."""
    try:
        if archive.suffix.lower() == ".zip":
            _unzip(archive, folder)
            return
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
            # The compression's own checksum comes after the last member, where tarfile stops reading.
            while tar.fileobj.read(1 << 20):
                pass
    except tarfile.FilterError as error:
        raise _unsafe(archive, error) from None
    except EOFError:
        raise ForkctlError(f"{archive} is truncated.", _FETCH_AGAIN) from None
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise ForkctlError(f"{archive} is damaged, truncated or no archive: {cause}.", _FETCH_AGAIN) from None


def _unzip(archive: Path, folder: Path) -> None:
    """zipfile drops the modes, and writes a link as a file that holds the name of its target."""
    links = {}
    with zipfile.ZipFile(archive) as bundle:
        for entry in bundle.infolist():
            try:
                path = Path(bundle.extract(entry, folder))
            except RuntimeError as error:  # a password, or a compression that Python lacks
                raise ForkctlError(
                    f"Cannot unpack {archive}: {error}.", "Unpack it yourself, and name the folder."
                ) from None
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise _unsafe(archive, f"{entry.filename!r} clashes with a link or another file") from None
            path.chmod(0o755)
            if stat.S_ISLNK(entry.external_attr >> 16) and path.is_file():
                links[path] = os.fsdecode(path.read_bytes())
    # Links come last, so nothing is written through one, and are checked last, as one may lead through another.
    for path, target in links.items():
        if not target or "\0" in target:
            raise zipfile.BadZipFile(f"the link {path.name} has no target")
        path.unlink()
        path.symlink_to(target)
    inside = folder.resolve()
    for path, target in links.items():
        if target.startswith("/") or not Path(os.path.realpath(path)).is_relative_to(inside):
            for link in links:
                link.unlink()
            raise _unsafe(archive, f"{path.name!r} links to {target!r}, which is outside the archive")


def _unsafe(archive: Path, cause: object) -> ForkctlError:
    return ForkctlError(f"{archive} is not safe to unpack: {cause}.", "Do not use it.")


def beside(archive: Path, suffix: str) -> Path:
    """Another file of its release."""
    return archive.with_name(archive.name.removesuffix(".tar.gz") + suffix)


def unpacked(archive: Path) -> Path:
    """Its contents in the cache, with those of the companion beside it."""
    companion = beside(archive, COMPANION)
    # Hashing a release would take longer than starting it. Whatever writes a file moves its ctime.
    files = [file.stat() for file in (archive, companion) if file.exists()]
    name = storage.digest(archive.resolve(), [(file.st_size, file.st_ctime_ns) for file in files])

    def fill(folder: Path) -> None:
        unpack_checked(archive, folder)
        if companion.is_file():
            unpack(companion, folder)

    return storage.made_once(storage.cache_dir() / "archives" / name, archive.name, fill)


def unpack_checked(archive: Path, folder: Path) -> None:
    unpack(archive, folder)
    for checksums in folder.glob(f"*/{CHECKSUMS}"):
        check_contents(checksums.parent, archive.name)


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
