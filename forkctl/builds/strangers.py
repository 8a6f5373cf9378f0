"""What code from a ref, which anyone may have written, gets of this machine: its files, sockets and variables."""

import functools
import itertools
import os
import re
import shutil
import site
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from forkctl import process, storage
from forkctl.errors import ForkctlError
from forkctl.fork import find_root
from forkctl.host import confinement
from forkctl.host.confinement import Network, Rules

TRUST = "FORKCTL_TRUST_REFS"

_KEPT = re.compile(
    r"PATH|LANG|LC_\w+|TERM|TZ|(LD_|DYLD_)?LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH|PKG_CONFIG_PATH"
    r"|CMAKE_PREFIX_PATH|SDKROOT|DEVELOPER_DIR|VULKAN_SDK|MKLROOT|ONEAPI_ROOT|HIPCXX|CCACHE_DISABLE"
    r"|(CUDA|HIP|ROCM|ROCR|HSA|VK|OMP|GGML|LLAMA)_\w+|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)"
)
_SECRET = re.compile(r"(^|_)(TOKEN|KEYS?|SECRET|PASSWORD|CREDENTIALS?)(_FILE)?$", re.IGNORECASE)
_SEARCH_PATHS = re.compile(r"(LD_)?LIBRARY_PATH|CPATH|\w+_INCLUDE_PATH|PKG_CONFIG_PATH|SSL_CERT_DIR")
_PREFIXES = re.compile(r"CMAKE_PREFIX_PATH|VULKAN_SDK|\w+ROOT|(CUDA|HIP|ROCM)_(HOME|PATH)")

_SYSTEM = ("usr", "bin", "sbin", "lib*", "opt", "sys", "proc", "nix/store", "gnu/store", "run/opengl-driver*")
_PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom")
_GPU_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "nvmap", "nvgpu", "nvhost*")
# Not all of a prefix, which may be ~/.local or the home folder itself.
_IN_A_PREFIX = ("bin", "lib*", "include", "targets", "nvvm", "*-linux-gnu", "share/cmake*", "pyvenv.cfg")

_FOLDER_FLAGS = ("--path", "--models-dir", "--media-path")
_OUTPUT_FLAGS = ("-o", "--output-file", "--log-file", "--kl-divergence-base", "--slot-save-path")
_OUTPUT_VARIABLES = ("FORKCTL_TRACE", "LLAMA_ARG_LOG_FILE")


def trusted() -> bool:
    """Whether the user has said that refs may run like the fork's own code."""
    return os.environ.get(TRUST, "").lower() in ("1", "yes", "true", "on")


def require_confinement() -> None:
    if not trusted() and (cause := confinement.obstacle()):
        raise ForkctlError(
            f"This system cannot confine the code of another ref than the pin: {cause}.",
            f"If you trust the ref with your files, put --trust-refs after `forkctl`, or set {TRUST}=1.",
        )


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def environment(home: Path) -> dict[str, str]:
    """Names are let through by a list, since a secret can have any name. `home` takes the place of the user's."""
    kept = {
        name: value for name, value in os.environ.items() if _KEPT.fullmatch(name) and not is_secret(name)
    }
    # cmake and ninja may be `pip --user` scripts.
    return kept | folders_in(home) | {"PYTHONUSERBASE": site.getuserbase()}


def folders_in(home: Path) -> dict[str, str]:
    return {"HOME": str(home), "TMPDIR": str(home), "CUDA_CACHE_PATH": str(home / "cuda-jit")}


def rules(
    env: Mapping[str, str], read: Iterable[Path], write: Iterable[Path], network: Network = "none"
) -> Rules:
    """The system, Python, the tools that `env` names, and the given paths."""
    require_confinement()
    tools = [path for pattern in _SYSTEM for path in Path("/").glob(pattern)]
    tools += [path for prefix in (sys.prefix, sys.base_prefix) for path in installed_in(Path(prefix))]
    for name, value in env.items():
        folders = [Path(part) for part in value.split(os.pathsep) if part.startswith("/")]
        if _SEARCH_PATHS.fullmatch(name):
            tools += folders
        elif _PREFIXES.fullmatch(name):
            tools += [path for folder in folders for path in installed_in(folder)]
    private = {Path.home().resolve(), storage.cache_dir(), find_root(Path.cwd()) or Path("/")} - {Path("/")}
    public = [part for path in tools for part in _without_private(path.resolve(), private)]
    devices = [Path("/dev", name) for name in _PLAIN_DEVICES]
    return Rules((*public, *_public_settings(), *read), (*devices, *write), network)


def installed_in(prefix: Path) -> list[Path]:
    return [path for pattern in _IN_A_PREFIX for path in prefix.glob(pattern)]


