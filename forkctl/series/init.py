"""Starts a fork in a folder, from the one that comes with forkctl."""

from pathlib import Path

from forkctl import storage
from forkctl.errors import InputError
from forkctl.fork import FILE_NAME, Fork
from forkctl.series.upstream import fetching, pin, remote

_COPIED = (
    "builds/*.yaml",
    "matrices/**/*",
    ".github/workflows/upstream.yml",
    ".github/workflows/release.yml",
)
_NO_PATCHES = b"""default_matrices: {gpu: stock-cuda, cpu: stock-cpu}
variables:  # those that your patches read, each as `NAME: switch`, `NAME: count` or `NAME: text`
"""
_GIT_RULES = {
    ".gitignore": ("/llama.cpp/", "/builds/out/", "/results/", "/.forkctl/", "/dist/"),
    ".gitattributes": ("patches/** -text whitespace=-trailing-space,-space-before-tab",),
}


def bundled_fork() -> Fork:
    """A wheel holds it; in an editable install it is the repository."""
    package = Path(__file__).parent.parent
    return Fork.load(package / "bundled" if (package / "bundled" / FILE_NAME).exists() else package.parent)


def copy_bundled(folder: Path) -> Fork:
    _require_no_fork(folder)
    return _create(folder, _bundled_files(*_COPIED, "patches/**/*", FILE_NAME))


def start_empty(folder: Path, url: str | None = None, ref: str | None = None) -> Fork:
    """A fork with no patches. By default it has the bundled fork's pin, or the HEAD of another `url`."""
    _require_no_fork(folder)
    target = bundled_fork().upstream
    if url or ref:
        target = fetching.resolve(remote.locate(url or target.url, Path.cwd()), ref or "HEAD", folder)
    # A matrix that sets one of the bundled patches' variables would be refused here.
    theirs = [name.encode() for name in bundled_fork().variables]
    files = {
        path: text for path, text in _bundled_files(*_COPIED).items() if not any(n in text for n in theirs)
    }
    return _create(folder, files | {"patches/series": b"", FILE_NAME: pin.new_file(target) + _NO_PATCHES})


def _require_no_fork(folder: Path) -> None:
    if (folder / FILE_NAME).exists():
        raise InputError(f"{folder.resolve()} is a fork already.", "Name another folder.")


def _bundled_files(*patterns: str) -> dict[str, bytes]:
    root = bundled_fork().root
    paths = [path for pattern in patterns for path in sorted(root.glob(pattern))]
    return {str(p.relative_to(root)): p.read_bytes() for p in paths if p.is_file() and p.name[0] != "."}


def _create(folder: Path, files: dict[str, bytes]) -> Fork:
    """fork.yaml is the last of `files`, so an interrupted init can be repeated."""
    present = [name for name in files if (folder / name).exists()]
    if taken := [n for n in present if (folder / n).is_dir() or (folder / n).read_bytes() != files[n]]:
        raise InputError(
            f"{folder.resolve()} already has {', '.join(taken)}.", "Move that away, or name another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, rules in _GIT_RULES.items():
        _add_lines(folder / name, rules)
    for name, content in files.items():
        if name not in present:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(folder / name, content)
    return Fork.load(folder)


def _add_lines(path: Path, lines: tuple[str, ...]) -> None:
    content = path.read_bytes() if path.exists() else b""
    missing = b"".join(f"{line}\n".encode() for line in lines if line.encode() not in content.splitlines())
    if missing:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        storage.write_atomically(path, content + separator + missing)
