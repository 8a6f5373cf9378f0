"""Writes a synthetic model with every core.

gguf.GGUFWriter wants each tensor whole and in order, and takes seconds over a large vocabulary.
"""

import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from forkctl import progress
from forkctl.host import resources
from forkctl.models.header import Header
from forkctl.models.synth import vocabulary, weights

_CODES = {"INT32": "i", "UINT64": "Q", "FLOAT32": "f", "BOOL": "?"}
_WIDE_KEYS = (".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")


def write(path: Path, header: Header, threads: int | None = None) -> None:
    """The bytes do not depend on the number of threads."""
    offsets = [0, *itertools.accumulate(_aligned(tensor.size) for tensor in header.tensors[:-1])]
    start = _aligned(path.write_bytes(_encode(header, offsets)))
    # Through a mapping, since write() locks the whole file on most file systems and threads would queue.
    data = np.memmap(path, np.uint8, "r+", start, offsets[-1] + header.tensors[-1].size)

    def fill(piece: weights.Piece) -> None:
        made, offset = weights.bytes_of(header, piece), offsets[piece.tensor] + piece.offset
        data[offset : offset + len(made)] = made

    pieces = list(weights.pieces(header))
    with (
        progress.task(f"Making {header.metadata['general.name']}") as update,
        ThreadPoolExecutor(threads or resources.usable_cpus()) as pool,
    ):
        try:
            for done, _ in enumerate(pool.map(fill, pieces), 1):
                update(done, len(pieces), "")
        finally:
            pool.shutdown(cancel_futures=True)


def _aligned(size: int) -> int:
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def _encode(header: Header, offsets: list[int]) -> bytes:
    metadata = {"general.architecture": header.architecture} | header.metadata
    entries = metadata | vocabulary.metadata(header.numbers("vocab_size")[0])
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(header.tensors), len(entries))]
    for key, value in entries.items():
        items: list[Any] = value if isinstance(value, list) else [value]
        kind = GGUFValueType.UINT64 if key.endswith(_WIDE_KEYS) else GGUFValueType.get_type(items[0])
        if isinstance(value, list):
            parts += [_string(key), struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(items))]
        else:
            is_count = kind == GGUFValueType.INT32  # llama.cpp wants those unsigned
            parts += [_string(key), struct.pack("<I", GGUFValueType.UINT32 if is_count else kind)]
        if kind == GGUFValueType.STRING:
            parts += map(_string, items)
        else:
            parts.append(struct.pack(f"<{len(items)}{_CODES[kind.name]}", *items))
    for tensor, offset in zip(header.tensors, offsets, strict=True):
        rank, number = len(tensor.shape), GGMLQuantizationType[tensor.type]
        parts += [_string(tensor.name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, number, offset)]
    return b"".join(parts)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
