"""Makes a release of a finished build. Its archive depends on the build's folder alone."""

import json
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkctl import progress, storage
from forkctl.builds import archive, components, elf
from forkctl.builds.binaries import RECORD, Build, BuildRecord
from forkctl.builds.profiles import is_on
from forkctl.builds.recipe import Recipe
from forkctl.builds.toolchain import cuda
from forkctl.errors import ForkctlError, InputError
from forkctl.release import image, naming, notes, previous, programs_wheel, sbom, signing

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
FORMAT = 1
SBOM = "sbom.cdx.json"
CUDA_RUNTIME = ("libcudart.so", "libcublas.so", "libcublasLt.so")


@dataclass(frozen=True)
class Wanted:
    """The options of `forkctl package` that do not change the build."""

    cuda_runtime: bool = False
    image: bool = False
    wheel: bool = False
    key: Path | None = None
    force: bool = False


_PLAIN = Wanted()


def objections(made: BuildRecord) -> list[str]:
    """Why it should not be shipped."""
    reasons = [
        (made.native, "it is tuned to the CPU that built it (GGML_NATIVE), and may crash on others"),
        (made.lean, "it is lean, and refuses most models"),
        (made.unexported, "it has changes that are in no patch, so nobody could build it again"),
    ]
    return [reason for applies, reason in reasons if applies]


def require_fit(planned: Build | Recipe, wanted: Wanted) -> BuildRecord:
    made = planned.record
    if made is None:
        raise InputError(
            f"{planned.name} was not built by forkctl, so nothing is known of how it was made.",
            "Package a profile, such as release or release-cpu.",
        )
    if isinstance(planned, Build) and not (planned.bin_dir.parent / components.FILE).exists():
        raise InputError(
            f"{planned.name} has no list of the libraries that are built into it, so its SBOM would lack them.",
            f"Delete {planned.bin_dir.parent}, and build it again.",
        )
    if (reasons := objections(made)) and not wanted.force:
        raise InputError(
            f"{planned.name} is not fit for release: {'; '.join(reasons)}.",
            "Use the release or release-cpu profile, after `forkctl export`. With --force it is packaged anyway, "
            "and the manifest says why it should not be.",
        )
    if wanted.cuda_runtime and "cuda" not in made.toolchain:
        raise InputError(
            f"{planned.name} is not a CUDA build, so it needs no CUDA runtime.", "Leave the option out."
        )
    return made


def package(
    build: Build, output: Path, wanted: Wanted = _PLAIN, since: previous.Contents | None = None
) -> list[Path]:
    """Returns the archives, the image and the wheel, then the checksum file, which keeps its other entries.

    The notes, the SBOM and the signatures lie beside them, and are not in the checksum file.
    """
    record = require_fit(build, wanted)
    check_relocatable(build)
    name, manifest = naming.archive_name(record, naming.backends(build)), _manifest(build, record)
    runtime = _runtime_files(record) if build.cuda_version and (wanted.cuda_runtime or wanted.image) else {}
    notes_file, sbom_file = output / f"{name}{naming.NOTES}", output / f"{name}{naming.SBOM}"
    output.mkdir(parents=True, exist_ok=True)
    with progress.task(f"Packaging {name}"), tempfile.TemporaryDirectory() as scratch:
        files = _members(build, record, manifest, Path(scratch))
        # The companion has the same top folder, so unpacking both puts its libraries beside the programs.
        archives = {output / f"{name}.tar.gz": files}
        if wanted.cuda_runtime:
            archives[output / f"{name}{archive.COMPANION}"] = runtime
        made = [*archives]
        if wanted.image:
            made.append(output / f"{name}{naming.IMAGE}")
            image.write(made[-1], record, files | runtime)
        if wanted.wheel:
            made.append(programs_wheel.write(output, record, manifest, files))
        for path, members in archives.items():
            archive.write(path, name, members, record.upstream_time)
        storage.write_atomically(sbom_file, files[SBOM].read_bytes())
    hashes = {path.name: storage.sha256_of(path) for path in made}
    checksums = _add_checksums(output, hashes)
    contents = previous.Contents.of_build(build.bin_dir.parent)
    downloads = notes.downloads(name, manifest, hashes)
    storage.write_atomically(notes_file, notes.render(record, contents, since, downloads))
    log.info("The release notes are in %s, and the SBOM is in %s.", notes_file, sbom_file)
    _sign([*made, notes_file, sbom_file], wanted.key)
    return [*made, checksums]


