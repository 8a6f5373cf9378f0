"""A SentencePiece vocabulary of any size, made of short strings of letters."""

import itertools
import string

from gguf import TokenType

_SPECIAL = ("<unk>", "<s>", "</s>")
SILENT_TOKENS = len(_SPECIAL) + 256
"""The control and byte tokens come first. They are not to be sampled, so that each token is one stream event."""


def metadata(size: int) -> dict[str, object]:
    letters = "\N{LOWER ONE EIGHTH BLOCK}" + string.ascii_lowercase  # the first stands for a space
    pieces = itertools.chain(
        letters,
        string.ascii_uppercase + string.digits + ".,",
        ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length)),
    )
    words = list(itertools.islice(pieces, size - SILENT_TOKENS))
    silent_types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    return {
        "tokenizer.ggml.tokens": [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words],
        "tokenizer.ggml.scores": [0.0] * SILENT_TOKENS + [-float(rank) for rank in range(len(words))],
        "tokenizer.ggml.token_type": silent_types + [TokenType.NORMAL] * len(words),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
