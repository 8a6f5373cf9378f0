"""Which type each tensor has. The named mixes choose as llama-quantize does without an importance matrix."""

from gguf import LlamaFileType

from forkctl.models.synth.shapes import Shape

MIXES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": LlamaFileType.MOSTLY_Q4_0,
    "Q4_K_M": LlamaFileType.MOSTLY_Q4_K_M,
    "MXFP4_MOE": LlamaFileType.MOSTLY_MXFP4_MOE,
    # Within a layer Q, K and V differ in type, and within three layers every matrix has each type once.
    "rotating": LlamaFileType.MOSTLY_IQ4_XS,
}
_ROTATION = ("IQ4_XS", "Q5_K", "Q6_K")
_PLACE_IN_ROTATION = {"attn_k": 1, "attn_v": 2, "attn_output": 1, "ffn_down": 2}


def type_of(shape: Shape, layer: int, name: str, size: tuple[int, ...]) -> str:
    """`name` is without the layer, such as `attn_q.weight`."""
    role, _, suffix = name.partition(".")
    if len(size) == 1 or suffix != "weight" or role in ("ffn_gate_inp", "ssm_conv1d"):
        return "F32"
    if shape.plain or shape.type == "Q8_0":
        return shape.type
    if shape.type == "MXFP4_MOE":
        return "MXFP4" if role.endswith("_exps") else "Q8_0"
    if role == ("token_embd" if shape.tied else "output"):
        return "Q6_K"
    if shape.type == "rotating":
        return _ROTATION[(layer + _PLACE_IN_ROTATION.get(role, 0)) % len(_ROTATION)]
    if shape.type == "Q4_K_M":
        sensitive = role in ("attn_v", "attn_qkv") or role.startswith("ffn_down")
        return "Q6_K" if sensitive and _gets_more_bits(layer, shape.layers) else "Q4_K"
    return shape.type


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and last eighth do, and every third layer between them."""
    first, last = layers // 8, 7 * layers // 8
    return not first <= layer < last or (layer - first) % 3 == 2
