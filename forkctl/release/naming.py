"""What a release's files are called."""

import re
from collections.abc import Sequence

from forkctl.builds import names
from forkctl.builds.binaries import Build, BuildRecord
from forkctl.builds.profiles import is_on

NOTES, SBOM, IMAGE = ".notes.md", ".cdx.json", ".oci.tar"

_NO_DEVICE = ("base", "cpu", "blas", "rpc")


def backends(build: Build) -> list[str]:
    """Besides the CPU's. Each is a library, unless the build is static."""
    assert build.record
    found = {re.split(r"[-.]", file.name)[1] for file in build.bin_dir.glob("libggml-*")}
    asked_for = [name for name in Build.BACKENDS if is_on(build.record.options.get(f"GGML_{name.upper()}"))]
    return sorted(found.difference(_NO_DEVICE)) if found else asked_for


def archive_name(record: BuildRecord, devices: Sequence[str]) -> str:
    """`devices` are the build's `backends`."""
    devices = devices or ["cpu"]
    cuda = "cuda" + record.toolchain.get("cuda", "").rpartition(".")[0]
    backend = "-".join(cuda if name == "cuda" else name for name in devices)
    # An option can give `release-cpu` a GPU, or take it from `cuda`.
    untrue = {"cpu", *Build.BACKENDS}.difference(devices)
    words = [word for word in names.as_file_name(record.profile).split("-") if word not in untrue]
    profile = "-".join(words).removesuffix(f"-{backend}") + ("-lean" if record.lean else "")
    version = f"{record.fork}-{record.release}" if record.release else record.version.replace("+", "-")
    parts = ["llama", version, *dict.fromkeys([profile, backend]), record.toolchain["system"]]
    return "-".join(filter(None, parts))
