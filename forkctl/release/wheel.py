"""llama-cpp-python on a build's library. Nothing is compiled: the bindings are pure Python."""

import re
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

from forkctl import storage
from forkctl.builds import archive, elf
from forkctl.builds.binaries import Build, BuildRecord
from forkctl.builds.profiles import is_on
from forkctl.builds.recipe import Recipe
from forkctl.builds.tar import tarfile
from forkctl.errors import InputError
from forkctl.fork import PypiPin
from forkctl.series.upstream import pypi

_LOADED_BY_NAME = ("libllama.so", "libggml.so", "libmtmd.so")
_ABOUT = "Wheel-Version: 1.0\nGenerator: forkctl\nRoot-Is-Purelib: false\nTag: {}\n"


def bindings(pin: PypiPin) -> Path:
    """A folder with the release's `llama_cpp` package and its metadata."""
    folder = storage.cache_dir() / "upstream" / f"bindings-{pin.sha256[:12]}"
    wanted = re.compile(r"llama_cpp/.*|PKG-INFO|LICENSE\.md")

    def fill(staging: Path) -> None:
        with tarfile.open(pypi.source_package(pin), "r|gz") as package:
            for member in package:
                if wanted.fullmatch(name := member.name.partition("/")[2]):
                    package.extract(member.replace(name=name), staging, filter="data")

    return storage.made_once(folder, "llama-cpp-python's bindings", fill)


def require_match(planned: Build | Recipe) -> PypiPin:
    """ctypes cannot see a changed struct: bindings for another commit would corrupt parameters in silence."""
    made = planned.record
    if made is None:
        raise InputError(
            f"{planned.name} was not built by forkctl, so its commit is unknown.", "Name a profile."
        )
    commit = made.upstream_commit
    fix = "Move the fork to the commit that a release binds: `forkctl rebase pypi:VERSION`."
    if made.pypi is None:
        raise InputError(f"fork.yaml names no llama-cpp-python release for the pin {commit[:9]}.", fix)
    if (bound := pypi.vendored_commit(made.pypi)) != commit:
        raise InputError(
            f"llama-cpp-python {made.pypi.version} binds {bound[:9]}, not the pin {commit[:9]}.", fix
        )
    if is_on(made.options.get("GGML_BACKEND_DL")) or not is_on(made.options.get("BUILD_SHARED_LIBS", "ON")):
        raise InputError(
            f"Python cannot load {planned.name}: it needs shared libraries, without GGML_BACKEND_DL.",
            "Use the cuda or cpu profile.",
        )
    return made.pypi


def make_wheel(build: Build, output: Path) -> Path:
    pin, record = require_match(build), build.record
    assert record
    source = bindings(pin)
    version = f"{pin.version}+{_build_version(record)}"
    tag = f"py3-none-{re.sub(r'[-.]', '_', sysconfig.get_platform())}"
    info = f"llama_cpp_python-{version}.dist-info"
    files = {
        f"llama_cpp/{n}": f for n, f in archive.contents(source / "llama_cpp").items() if f.suffix != ".pyc"
    }
    # A wheel holds no links, so each library goes in under the names that it is loaded by.
    for library in (found for name in ("libggml*", *_LOADED_BY_NAME) for found in build.libraries(name)):
        files[f"llama_cpp/lib/{elf.soname(library) or library.name}"] = library
    files |= {
        f"llama_cpp/lib/{name}": library for name in _LOADED_BY_NAME for library in build.libraries(name)
    }
    files[f"{info}/licenses/LICENSE.md"] = source / "LICENSE.md"
    files |= {f"{info}/licenses/{file.name}": file for file in (build.bin_dir.parent / "licenses").iterdir()}
    texts = {
        f"{info}/METADATA": re.sub(
            r"(?m)^Version: .*$", f"Version: {version}", (source / "PKG-INFO").read_text(), count=1
        ),
        f"{info}/forkctl-build.json": record.model_dump_json(indent=2),
    }
    return write(output / f"llama_cpp_python-{version}-{tag}.whl", files, texts, record.upstream_time)


def write(path: Path, files: Mapping[str, Path], texts: Mapping[str, str], seconds: int) -> Path:
    """`seconds` is the time of its files."""
    from wheel.wheelfile import WheelFile

    def entry(name: str, executable: bool = False) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(name, time.gmtime(seconds)[:6])
        info.external_attr = (0o100755 if executable else 0o100644) << 16
        info.compress_type = zipfile.ZIP_DEFLATED
        return info

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging:
        with WheelFile(Path(staging, path.name), "w") as wheel:
            for name, file in sorted(files.items()):
                wheel.writestr(entry(name, bool(file.stat().st_mode & 0o100)), file.read_bytes())
            for name, text in texts.items():
                wheel.writestr(entry(name), text)
            wheel.writestr(entry(f"{wheel.dist_info_path}/WHEEL"), _ABOUT.format(path.stem.split("-", 2)[2]))
        Path(staging, path.name).replace(path)
    return path


def _build_version(record: BuildRecord) -> str:
    backend = "cuda" if "cuda" in record.toolchain else "cpu"
    words = [record.version.partition("+")[2] or "stock", backend, "lean" if record.lean else ""]
    return local_version(".".join(words))


def local_version(text: str) -> str:
    """Installers drop the leading zeros of a part that is all digits, so such a part gets a letter."""
    parts = re.split(r"[^a-z0-9]+", text.lower())
    return ".".join(f"g{part}" if part.isdigit() else part for part in parts if part)
