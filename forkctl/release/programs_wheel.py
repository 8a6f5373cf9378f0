"""A wheel of a build's programs, which `serve` finds once pip has installed it. It needs no forkctl to run."""

import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkctl.builds import elf, installed
from forkctl.builds.binaries import BuildRecord
from forkctl.builds.toolchain import runtime
from forkctl.release import wheel

_LAUNCHER = '''\
"""Starts the program that has the name of the command, with CUDA's libraries from NVIDIA's wheels."""

import os
import signal
import sys
from pathlib import Path


def main():
    program = Path(__file__).with_name("bin") / Path(sys.argv[0]).name
    places = map(Path, filter(None, sys.path))
    found = [folder for place in places for pattern in {patterns!r} for folder in place.glob(pattern)]
    folders = [program.parent, *found, os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, filter(None, folders)))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
'''


def write(
    output: Path, record: BuildRecord, manifest: Mapping[str, Any], members: Mapping[str, Path]
) -> Path:
    """`members` are those of the archive."""
    cuda = record.toolchain.get("cuda")
    kind = (
        "_".join(manifest["backends"][1:]).replace("cuda", f"cuda{(cuda or '').partition('.')[0]}") or "cpu"
    )
    name, version = f"{installed.PACKAGE}_{kind}", _version(record)
    glibc = manifest["requires"]["glibc"]
    system = f"manylinux_{'_'.join(glibc.split('.')[:2])}" if glibc else "linux"
    tag, info = f"py3-none-{system}_{platform.machine()}", f"{name}-{version}.dist-info"
    # A wheel holds no links, so each library goes in under the name that it is loaded by.
    files = {
        f"{installed.PACKAGE}/{kind}/{_loaded_as(path, file)}": file
        for path, file in members.items()
        if not file.is_symlink() and path != "SHA256SUMS"
    }
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name.replace('_', '-')}",
        f"Version: {version}",
        f"Summary: The programs of llama.cpp {record.version}",
        *([f"Requires-Dist: {runtime.requirement(cuda)}"] if cuda else []),
    ]
    scripts = [f"{program} = {installed.PACKAGE}.{kind}:main" for program in manifest["programs"]]
    texts = {
        f"{installed.PACKAGE}/{kind}/__init__.py": _LAUNCHER.format(patterns=runtime.PATTERNS),
        f"{info}/METADATA": "\n".join([*metadata, ""]),
        f"{info}/entry_points.txt": "\n".join(["[console_scripts]", *scripts, ""]),
    }
    return wheel.write(output / f"{name}-{version}-{tag}.whl", files, texts, record.upstream_time)


def _loaded_as(path: str, file: Path) -> str:
    return f"bin/{soname}" if path.startswith("bin/") and (soname := elf.soname(file)) else path


def _version(record: BuildRecord) -> str:
    """The release's if pip can read it. Otherwise the commit and the tree follow a 0."""
    plain = re.fullmatch(
        r"v?((?:0|[1-9]\d*)(?:\.(?:0|[1-9]\d*))*)(?:-?((?:a|b|rc)[1-9]\d*))?", record.release or ""
    )
    return plain[1] + (plain[2] or "") if plain else f"0+{wheel.local_version(record.version)}"
