"""Seeded random-weight models of the llama architecture. They cost what real ones of their shape cost."""

import itertools
import math
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from forkctl import progress, storage
from forkctl.errors import InputError, suggest
from forkctl.host import resources
from forkctl.models.header import Header, Tensor

NAME_PREFIX = "forkctl synth:"
_VERSION = 1  # part of the file name: raise it whenever the bytes change
_HEAD_SIZE = 128
_SPECIAL = ("<unk>", "<s>", "</s>")
_SILENT_TOKENS = len(_SPECIAL) + 256
_CHUNK_BLOCKS = 1 << 19


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int
    type: str


SHAPES = {
    "tiny": Shape(2, 256, 2, 1, 512, 4096, "Q8_0"),
    "small": Shape(28, 1024, 16, 8, 3072, 151_936, "Q8_0"),
    "8b": Shape(32, 4096, 32, 8, 14_336, 128_256, "Q4_0"),
}


def path_of(name: str) -> Path:
    return storage.cache_dir() / "models" / f"synth-{name}-v{_VERSION}.gguf"


def header_of(name: str) -> Header:
    """What the file holds, without making it."""
    if name not in SHAPES:
        raise InputError(f"There is no synthetic model `{name}`.", suggest(name, SHAPES))
    shape = SHAPES[name]
    settings = {
        "context_length": 131_072,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": _HEAD_SIZE,
        "rope.freq_base": 500_000.0,
    }
    general = {
        "general.architecture": "llama",
        "general.name": NAME_PREFIX + name,
        "tokenizer.ggml.model": "llama",
    }
    return Header(general | {f"llama.{key}": value for key, value in settings.items()}, _tensors(shape))


def make(name: str) -> Path:
    header, path = header_of(name), path_of(name)
    with storage.locked(path, f"synth:{name}"):
        if not path.exists():
            resources.require_disk(path, sum(tensor.size for tensor in header.tensors), f"synth:{name}")
            partial = path.with_name(f".{path.name}.partial")
            try:
                write(partial, header)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def write(path: Path, header: Header) -> None:
    writer, kind_of = gguf.GGUFWriter(path, header.architecture), gguf.GGUFValueType
    for key, value in header.metadata.items():
        if key != "general.architecture":
            is_count = type(value) is int  # llama.cpp wants those unsigned
            writer.add_key_value(key, value, kind_of.UINT32 if is_count else kind_of.get_type(value))
    _add_vocabulary(writer, header.numbers("vocab_size")[0])
    for tensor in header.tensors:
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.float32), tensor.size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    # The writer wants each tensor whole, and the largest is 300 MB; these are appended in pieces.
    with path.open("ab") as file, progress.task(f"Making {header.metadata['general.name']}") as update:
        for index, tensor in enumerate(header.tensors):
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            if tensor.type == "F32":
                file.write(np.ones(tensor.shape, "<f4").tobytes())
                continue
            bits, blocks = np.random.PCG64([_VERSION, index]), math.prod(tensor.shape) // 32
            for start in range(0, blocks, _CHUNK_BLOCKS):
                file.write(_blocks(tensor, bits, start, min(_CHUNK_BLOCKS, blocks - start)).data)
            update(index + 1, len(header.tensors), tensor.name)


def _tensors(shape: Shape) -> tuple[Tensor, ...]:
    width, query, key = shape.width, shape.heads * _HEAD_SIZE, shape.kv_heads * _HEAD_SIZE
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, query),
        "attn_k": (width, key),
        "attn_v": (width, key),
        "attn_output": (query, width),
        "ffn_norm": (width,),
        "ffn_gate": (width, shape.feed_forward),
        "ffn_up": (width, shape.feed_forward),
        "ffn_down": (shape.feed_forward, width),
    }
    shapes = {
        "token_embd": (width, shape.vocabulary),
        "output_norm": (width,),
        "output": (width, shape.vocabulary),
    }
    shapes |= {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    block, block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[shape.type]]
    return tuple(
        Tensor(f"{name}.weight", size, shape.type, math.prod(size) // block * block_size)
        if len(size) > 1
        else Tensor(f"{name}.weight", size, "F32", 4 * size[0])
        for name, size in shapes.items()
    )


def _blocks(tensor: Tensor, bits: np.random.PCG64, start: int, count: int) -> NDArray[np.uint8]:
    """Blocks of 32 weights: a half-precision scale, then random quants."""
    size, spread = {"Q8_0": (34, 74.0), "Q4_0": (18, 4.6)}[tensor.type]
    data = bits.random_raw(count * size // 8 + 1).view(np.uint8)[: count * size].reshape(count, size)
    # Activations keep unit variance; the output is twice that, so that sampling has favourites.
    gain = {"token_embd.weight": math.sqrt(tensor.shape[0]), "output.weight": 2.0}.get(tensor.name, 1.0)
    # The quants average -0.5, so the scales take random signs, or every row would lean the same way.
    scales = np.where(data[:, 0] & 1, 1, -1) * (gain / spread / math.sqrt(tensor.shape[0]))
    if tensor.name == "output.weight":
        # Byte and control tokens are never sampled, so that every token makes one stream event.
        scales[: max(0, _SILENT_TOKENS * tensor.shape[0] // 32 - start)] = 0
    data[:, :2] = scales.astype("<f2").view(np.uint8).reshape(count, 2)
    return data


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    letters = "\N{LOWER ONE EIGHTH BLOCK}" + string.ascii_lowercase  # the first stands for a space
    pieces = itertools.chain(
        letters,
        string.ascii_uppercase + string.digits + ".,",
        ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length)),
    )
    words = list(itertools.islice(pieces, size - _SILENT_TOKENS))
    kind = gguf.TokenType
    writer.add_token_list([*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    writer.add_token_scores([0.0] * _SILENT_TOKENS + [-float(rank) for rank in range(len(words))])
    writer.add_token_types(
        [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256, *[kind.NORMAL] * len(words)]
    )
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
