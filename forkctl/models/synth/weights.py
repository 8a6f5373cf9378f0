"""The values of a synthetic model's tensors.

They are sized so that activations stay near 1 at any depth. Attention adds less to the residual stream than the
feed-forward network does: it averages over the context, and where it dominates, every position comes to look
the same, routers choose the same experts, and the text is one token.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from forkctl.models.header import Header, Tensor
from forkctl.models.synth import blocks
from forkctl.models.synth.vocabulary import SILENT_TOKENS

VERSION = 2
"""Part of the file name: raise it whenever the bytes of `_varied` change. Those of `_plain` are version 1."""
VERSION_KEY = "forkctl.weights_version"
_PLAIN_PIECE = 1 << 19  # in blocks
_VARIED_PIECE = 1 << 22  # in bytes
_MIXERS = ("hc_attn", "hc_ffn", "output_hc", "nextn.hc_head")

# A matrix's output is this many times as large as its input. The default is 1.
_GAINS = {
    "output.weight": 2.0,  # so that sampling has favourites
    "attn_q.weight": 1.5,  # so that attention does
    "attn_q_b.weight": 1.5,
    "attn_output.weight": 0.5,
    "ssm_out.weight": 0.5,
    "ffn_gate_inp.weight": 2.0,
    "ffn_down_exps.weight": 1.5,  # the experts' outputs are averaged
    **{f"{name}_down.weight": 4.0 for name in _MIXERS},  # the graph divides these by the number of streams
    "hc_attn_inject.weight": 2.0,
    "hc_ffn_inject.weight": 2.0,
}
# The bounds of a vector's values. The default is that of a norm's weights.
_RANGES = {
    "attn_q_norm.weight": (0.75, 2.25),
    "attn_q.bias": (-0.8, 0.8),
    "attn_k.bias": (-0.8, 0.8),
    "attn_v.bias": (-0.3, 0.3),
    "attn_output.bias": (-0.1, 0.1),
    "attn_sinks.weight": (1.0, 5.0),
    "ffn_gate_inp.bias": (-0.5, 0.5),
    "ffn_gate_exps.bias": (-0.3, 0.3),
    "ffn_up_exps.bias": (-0.3, 0.3),
    "ffn_down_exps.bias": (-0.3, 0.3),
    "ssm_dt.bias": (-3.0, 0.0),
    "ssm_a": (-1.5, -0.05),
    "layer_output_scale.weight": (0.85, 0.98),
    "ssm_conv1d.bias": (-0.2, 0.2),
    "exp_probs_b.bias": (-0.02, 0.02),  # the best sigmoids lie close together, so more would choose by itself
    **{f"{name}_norm.weight": (1.0, 3.0) for name in _MIXERS},  # a gate then takes half
}
_NORM = (0.5, 1.5)


class Piece(NamedTuple):
    """A part of a tensor whose bytes depend on no other part, so that any thread can make it."""

    tensor: int
    """An index into the header's tensors."""
    start: int
    """Its first block."""
    blocks: int
    offset: int
    """In bytes, from the start of the tensor."""