def _members(build: Build, record: BuildRecord, manifest: dict[str, Any], scratch: Path) -> dict[str, Path]:
    root = build.bin_dir.parent
    files = {
        path: file
        for path, file in archive.contents(root).items()
        if path in (RECORD, components.FILE) or path.startswith(("bin/", "licenses/", "patches/"))
    }
    hashes = {path: storage.sha256_of(file) for path, file in files.items()}

    def add(name: str, text: str) -> None:
        files[name] = scratch / name
        files[name].write_text(text, encoding="utf-8")
        hashes[name] = storage.sha256_of(files[name])

    code = {path: sha256 for path, sha256 in hashes.items() if path.startswith(("bin/", "patches/"))}
    add(SBOM, sbom.render(record, root, code, manifest["requires"]["libraries"]))
    add(MANIFEST, json.dumps(manifest, indent=2) + "\n")
    add(archive.CHECKSUMS, archive.format_checksums(hashes))
    return files


def _add_checksums(output: Path, hashes: dict[str, str]) -> Path:
    file = output / archive.CHECKSUMS
    kept = {path: sha256 for path, sha256 in archive.read_checksums(file).items() if (output / path).exists()}
    storage.write_atomically(file, archive.format_checksums(kept | hashes))
    return file


def _sign(files: list[Path], key: Path | None) -> None:
    for file in files:
        if key:
            signing.sign(file, key)
        elif (signature := signing.signature_of(file)).exists():
            signature.unlink()
            log.warning("Removed %s, which signed the file that this one replaces.", signature)
    if key:
        log.info("Each file has its signature beside it, ending in .sig.")


def binaries(build: Build) -> list[Path]:
    return sorted(file for file in build.bin_dir.iterdir() if file.is_file() and not file.is_symlink())


def check_relocatable(build: Build) -> None:
    for file in binaries(build):
        if file.name.startswith("libcuda.so") or elf.soname(file) == "libcuda.so.1":
            raise ForkctlError(
                f"{file.name} is a CUDA driver or its stub, which must never ship.", "Remove it."
            )
        for entry in elf.search_path(file):
            if not entry.startswith("$ORIGIN"):
                raise ForkctlError(
                    f"{file.name} looks for libraries in {entry or 'the working directory'}, outside its own folder.",
                    "Leave CMAKE_INSTALL_RPATH at $ORIGIN, and -rpath out of the linker flags.",
                )


def _manifest(build: Build, record: BuildRecord) -> dict[str, Any]:
    versions = {version for file in binaries(build) for version in elf.symbol_versions(file)}

    def least(library: str) -> str | None:
        numbers = [v.removeprefix(f"{library}_") for v in versions if v.startswith(f"{library}_")]
        return max(
            (n for n in numbers if n[0].isdigit()), key=lambda n: [*map(int, n.split("."))], default=None
        )

    own = {file.name for file in build.bin_dir.iterdir()}
    needed = sorted({name for file in binaries(build) for name in elf.needed(file)} - own)
    cuda_version = record.toolchain.get("cuda")
    return {
        "format": FORMAT,
        "fork": record.fork,
        "version": record.version,
        "release": record.release,
        "backends": ["cpu", *naming.backends(build)],
        "programs": [f.name for f in binaries(build) if os.access(f, os.X_OK) and f.name[:3] != "lib"],
        "web_ui": record.web_ui,
        "https": any(name.startswith(("libssl.", "libcurl")) for name in needed)
        or any(is_on(record.options.get(f"LLAMA_BUILD_{name}")) for name in ("BORINGSSL", "LIBRESSL")),
        "upstream": {"url": record.upstream_url, "commit": record.upstream_commit},
        "tree": record.tree,
        "patches": [{"name": name, "sha256": sha256} for name, sha256 in record.patches.items()],
        "profile": record.profile,
        "options": record.options,
        "toolchain": record.toolchain,
        "requires": {
            "glibc": least("GLIBC"),
            "glibcxx": least("GLIBCXX"),
            "nvidia_driver": cuda.LEAST_DRIVER.get(int(cuda_version.partition(".")[0]))
            if cuda_version
            else None,
            "libraries": needed,
        },
        "not_fit_for_release": objections(record),
    }


def _runtime_files(record: BuildRecord) -> dict[str, Path]:
    toolkit = next((t for t in cuda.available_toolkits() if t.has_version(record.toolchain["cuda"])), None)
    if toolkit is None:
        raise ForkctlError(
            f"The CUDA {record.toolchain['cuda']} toolkit that made this build is not here.",
            "Point CUDA_HOME at it.",
        )
    libraries = [library.resolve() for name in CUDA_RUNTIME if (library := toolkit.find(name))]
    files = {f"bin/{elf.soname(library)}": library for library in libraries}
    licences = [file for name in ("EULA.txt", "LICENSE") if (file := toolkit.root / name).is_file()]
    return files | {f"licenses/cuda-{file.name}": file for file in licences}
