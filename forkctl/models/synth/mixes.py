"""Which type each tensor has.

A mix with a name of llama-quantize's chooses as it does, with an importance matrix only where it insists on one.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from forkctl.models.synth.shapes import Shape


class Slot(NamedTuple):
    """A tensor that has no type yet."""

    layer: int | None
    name: str
    """Without the layer, such as `attn_q.weight`."""
    size: tuple[int, ...]

    @property
    def role(self) -> str:
        return self.name.removesuffix(".weight")


class _Place(NamedTuple):
    """What llama-quantize knows when it comes to a matrix."""

    shape: Shape
    earlier: int
    """How many matrices of the same kind came before."""
    position: int
    among: int

    def in_first(self, part: int) -> bool:
        return self.position < self.among // part

    @property
    def gets_more_bits(self) -> bool:
        """The first and last eighth do, and every third between them."""
        first, last = self.among // 8, 7 * self.among // 8
        return not first <= self.position < last or (self.position - first) % 3 == 2

    @property
    def few_kv_heads(self) -> bool:
        """Only the first layer is asked, and Nemotron's has no heads."""
        return self.shape.heads >= 4 * self.shape.kv_heads and self.shape.architecture != "nemotron_h_moe"


_Rule = str | Callable[[_Place], str | None]


@dataclass(frozen=True)
class Mix:
    file_type: LlamaFileType
    usual: str
    rules: Mapping[str, _Rule] = field(default_factory=dict)
    """The exceptions, by kind of matrix. A rule that gives None makes none."""
    shares: Mapping[str, int] = field(default_factory=dict)
    """If given, the matrices without a rule are dealt these types, in these proportions."""


def _more_bits(place: _Place) -> str | None:
    return "Q6_K" if place.gets_more_bits else None


def _by_kv_heads(few: str, many: str | None = None) -> _Rule:
    return lambda place: few if place.few_kv_heads else many


def _at_first(part: int, first: str, later: str | None = None) -> _Rule:
    return lambda place: first if place.in_first(part) else later


def _below_three_bits(better: str, attn_output: str) -> dict[str, _Rule]:
    return {
        "output": "Q5_K",
        "token_embd": better,
        "attn_v": lambda place: "Q4_K" if place.few_kv_heads or place.shape.experts >= 4 else better,
        "attn_output": attn_output,
        "ffn_down": lambda place: better if place.earlier < place.among // 8 else None,
    }


def _quantized(name: str, usual: str = "", /, **rules: _Rule) -> tuple[str, Mix]:
    return name, Mix(LlamaFileType[f"MOSTLY_{name}"], usual or name, {"output": "Q6_K"} | rules)


def _dynamic(like: str, output: str, token_embd: str, **shares: int) -> Mix:
    rules = {"output": output, "token_embd": token_embd, "ssm_alpha": "Q8_0", "ssm_beta": "Q8_0"}
    return Mix(LlamaFileType[f"MOSTLY_{like}"], token_embd, rules, shares)


def _in_turn(offset: int) -> _Rule:
    return lambda place: ("IQ4_XS", "Q5_K", "Q6_K")[(place.position + offset) % 3]


# fmt: off
MIXES = dict([
    _quantized("F16", output="F16"),
    _quantized("BF16", output="BF16"),
    _quantized("Q8_0", output="Q8_0"),
    _quantized("Q6_K"),
    _quantized("Q5_K_M", "Q5_K", attn_v=_more_bits, ffn_down=_more_bits),
    _quantized("Q5_0"),
    _quantized("Q4_K_M", "Q4_K", attn_v=_more_bits, ffn_down=_more_bits),
    _quantized("Q4_0"),
    _quantized("IQ4_NL", attn_v=_by_kv_heads("Q5_K"), ffn_down=_at_first(8, "Q5_K")),
    _quantized("IQ4_XS", attn_v=_by_kv_heads("Q5_K"), ffn_down=_at_first(8, "Q5_K")),
    _quantized(
        "Q3_K_M", "Q3_K", attn_v=lambda place: "Q5_K" if place.earlier < 2 else "Q4_K",
        attn_output="Q4_K", ffn_down=_at_first(16, "Q5_K", "Q4_K"),
    ),
    _quantized("Q3_K_S", "Q3_K"),
    _quantized("IQ3_S", attn_v=_by_kv_heads("Q4_K")),
    _quantized(
        "IQ3_XXS", output="Q5_K", token_embd="IQ3_S",
        attn_q="IQ2_S", attn_k="IQ2_S", attn_v=_by_kv_heads("Q4_K"), attn_output="IQ3_S",
    ),
    _quantized("Q2_K", attn_v=_by_kv_heads("Q4_K", "Q3_K"), attn_output="Q3_K", ffn_down="Q3_K"),
    _quantized("IQ2_M", "IQ2_S", **_below_three_bits("IQ3_S", "IQ3_S")),
    _quantized("IQ2_XS", **_below_three_bits("Q2_K", "IQ2_XS")),
    _quantized("IQ2_XXS", **_below_three_bits("Q2_K", "IQ2_XXS")),
    _quantized("IQ1_M", **_below_three_bits("Q2_K", "IQ2_XXS")),
    _quantized("IQ1_S", **_below_three_bits("Q2_K", "IQ2_XXS")),
    _quantized("MXFP4_MOE", "Q8_0", output="Q8_0", experts="MXFP4"),
    # With the rules, these give as many tensors of each type as Unsloth's files of Qwen's 27B have.
    ("UD-Q4_K_XL", _dynamic(
        "Q4_K_M", "Q6_K", "Q4_K", Q8_0=14, Q6_K=55, Q5_K=191, Q4_K=68, IQ4_NL=6, IQ4_XS=70, Q3_K=3, IQ3_S=1,
    )),
    ("UD-Q2_K_XL", _dynamic(
        "Q2_K", "Q4_K", "Q2_K", Q8_0=2, Q6_K=6, Q5_K=2, Q4_K=20, IQ4_XS=19, Q3_K=5, IQ3_S=57, IQ3_XXS=112,
        Q2_K=15, IQ2_S=67, IQ2_XS=34, IQ2_XXS=48, IQ1_M=1, IQ1_S=20,
    )),
    # Within a layer Q, K and V differ in type, and within three layers every matrix has each type once.
    ("ROTATING", Mix(LlamaFileType.MOSTLY_IQ4_XS, "IQ4_XS", {
        "output": "Q6_K", "attn_q": _in_turn(0), "attn_k": _in_turn(1), "attn_v": _in_turn(2),
        "attn_output": _in_turn(1), "ffn_gate": _in_turn(0), "ffn_up": _in_turn(0), "ffn_down": _in_turn(2),
    })),
])
# fmt: on

