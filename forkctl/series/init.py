"""Starts a fork in a folder, from the one that comes with forkctl."""

from collections.abc import Collection
from pathlib import Path

from forkctl import storage
from forkctl.errors import InputError
from forkctl.fork import FILE_NAME, Fork
from forkctl.series.commits import encode
from forkctl.series.patches import folders
from forkctl.series.template import NO_PATCHES, RECORD, Template, bundled_fork
from forkctl.series.upstream import fetching, pin, remote

_GIT_RULES = {
    ".gitignore": ("/llama.cpp/", "/builds/out/", "/results/", "/.forkctl/", "/dist/"),
    ".gitattributes": ("patches/** -text whitespace=-trailing-space,-space-before-tab",),
}


def copy_bundled(folder: Path) -> Fork:
    _require_no_fork(folder)
    template = Template.bundled(empty=False)
    return _create(folder, _files_of(template), template.executable)


def start_empty(folder: Path, url: str | None = None, ref: str | None = None) -> Fork:
    """A fork with no patches. By default it has the bundled fork's pin, or the HEAD of another `url`."""
    _require_no_fork(folder)
    target = bundled_fork().upstream
    if url or ref:
        target = fetching.resolve(remote.locate(url or target.url, Path.cwd()), ref or "HEAD", folder)
    files = _files_of(Template.bundled(empty=True))
    return _create(folder, files | {FILE_NAME: pin.new_file(target) + encode(NO_PATCHES)})


def _require_no_fork(folder: Path) -> None:
    if (folder / FILE_NAME).exists():
        raise InputError(f"{folder.resolve()} is a fork already.", "Name another folder.")


def _files_of(template: Template) -> dict[str, bytes]:
    return {name: encode(text) for name, text in ({RECORD: template.record()} | template.files).items()}


def _create(folder: Path, files: dict[str, bytes], executable: Collection[str] = ()) -> Fork:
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
        if name in executable:
            folders.make_executable(folder / name)
    return Fork.load(folder)


def _add_lines(path: Path, lines: tuple[str, ...]) -> None:
    content = path.read_bytes() if path.exists() else b""
    missing = b"".join(f"{line}\n".encode() for line in lines if line.encode() not in content.splitlines())
    if missing:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        storage.write_atomically(path, content + separator + missing)
