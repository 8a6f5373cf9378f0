"""Makes a release archive of a finished build. It depends on the build's folder alone."""

import json
import tempfile
from pathlib import Path

from forkctl import progress, storage
from forkctl.build import archive, elf, names
from forkctl.build.binaries import RECORD, Build, BuildRecord
from forkctl.build.recipe import Recipe
from forkctl.build.toolchain import cuda
from forkctl.errors import ForkctlError, InputError

MANIFEST = "manifest.json"
FORMAT = 1
COMPANION = "-cudart"
CUDA_RUNTIME = ("libcudart.so", "libcublas.so", "libcublasLt.so")


def objections(made: BuildRecord | Recipe) -> list[str]:
    """Why it should not be shipped. A recipe can be asked before the time is spent on it."""
    unexported = made.source.unexported if isinstance(made, Recipe) else made.unexported
    reasons = [
        (made.native, "it is tuned to the CPU that built it (GGML_NATIVE), and may crash on others"),
        (made.lean, "it is lean, and refuses most models"),
        (unexported, "it has changes that are in no patch, so nobody could build it again"),
    ]
    return [reason for applies, reason in reasons if applies]


def require_fit(planned: Build | Recipe, force: bool) -> None:
    made = planned.record if isinstance(planned, Build) else planned
    if made is None:
        raise InputError(
            f"{planned.name} was not built by forkctl, so nothing is known of how it was made.",
            "Package a profile, such as release or release-cpu.",
        )
    if (reasons := objections(made)) and not force:
        raise InputError(
            f"{planned.name} is not fit for release: {'; '.join(reasons)}.",
            "Use the release or release-cpu profile, after `forkctl export`. With --force it is packaged anyway, "
            "and the manifest says why it should not be.",
        )


def package(build: Build, output: Path, *, cuda_runtime: bool = False, force: bool = False) -> list[Path]:
    """Returns the archives, then the checksum file, which keeps its entries for other archives."""
    require_fit(build, force)
    record = build.record
    assert record
    if cuda_runtime and "cuda" not in record.toolchain:
        raise InputError(
            f"{build.name} is not a CUDA build, so it needs no CUDA runtime.", "Leave the option out."
        )
    root, name = build.bin_dir.parent, archive_name(record)
    files = {
        path: file
        for path, file in archive.contents(root).items()
        if path == RECORD or path.startswith(("bin/", "licenses/", "patches/"))
    }
    check_relocatable(build)
    output.mkdir(parents=True, exist_ok=True)
    with progress.task(f"Packaging {name}"), tempfile.TemporaryDirectory() as scratch:
        files[MANIFEST] = Path(scratch, MANIFEST)
        files[MANIFEST].write_text(json.dumps(_manifest(build, record), indent=2) + "\n")
        files[archive.CHECKSUMS] = Path(scratch, archive.CHECKSUMS)
        hashes = {path: storage.sha256_of(file) for path, file in files.items() if path != archive.CHECKSUMS}
        files[archive.CHECKSUMS].write_text(archive.format_checksums(hashes))
        # The companion has the same top folder, so unpacking both puts its libraries beside the programs.
        archives = {output / f"{name}.tar.gz": files}
        if cuda_runtime:
            archives[output / f"{name}{COMPANION}.tar.gz"] = _runtime_files(record)
        for path, members in archives.items():
            archive.write(path, name, members, record.upstream_time)
    checksums = output / archive.CHECKSUMS
    kept = {
        path: sha256 for path, sha256 in archive.read_checksums(checksums).items() if (output / path).exists()
    }
    new = {path.name: storage.sha256_of(path) for path in archives}
    storage.write_atomically(checksums, archive.format_checksums(kept | new))
    return [*archives, checksums]


def archive_name(record: BuildRecord) -> str:
    cuda_version = record.toolchain.get("cuda")
    backend = f"cuda{cuda_version.rpartition('.')[0]}" if cuda_version else "cpu"
    profile = names.as_file_name(record.profile).removesuffix(f"-{backend}") + "-lean" * bool(record.lean)
    parts = [record.version.replace("+", "-"), *dict.fromkeys([profile, backend]), record.toolchain["system"]]
    return "-".join(["llama", *parts])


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


def _manifest(build: Build, record: BuildRecord) -> dict[str, object]:
    versions = {version for file in binaries(build) for version in elf.symbol_versions(file)}

    def least(library: str) -> str | None:
        numbers = [v.removeprefix(f"{library}_") for v in versions if v.startswith(f"{library}_")]
        return max(
            (n for n in numbers if n[0].isdigit()), key=lambda n: [*map(int, n.split("."))], default=None
        )

    own = {file.name for file in build.bin_dir.iterdir()}
    cuda_version = record.toolchain.get("cuda")
    return {
        "format": FORMAT,
        "fork": record.fork,
        "version": record.version,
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
            "libraries": sorted({name for file in binaries(build) for name in elf.needed(file)} - own),
        },
        "not_fit_for_release": objections(record),
    }


def _runtime_files(record: BuildRecord) -> dict[str, Path]:
    toolkit = cuda.available_toolkit(record.toolchain["cuda"])
    if toolkit is None or toolkit.version() != record.toolchain["cuda"]:
        raise ForkctlError(
            f"The CUDA {record.toolchain['cuda']} toolkit that made this build is not here.",
            "Point CUDA_HOME at it.",
        )
    libraries = [library.resolve() for name in CUDA_RUNTIME if (library := toolkit.find(name))]
    files = {f"bin/{elf.soname(library)}": library for library in libraries}
    licences = [file for name in ("EULA.txt", "LICENSE") if (file := toolkit.root / name).is_file()]
    return files | {f"licenses/cuda-{file.name}": file for file in licences}