# For rows that are no multiple of 256. The IQ types become IQ4_NL.
_SMALLER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ALWAYS_F32 = ("ffn_gate_inp", "ssm_conv1d", "ssm_norm")
_NEVER_QUANTIZED = ("per_layer_model_proj", "indexer.q_proj", "indexer.k_proj")


def types_of(shape: Shape, slots: Sequence[Slot]) -> list[str]:
    matrices = [
        slot
        for slot in slots
        if len(slot.size) > 1 and slot.name.endswith(".weight") and slot.role not in _ALWAYS_F32
    ]
    chosen = dict.fromkeys(matrices, shape.type) if shape.plain else _choose(shape, matrices)
    return [_fitted(shape, slot, chosen.get(slot, "F32")) for slot in slots]


def _choose(shape: Shape, matrices: Sequence[Slot]) -> dict[Slot, str]:
    mix = MIXES[shape.type]
    rules = dict.fromkeys(_NEVER_QUANTIZED, "F16" if mix.usual == "F16" else "BF16") | dict(mix.rules)
    kinds: dict[str, list[Slot]] = {}
    for slot in sorted(matrices, key=lambda slot: (slot.layer or 0, slot.name)):
        kinds.setdefault(_kind(shape, slot), []).append(slot)
    chosen = {}
    for kind, slots in kinds.items():
        for earlier, slot in enumerate(slots):
            position = (earlier, len(slots)) if kind == "attn_v" else (slot.layer or 0, shape.blocks)
            rule = rules.get("experts" if slot.role.endswith("_exps") else kind, rules.get(kind))
            if choice := rule(_Place(shape, earlier, *position)) if callable(rule) else rule:
                chosen[slot] = choice
    others = [slot for slot in matrices if slot not in chosen]
    return chosen | (_deal(shape, others, mix.shares) if mix.shares else dict.fromkeys(others, mix.usual))


def _kind(shape: Shape, slot: Slot) -> str:
    if "ffn_down" in slot.role:
        return "ffn_down"
    if slot.role.endswith("token_embd"):
        return "output" if shape.tied else "token_embd"
    return "attn_v" if slot.role == "attn_qkv" else slot.role


def _deal(shape: Shape, slots: Sequence[Slot], shares: Mapping[str, int]) -> dict[Slot, str]:
    """The MTP block gets the first types, and small matrices tend to. Chance makes the layers differ."""

    def rank(slot: Slot) -> tuple[bool, float]:
        chance = zlib.crc32(f"{slot.layer}.{slot.name}".encode()) / 2**32
        return slot.layer != shape.layers, math.log2(math.prod(slot.size)) + 4 * chance

    deck = [kind for kind, count in shares.items() for _ in range(count)]
    return {
        slot: deck[(2 * index + 1) * len(deck) // (2 * len(slots))]
        for index, slot in enumerate(sorted(slots, key=rank))
    }


def _fitted(shape: Shape, slot: Slot, kind: str) -> str:
    """The type, or the one that stands in for it where its blocks do not divide a row."""
    row = slot.size[0]
    if row % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] == 0:
        return kind
    if row % 32:
        return "F16"
    return "Q8_0" if _kind(shape, slot) == "output" else _SMALLER_BLOCKS.get(kind, "IQ4_NL")
