"""Makes an OCI image of a release with umoci, which needs no daemon, registry or root.

There is no base image. The first layer has the libraries of this machine that the programs load, and the second the
release itself, in /app as in upstream's images.
"""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import certifi

from forkctl import process
from forkctl.builds import archive, elf
from forkctl.builds.binaries import BuildRecord
from forkctl.builds.profiles import architectures
from forkctl.errors import ForkctlError

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_KUBERNETES_DRIVER = "/usr/local/nvidia/lib64"
_CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
# glibc loads these itself, or NVIDIA's driver needs them once the container runtime has mounted it.
_BESIDE_LIBC = ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libm.so.6", "libresolv.so.2")
_NAME_SERVICES = ("libnss_dns.so.2", "libnss_files.so.2")


def require_tool() -> str:
    if not (umoci := shutil.which("umoci")):
        raise ForkctlError("An image needs umoci.", "Install it, such as with `apt-get install umoci`.")
    return umoci


def write(path: Path, record: BuildRecord, files: Mapping[str, Path]) -> None:
    """`files` are those of the archive and its companion."""
    if "bin/llama-server" not in files:
        raise ForkctlError("An image runs llama-server, which this build lacks.", "Add it to `targets`.")
    app = {f"app/{name.removeprefix('bin/')}": file for name, file in files.items()}
    libraries = _system_libraries([file for name, file in files.items() if name.startswith("bin/")])
    folders = sorted({f"/{Path(name).parent}" for name in libraries})
    created = datetime.fromtimestamp(record.upstream_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    version = record.release or record.version
    environment = {
        "PATH": "/app",
        "HOME": "/root",
        "LD_LIBRARY_PATH": ":".join(["/app", _KUBERNETES_DRIVER, *folders]),
        "SSL_CERT_FILE": f"/{_CERTIFICATES}",
        "LLAMA_ARG_HOST": "0.0.0.0",
        "LLAMA_ARG_PORT": "8080",
    }
    if "cuda" in record.toolchain:
        environment |= {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
        environment["NVIDIA_REQUIRE_CUDA"] = f"cuda>={least_cuda(record)}"
    labels = {"title": f"llama.cpp-{record.fork}", "version": version, "revision": record.tree}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".image-") as folder:
        scratch = Path(folder).absolute()
        # umoci ends a layout's path at the first colon, so it gets a relative one.
        image = f"--image=layout:{re.sub(r'[^A-Za-z0-9]+', _separator, version).strip('-.')}"

        def umoci(*words: str | Path) -> None:
            process.run([require_tool(), *words], cwd=scratch)

        umoci("init", "--layout=layout")
        umoci("new", image)
        system = libraries | {_CERTIFICATES: Path(certifi.where())} | _provenance(libraries, scratch)
        for members, time, empty in [(system, 0, ("root", "tmp")), (app, record.upstream_time, ())]:
            archive.write_plain(scratch / "layer.tar", members, time, empty)
            umoci("raw", "add-layer", image, f"--history.created={created}", "layer.tar")
        umoci(
            *("config", image, "--no-history", f"--created={created}", "--os=linux"),
            f"--architecture={_ARCHITECTURES.get(platform.machine(), platform.machine())}",
            *("--config.entrypoint=/app/llama-server", "--config.workingdir=/app"),
            "--config.exposedports=8080/tcp",
            *(f"--config.env={name}={value}" for name, value in environment.items()),
            *(f"--config.label=org.opencontainers.image.{name}={value}" for name, value in labels.items()),
        )
        umoci("gc", "--layout=layout")
        archive.write_plain(scratch / "image.tar", archive.contents(scratch / "layout"), record.upstream_time)
        (scratch / "image.tar").replace(path)


def least_cuda(record: BuildRecord) -> str:
    """A driver runs machine code from any toolkit of its major version, and PTX from no later toolkit than itself."""
    major, minor = record.toolchain["cuda"].split(".")[:2]
    return f"{major}.{0 if all(name.endswith('-real') for name in architectures(record.options)) else minor}"


def _separator(run: re.Match[str]) -> str:
    """A tag has single separators, and no `+`."""
    return "." if run[0] == "." else "-"


def _system_libraries(binaries: list[Path]) -> dict[str, Path]:
    """By their paths in the image. NVIDIA's driver is left to the container runtime."""
    own = {name for file in binaries for name in (file.name, elf.soname(file))} | {"libcuda.so.1"}
    search = os.pathsep.join(dict.fromkeys(str(file.parent) for file in binaries))
    output = process.run(["ldd", *binaries], env={"PATH": os.defpath, "LD_LIBRARY_PATH": search}, check=False)
    if missing := set(re.findall(r"(\S+) => not found", output.text)) - own:
        raise ForkctlError(
            f"The image needs {', '.join(sorted(missing))}, which this machine lacks.",
            "Make the image on the machine that made the build.",
        )
    found = {Path(name) for name in re.findall(r"(?m)^\t(?:\S+ => )?(/.+) \(0x", output.text)}
    for libc in [file for file in found if file.name == "libc.so.6"]:
        found |= {libc.with_name(name) for name in (*_BESIDE_LIBC, *_NAME_SERVICES)}
    return {
        os.path.normpath(file).lstrip("/"): file.resolve()
        for file in found
        if file.name not in own and file.exists()
    }


def _provenance(libraries: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """On Debian and Ubuntu, the libraries' licences, and their packages where image scanners look for them."""
    if not shutil.which("dpkg-query"):
        return {}
    paths = {form for file in libraries.values() for form in (str(file), str(file).removeprefix("/usr"))}
    owners = process.run(["dpkg-query", "--search", *sorted(paths)], check=False).text
    files = {"etc/os-release": Path("/etc/os-release")}
    for package in set(re.findall(r"(?m)^([^\s,]+): /", owners)):
        name = package.partition(":")[0]
        (scratch / name).write_bytes(process.run(["dpkg-query", "--status", package]).stdout)
        files[f"var/lib/dpkg/status.d/{name}"] = scratch / name
        files[f"usr/share/doc/{name}/copyright"] = Path("/usr/share/doc", name, "copyright")
    return {name: file.resolve() for name, file in files.items() if file.exists()}
