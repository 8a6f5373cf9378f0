"""The text that is scored, and how it is cut."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from forkctl import userfile
from forkctl.errors import InputError
from forkctl.measure.execute.greedy import bundled_text

CONTEXT = 512
LONGEST_CHOSEN = 8704
"""llama-perplexity holds 4 bytes for each token of the context and each word of the vocabulary."""
_CHUNKS = 2
_MOST_LETTERS_A_TOKEN, _USUAL_LETTERS_A_TOKEN = 32, 6


@dataclass(frozen=True)
class Chunks:
    """A text as llama-perplexity is given it."""

    name: str
    text: str
    context: int
    """Tokens in a chunk. Its first half is only context, and its second half is scored."""
    count: int
    """The most that are taken from the start of the text."""


@dataclass(frozen=True)
class TextSample:
    """What the user has asked for. None: whatever the cells need."""

    name: str
    text: str | None
    """None for the bundled one."""
    context: int | None = None
    chunks: int | None = None

    @classmethod
    def read(cls, file: Path | None = None, context: int | None = None, chunks: int | None = None) -> Self:
        if file is None:
            return cls("the bundled text", None, context, chunks)
        text = _beginning(file, max(2, chunks or 0) * (context or LONGEST_CHOSEN) * _MOST_LETTERS_A_TOKEN)
        if len(text.strip().encode()) < 2 * (context or CONTEXT):
            raise InputError(
                f"There is too little in {file.name}: "
                f"llama-perplexity needs two chunks of {context or CONTEXT:,} tokens.",
                "Give a longer file with --text, or a smaller --context.",
            )
        return cls(file.name, text, context, chunks)

    def cut(self, needed: int) -> Chunks:
        context = self.context or needed
        text = self.text or _bundled(2 * context * _USUAL_LETTERS_A_TOKEN)
        return Chunks(self.name, text, context, self.chunks or (_CHUNKS if context <= 2 * CONTEXT else 1))


def _bundled(letters: int) -> str:
    """It goes on with its own sentences in other orders, so that the model has to look far back."""
    text = bundled_text()
    sentences, order = re.split(r"(?<=[.?!])\s+", text.strip()), random.Random(0)
    while len(text) < letters:
        text += "\n" + " ".join(order.sample(sentences, len(sentences))) + "\n"
    return text


def _beginning(file: Path, letters: int) -> str:
    with file.open("rb") as stream:
        content = stream.read(4 * letters + 8)
    text = re.sub("\r\n?", "\n", userfile.decode(content)[0])[:letters]
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{file} is not UTF-8 or UTF-16 text.", "Save it as plain text in UTF-8.")
    return text
