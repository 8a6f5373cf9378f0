"""Tiny models whose drafts are often right, and often not.

In each, a token's own embedding outweighs what the layers add to it. So all that share the embeddings and the output
matrix mostly agree on the next token, and yet every input can change their choice.
"""

import shutil
from dataclasses import replace

import gguf
import numpy as np

from forkctl.models import synth

_WIDTH = 256
_SMALL = {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": _WIDTH}


def write(path, name, layers, loudness, vocabulary=4096):
    """The architecture of synth:`name`, with embeddings `loudness` times as large as what a layer adds."""
    shape = synth.SHAPES[name]
    sizes = {"layers": layers, "width": _WIDTH, "heads": 2, "kv_heads": 1, "feed_forward": 256}
    if shape.experts:
        sizes |= {"experts": 4, "experts_used": 2, "expert_width": 256}
    settings = {key: _SMALL.get(key, value) for key, value in shape.settings.items()}
    shape = replace(shape, settings=settings, vocabulary=vocabulary, type="Q8_0", **sizes)
    synth.write(path, synth.describe(name, shape))

    embeddings, output = np.random.default_rng(1).standard_normal((2, vocabulary, _WIDTH))
    output[:300] = 0  # control tokens and bytes
    values = {
        "token_embd": embeddings * loudness,
        "output": output / 4,
        "nextn.eh_proj": np.hstack([np.eye(_WIDTH) * loudness, np.eye(_WIDTH) * loudness / 6]),
    }
    values |= dict.fromkeys(("output_norm", "nextn.enorm", "nextn.shared_head_norm"), np.ones(_WIDTH))
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        role = tensor.name.removesuffix(".weight").removeprefix(f"blk.{layers}.")
        if role in values:
            tensor.data[...] = gguf.quantize(values[role].astype(np.float32), tensor.tensor_type)
    return path


def reverse_ids(source, path):
    """The same model with its frequent tokens at the highest ids, where a multilingual one has most languages.

    Bytes and control tokens stay in place. Returns the old id of each new one.
    """
    file = gguf.GGUFReader(shutil.copyfile(source, path), "r+")
    kinds = file.fields["tokenizer.ggml.token_type"].contents()
    moved = [index for index, kind in enumerate(kinds) if index >= 300 and kind == gguf.TokenType.NORMAL]
    order = np.arange(len(kinds))
    order[moved] = moved[::-1]

    tokens = file.fields["tokenizer.ggml.tokens"]
    spelt = [tokens.parts[at - 1].tobytes() + tokens.parts[at].tobytes() for at in tokens.data]
    spelt = np.frombuffer(b"".join(spelt[old] for old in order), np.uint8)
    start = tokens.offset + sum(part.nbytes for part in tokens.parts[: tokens.data[0] - 1])
    file.data[start : start + len(spelt)] = spelt
    for tensor in file.tensors:
        if len(tensor.data) == len(order):
            tensor.data[...] = tensor.data[order]
    return order.tolist()
