"""Checks a release archive as someone who downloaded it would find it."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl import process, storage
from forkctl.builds import archive, installed, strangers
from forkctl.builds.binaries import Build
from forkctl.builds.toolchain import cuda
from forkctl.errors import ForkctlError, InputError
from forkctl.host import confinement, gpu
from forkctl.release import naming, package, signing


@dataclass(frozen=True)
class Unpacked:
    build: Build
    environment: dict[str, str]
    """Empty, unless the CUDA runtime has to come from a toolkit that the loader does not know."""
    findings: tuple[str, ...]


@contextlib.contextmanager
def verified(path: Path, key: Path | None = None) -> Iterator[Unpacked]:
    """Unpacks the archive, and its companion if that lies beside it, into a temporary folder.

    With a public `key`, nothing is unpacked or run unless that key signed it. Without one, what runs is confined.
    """
    if not path.is_file():
        raise InputError(f"There is no archive at {path}.", "Name a .tar.gz made by `forkctl package`.")
    if not (key or strangers.trusted()) and (cause := confinement.obstacle()):
        raise ForkctlError(
            f"Nothing shows who made {path.name}, and this system cannot confine its programs: {cause}.",
            "Give the publisher's key with --key. If you trust the archive, put --trust-refs after `forkctl`.",
        )
    companion = archive.beside(path, archive.COMPANION)
    findings = [*_check_signatures(path, companion, key), *filter(None, map(_check_hash, _others(path)))]
    with tempfile.TemporaryDirectory(prefix="forkctl-verify-") as scratch:
        findings.append(_unpack_checked(path, Path(scratch)))
        tops = list(Path(scratch).iterdir())
        if len(tops) != 1 or not (tops[0] / package.MANIFEST).is_file():
            raise ForkctlError(
                f"{path.name} has no {package.MANIFEST} in a single top folder.",
                "Name the main archive that `forkctl package` made; a companion is checked with it.",
            )
        count = archive.check_contents(tops[0], path.name)
        manifest = json.loads((tops[0] / package.MANIFEST).read_bytes())
        storage.check_format(manifest.get("format"), package.FORMAT, path)
        for patch in manifest["patches"]:
            file = tops[0] / "patches" / patch["name"]
            if not file.is_file() or storage.sha256_of(file) != patch["sha256"]:
                raise ForkctlError(
                    f"{path.name} was altered: {patch['name']} is not the patch in its manifest."
                )
        findings.append(f"All {count} files have their listed hashes; it is {manifest['version']}.")
        findings += [f"Its manifest warns: {reason}." for reason in manifest["not_fit_for_release"]]
        if companion.is_file():
            findings.append(_unpack_checked(companion, Path(scratch)))
        build = replace(Build.open(tops[0], path.name), unsigned=not key)
        package.check_relocatable(build)
        environment, finding = _resolve_libraries(build)
        yield Unpacked(build, environment, (*findings, finding))


def _others(path: Path) -> list[Path]:
    """The files of its release that lie beside the archive, but for the companion."""
    named = [archive.beside(path, suffix) for suffix in (naming.IMAGE, naming.SBOM, naming.NOTES)]
    return [
        file for file in (*named, *sorted(path.parent.glob(f"{installed.PACKAGE}_*.whl"))) if file.exists()
    ]


def _check_signatures(path: Path, companion: Path, key: Path | None) -> Iterator[str]:
    if key is None:
        if signing.signature_of(path).exists():
            yield "Its signature was not checked: give the publisher's public key with --key."
        return
    allowed = signing.allowed_signers(key)
    files = [*filter(Path.exists, [path, companion]), *_others(path)]
    checksums = path.with_name(archive.CHECKSUMS)
    if checksums.exists() and signing.signature_of(checksums).exists():  # only the workflow signs this one
        files.append(checksums)
    for file in files:
        yield f"{file.name} was signed by the key {signing.check(file, allowed)}."


def _check_hash(file: Path, unpacked: Path | None = None) -> str | None:
    """None if no checksum file beside it lists it."""
    listed = archive.read_checksums(file.with_name(archive.CHECKSUMS)).get(file.name)
    if listed and listed != storage.sha256_of(file):
        for checksums in unpacked.glob(f"*/{archive.CHECKSUMS}") if unpacked else ():
            archive.check_contents(checksums.parent, file.name)  # names the file, if it can
        raise ForkctlError(
            f"{file.name} was altered: it does not have the hash in the {archive.CHECKSUMS} beside it.",
            "Copy or download both again.",
        )
    return listed and f"{file.name} has the hash in {archive.CHECKSUMS}."


def _unpack_checked(path: Path, folder: Path) -> str:
    archive.unpack(path, folder)  # first, since it can tell a truncated archive from an altered one
    found = _check_hash(path, None if path.name.endswith(archive.COMPANION) else folder)
    return found or f"No {archive.CHECKSUMS} beside {path.name} lists it, so its own hash was not checked."


def _resolve_libraries(build: Build) -> tuple[dict[str, str], str]:
    environment, finding = {}, "Every library resolves"
    missing = _unresolved(build, {})
    runtime = cuda.runtime_folders(build.cuda_version)
    if runtime and any(name.startswith(package.CUDA_RUNTIME) for name in missing):
        environment = {"LD_LIBRARY_PATH": ":".join(runtime)}
        missing = _unresolved(build, environment)
        finding += ", the CUDA runtime through this machine's toolkit (without one, users need the companion archive)"
    excused = (
        [] if gpu.devices() else [n for n in missing if n.startswith(("libcuda.so", *package.CUDA_RUNTIME))]
    )
    if lacking := sorted(missing.keys() - excused):
        raise ForkctlError(
            f"{missing[lacking[0]]} needs {', '.join(lacking)}, which is neither in the archive nor on this machine.",
            "Install it. The CUDA runtime comes with `forkctl package --cuda-runtime`.",
        )
    return environment, finding + (
        f"; not {', '.join(sorted(excused))}, with no GPU here." if excused else "."
    )


def _unresolved(build: Build, environment: dict[str, str]) -> dict[str, str]:
    """Each missing library or symbol version, and a file that needs it."""
    ldd = shutil.which("ldd")
    if ldd is None:
        raise ForkctlError("Checking an archive's libraries needs `ldd`.", "Run it on Linux.")
    missing = {}
    for file in package.binaries(build):
        # The loader runs code that a file names as its auditor, even when it only lists.
        confine = build.confinement([ldd], environment | {"HOME": os.devnull})
        output = process.run([ldd, file], env=environment, check=False, before=confine).output
        for library, version in re.findall(r"(\S+) => not found|version `(\S+)' not found", output):
            missing[library or version] = file.name
        for name, location in re.findall(r"(lib(?:llama|ggml|mtmd)\S*) => (/.+) \(", output):
            if Path(location).resolve().parent != build.bin_dir:
                missing[name] = file.name
    return missing