def pieces(header: Header) -> Iterator[Piece]:
    for index, tensor in enumerate(header.tensors):
        size = _block(tensor)[1]
        step = _VARIED_PIECE // size if VERSION_KEY in header.metadata else _PLAIN_PIECE
        for start in range(0, tensor.size // size, step):
            yield Piece(index, start, min(step, tensor.size // size - start), start * size)


def bytes_of(header: Header, piece: Piece) -> NDArray[np.uint8]:
    make = _varied if VERSION_KEY in header.metadata else _plain
    return make(header, piece.tensor, piece.start, piece.blocks).ravel()


def _varied(header: Header, index: int, start: int, count: int) -> NDArray[np.uint8]:
    tensor = header.tensors[index]
    bits = np.random.SFC64([VERSION, index, start])
    if tensor.type == "F32":
        shares = (bits.random_raw(count) >> np.uint64(11)) * 2.0**-53
        return _floats(header, tensor, shares).astype("<f4").view(np.uint8)
    data = _random_blocks(tensor, bits, count)
    deviation, quiet = _deviation(header, tensor), 0
    if tensor.name == "output.weight" or (tensor.name == "token_embd.weight" and header.tied):
        # These tokens' logits stay far below the favourites'. Rows of zeros would tie, which slows samplers.
        quiet = max(0, SILENT_TOKENS * tensor.shape[0] // _block(tensor)[0] - start)
        blocks.set_scales(data[:quiet], tensor.type, deviation / 8)
    blocks.set_scales(data[quiet:], tensor.type, deviation)
    return data


def _role(tensor: Tensor) -> str:
    return tensor.name.split(".", 2)[2] if tensor.name.startswith("blk.") else tensor.name


def _deviation(header: Header, tensor: Tensor) -> float:
    """Of a matrix's weights."""
    if tensor.name.endswith("token_embd.weight") and not header.architecture.startswith("gemma"):
        return 1.0  # Gemma itself multiplies its embeddings by the root of their width
    if tensor.name == "per_layer_token_embd.weight":
        return 1 / math.sqrt(header.numbers("embedding_length_per_layer_input")[0])
    return _GAINS.get(_role(tensor), 1.0) / math.sqrt(tensor.shape[0])


def _floats(header: Header, tensor: Tensor, shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """`shares` are uniform between 0 and 1."""
    role, length = _role(tensor), tensor.shape[0]
    if role == "rope_freqs.weight":
        return _rope_factors(header, length)
    if role in ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight"):
        return (2 * shares - 1) * math.sqrt(3) * _deviation(header, tensor)
    low, high = _RANGES.get(role, _NORM)
    values = low + (high - low) * shares
    if role == "output_norm.weight" and header.tied:
        # The last layer's output still holds the token's own embedding. Were these weights all positive, that
        # token's logit would dwarf the others, and the model would repeat it.
        signs = np.where(np.floor(shares * 2**20) % 2, 1.0, -1.0)
        embedding = _deviation(header, header.tensors[0]) * math.sqrt(length)
        return values * signs * _GAINS["output.weight"] / embedding
    if role == "post_attention_norm.weight" and header.architecture.startswith("gemma"):
        return values * 0.4  # here it norms attention's output, and not the input of the next part
    if role == "attn_k_norm.weight" and header.architecture == "gemma4":
        return values / math.sqrt(length)  # Gemma 4 leaves the scale of the scores to these weights
    if role == "ffn_gate_inp.scale":
        return values * math.sqrt(length)  # and divides the router's input by this
    return values


def _rope_factors(header: Header, pairs: int) -> NDArray[np.float64]:
    """What each frequency is divided by."""
    if header.architecture == "gemma4":
        return np.where(np.arange(pairs) < pairs // 4, 1.0, 1e30)  # only a quarter of a head rotates
    # Llama 3.2 slows by 32 what turns less than once in 8,192 tokens, and leaves what turns over 4 times.
    turns = 8192 / (2 * math.pi) / header.metadata["llama.rope.freq_base"] ** (np.arange(pairs) / pairs)
    return np.asarray(1 / np.interp(turns, [1, 4], [1 / 32, 1]))


def _plain(header: Header, index: int, start: int, count: int) -> NDArray[np.uint8]:
    """For synth:tiny, small and 8b. Stored runs hold their fingerprints, so no byte may change."""
    tensor = header.tensors[index]
    if tensor.type == "F32":
        return np.ones(count, "<f4").view(np.uint8)
    whole_pieces, piece = start // _PLAIN_PIECE, _PLAIN_PIECE * _block(tensor)[1] // 8 + 1
    data = _random_blocks(tensor, np.random.PCG64([1, index]).advance(whole_pieces * piece), count)
    spread = {"Q8_0": 74.0, "Q4_0": 4.6}[tensor.type]
    gain = {"token_embd.weight": math.sqrt(tensor.shape[0]), "output.weight": 2.0}.get(tensor.name, 1.0)
    scale = gain / spread / math.sqrt(tensor.shape[0])
    scales = np.array([-scale, scale], "<f2").view("<u2").take(data[:, 0] & 1)
    if tensor.name == "output.weight":
        scales[: max(0, SILENT_TOKENS * tensor.shape[0] // 32 - start)] = 0
    data.view("<u2")[:, 0] = scales
    return data


def _block(tensor: Tensor) -> tuple[int, int]:
    """A block's weights and bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]


def _random_blocks(tensor: Tensor, bits: np.random.BitGenerator, count: int) -> NDArray[np.uint8]:
    size = _block(tensor)[1]
    return bits.random_raw(count * size // 8 + 1).view(np.uint8)[: count * size].reshape(count, size)
