"""Reads what a finished program or library needs and holds. Files that are not ELF need and hold nothing."""

import contextlib
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def _sections(file: Path, kind: str) -> Iterator[list[Any]]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with file.open("rb") as stream:
        try:
            sections = list(ELFFile(stream).iter_sections(kind))
        except ELFError:
            sections = []
        yield sections


def _tags(file: Path, *names: str) -> list[str]:
    with _sections(file, "SHT_DYNAMIC") as sections:
        return [
            getattr(tag, name)
            for s in sections
            for name in names
            for tag in s.iter_tags(f"DT_{name.upper()}")
        ]


def needed(file: Path) -> list[str]:
    return _tags(file, "needed")


def soname(file: Path) -> str | None:
    return next(iter(_tags(file, "soname")), None)


def search_path(file: Path) -> list[str]:
    return [entry for path in _tags(file, "runpath", "rpath") for entry in path.split(":")]


def symbol_versions(file: Path) -> set[str]:
    """Such as GLIBC_2.34."""
    with _sections(file, "SHT_GNU_verneed") as sections:
        return {aux.name for s in sections for _, versions in s.iter_versions() for aux in versions}


@contextlib.contextmanager
def _content(file: Path) -> Iterator[mmap.mmap | bytes]:
    if file.stat().st_size == 0:
        yield b""
        return
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def contains(file: Path, text: bytes) -> bool:
    with _content(file) as content:
        return content.find(text) >= 0


def variable_names(file: Path) -> set[str]:
    """The LLAMA_* and GGML_* names that it could hand to getenv. The linker stores a string as the tail of a
    longer one where it can, so only the end of a name is certain."""
    with _content(file) as content:
        found = [re.findall(prefix + rb"_[A-Z0-9_]+(?=\0)", content) for prefix in (b"LLAMA", b"GGML")]
    return {name.decode() for names in found for name in names}
