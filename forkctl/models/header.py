"""Reads what a GGUF file says about itself, and refuses one that is not whole.

gguf.GGUFReader takes seconds on a real vocabulary and rejects tensor types newer than itself, so this walks
the header directly and skips the long arrays.
"""

import hashlib
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from forkctl.errors import InputError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
SYNTHETIC = "forkctl synth:"
"""The start of a synthetic model's name."""
_LONGEST_KEPT_ARRAY = 1024
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# By number: the name, and the weights and bytes in a block. The pin has types that no release of gguf knows.
_TYPES = {
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
    **{kind.value: (kind.name, *GGML_QUANT_SIZES[kind]) for kind in GGMLQuantizationType},
}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    size: int
    """In bytes; 0 for an unknown type."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    @property
    def synthetic(self) -> bool:
        return str(self.metadata.get("general.name")).startswith(SYNTHETIC)

    def numbers(self, key: str) -> list[int]:
        """A setting of the architecture, which may have one value a layer."""
        value = self.metadata.get(f"{self.architecture}.{key}", [])
        return [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int) and n > 0]

    @property
    def weights(self) -> int:
        """In bytes."""
        return sum(tensor.size for tensor in self.tensors)

    @property
    def matrix_types(self) -> dict[str, int]:
        """Bytes by type, the largest first."""
        sizes: dict[str, int] = {}
        for tensor in self.tensors:
            if len(tensor.shape) > 1:
                sizes[tensor.type] = sizes.get(tensor.type, 0) + tensor.size
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))

    @property
    def head_sizes(self) -> set[int]:
        """Of the model and of a projector's towers. Where none is stated, it is the width over the heads."""
        sizes: set[int] = set()
        for tower in ("", "vision.", "audio.", "gen.audio."):
            keys = ("key_length", "key_length_swa", "key_length_mla", "head_dim")
            sizes |= {n for key in keys for n in self.numbers(f"{tower}attention.{key}")} or {
                width // heads
                for width in self.numbers(f"{tower}embedding_length")
                for heads in self.numbers(f"{tower}attention.head_count")
            }
        return sizes

    @property
    def tied(self) -> bool:
        """Whether the token embedding is also the output matrix."""
        return all(tensor.name != "output.weight" for tensor in self.tensors)


def split_files(path: Path) -> list[Path]:
    """All parts of a split model, whichever one is named."""
    match = _SPLIT.fullmatch(path.name)
    if not match:
        return [path]
    return [path.with_name(f"{match[1]}-{i + 1:05}-of-{match[2]}.gguf") for i in range(int(match[2]))]


def read_header(path: Path) -> Header:
    parts = [_read_file(file) for file in split_files(path)]
    return Header(parts[0].metadata, tuple(tensor for part in parts for tensor in part.tensors))


def fingerprint(path: Path) -> str:
    """Covers every byte of a file up to 256 MB, and 256 evenly spread megabytes of a larger one."""
    digest = hashlib.sha256()
    for file in split_files(path):
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for offset in range(0, size, max(1 << 20, size // 256)):
                stream.seek(offset)
                digest.update(stream.read(1 << 20))
    return digest.hexdigest()[:16]


def _read_file(file: Path) -> Header:
    if not file.is_file():
        what = "is a folder" if file.is_dir() else "does not exist"
        raise InputError(
            f"The model {file} {what}.", "Name a .gguf file, hf:OWNER/REPO[:QUANT] or synth:SHAPE."
        )
    with file.open("rb") as stream:
        start = stream.read(24)
        if not start.startswith(b"GGUF"):
            hint = " It is a Git LFS pointer." if start.startswith(b"version https://git-lfs") else ""
            raise InputError(
                f"{file} is not a GGUF file.{hint}",
                "Download the GGUF itself, or name the model as hf:OWNER/REPO to have it converted.",
            )
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header, end = _Cursor(data).header()
            except (struct.error, KeyError, ValueError, TypeError, OverflowError, ZeroDivisionError):
                raise InputError(
                    f"{file} is truncated or damaged in its header.", "Fetch it again."
                ) from None
            if end > len(data):
                raise InputError(
                    f"{file} is truncated: it has {len(data):,} of {end:,} bytes.", "Fetch it again."
                )
    return header


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.offset = 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.offset)
        self.offset += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        return str(self.take(f"{self.take('Q')[0]}s")[0], errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.take(_SCALARS[kind])[0]
        inner, count = self.take("IQ")
        if count <= _LONGEST_KEPT_ARRAY and inner != GGUFValueType.ARRAY:
            return [self.value(inner) for _ in range(count)]
        if inner == GGUFValueType.STRING:
            for _ in range(count):
                self.offset += 8 + struct.unpack_from("<Q", self.data, self.offset)[0]
        else:
            self.offset += count * struct.calcsize(_SCALARS[inner])
        return None

    def header(self) -> tuple[Header, int]:
        """Also gives the size that the file must have."""
        _magic, _version, tensor_count, key_count = self.take("4sIQQ")
        metadata = {self.string(): self.value(self.take("I")[0]) for _ in range(key_count)}
        tensors, end = [], 0
        for _ in range(tensor_count):
            name = self.string()
            shape = self.take(f"{self.take('I')[0]}Q")
            number, offset = self.take("IQ")
            kind, block, block_size = _TYPES.get(number, (f"type {number}", 1, 0))
            size = math.prod(shape) // block * block_size
            tensors.append(Tensor(name, shape, kind, size))
            end = max(end, offset + size)
        padding = -self.offset % metadata.get("general.alignment", 32) if tensors else 0
        return Header(metadata, tuple(tensors)), self.offset + padding + end