def installed_with(program: Path) -> list[Path]:
    """The program, and the headers and libraries of its installation."""
    real = program.resolve()
    return [real, *(installed_in(real.parent.parent) if real.parent.name == "bin" else ())]


def usable_path(env: Mapping[str, str], allowed: Rules) -> str:
    """Without the folders from which nothing may run, or CMake would choose a git or a Python there."""
    folders = [Path(folder).resolve() for folder in os.get_exec_path(env)]
    return os.pathsep.join(str(f) for f in folders if any(map(f.is_relative_to, allowed.read)))


def for_program(
    command: Sequence[str], env: Mapping[str, str], read: Iterable[Path] = ()
) -> Callable[[], None] | None:
    """What to call in the process before it starts `command`. None if refs are trusted.

    It may use the GPUs, take connections, read the files that it is given, and write its outputs and its HOME.
    """
    if trusted():
        return None
    require_confinement()
    _make_gpu_devices()
    folders = [Path(value) for flag, value in itertools.pairwise(command) if flag in _FOLDER_FLAGS]
    inputs = [file for word in (*command, *env.values()) for file in _files_in(word)]
    gpus = [path for pattern in _GPU_DEVICES for path in Path("/dev").glob(pattern)]
    written = [Path(env["HOME"]), *gpus, *_outputs(command, env)]
    allowed = rules(env, [*folders, *inputs, *read], written, "listen")
    return lambda: replace(allowed, write=(*allowed.write, confinement.allow_naming_threads())).enforce()


def drop_outward_links(folder: Path) -> None:
    """So that forkctl itself follows none to the user's files."""
    inside = folder.resolve()
    links = [path for path in folder.rglob("*") if path.is_symlink()]
    for link in [link for link in links if not Path(os.path.realpath(link)).is_relative_to(inside)]:
        link.unlink()


def _files_in(word: str) -> Iterator[Path]:
    """llama.cpp takes lists with commas, FILE:SCALE, and the first part of a split model for all of them."""
    for name in {word, *word.split(","), *(part.rpartition(":")[0] for part in word.split(","))}:
        if os.path.isfile(name):  # noqa: PTH113  (a word may be too long for a path)
            stem, count = re.subn(r"-\d{5}(?=-of-\d{5}\.gguf$)", "", name)
            start, _, end = stem.rpartition("-of-")
            parts = range(1, int(end[:5]) + 1) if count else ()
            yield from (Path(name), *(Path(f"{start}-{part:05}-of-{end}") for part in parts))


def _outputs(command: Sequence[str], env: Mapping[str, str]) -> Iterator[Path]:
    """Each is made empty here if it is new, since a rule can name only what exists."""
    program = Path(command[0]).name
    names = [value for flag, value in itertools.pairwise(command) if flag in _OUTPUT_FLAGS]
    if program in ("llama-bench", "test-backend-ops"):  # their -o is a format or an operation
        names = []
    elif program == "llama-quantize":
        names = [word for before, word in itertools.pairwise(command) if _are_models(before, word)][-1:]
    for path in map(Path, [*names, *(env[name] for name in _OUTPUT_VARIABLES if env.get(name))]):
        if not path.exists():
            path.touch()
        yield path


def _are_models(*words: str) -> bool:
    return all(word.endswith(".gguf") for word in words)


def _make_gpu_devices() -> None:
    """CUDA has a setuid program make this one after a boot, which a confined process cannot start."""
    if (
        Path("/dev/nvidiactl").exists()
        and not Path("/dev/nvidia-uvm").exists()
        and shutil.which("nvidia-modprobe")
    ):
        process.run(["nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"], check=False)


def _without_private(folder: Path, private: set[Path]) -> Iterator[Path]:
    """The home folder, the cache or the fork may lie under /opt or /usr, or be on a search path."""
    if not any(path.is_relative_to(folder) for path in private):
        yield folder
    elif folder not in private and os.access(folder, os.R_OK):
        for entry in folder.glob("*"):
            yield from () if entry.is_symlink() else _without_private(entry, private)


@functools.cache
def _public_settings() -> tuple[Path, ...]:
    """What every user may read of /etc. Root could read the machine's keys and passwords there."""
    return (*_public_parts(Path("/etc")), Path("/etc/resolv.conf"))


def _public_parts(path: Path) -> list[Path]:
    mode = path.lstat().st_mode
    if not mode & stat.S_IROTH:
        return []
    entries = [entry for entry in path.glob("*") if not entry.is_symlink()] if stat.S_ISDIR(mode) else []
    parts = [part for entry in entries for part in _public_parts(entry)]
    return [path] if parts == entries else parts
