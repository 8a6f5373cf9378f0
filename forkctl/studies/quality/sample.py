"""The text that is scored, and how it is cut."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from forkctl import userfile
from forkctl.errors import InputError
from forkctl.measure.execute.greedy import bundled_text

CONTEXT = 512
CHUNKS = 2
_MOST_LETTERS_A_TOKEN = 32


@dataclass(frozen=True)
class TextSample:
    name: str
    text: str
    context: int = CONTEXT
    """Tokens in a chunk. Its first half is only context, and its second half is scored."""
    chunks: int = CHUNKS
    """The most that are taken from the start of the text."""

    @classmethod
    def read(cls, file: Path | None = None, context: int = CONTEXT, chunks: int = CHUNKS) -> Self:
        if file is None:
            name, text = "the bundled text", bundled_text()
        else:
            name, text = file.name, _beginning(file, max(2, chunks) * context * _MOST_LETTERS_A_TOKEN)
        if len(text.strip().encode()) < 2 * context:
            raise InputError(
                f"There is too little in {name}: llama-perplexity needs two chunks of {context:,} tokens.",
                "Give a longer file with --text, or a smaller --context.",
            )
        return cls(name, text, context, chunks)


def _beginning(file: Path, letters: int) -> str:
    with file.open("rb") as stream:
        content = stream.read(4 * letters + 8)
    text = userfile.decode(content)[0].replace("\r\n", "\n")[:letters]
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{file} is not UTF-8 or UTF-16 text.", "Save it as plain text in UTF-8.")
    return text
