"""What a study hands back."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Answer:
    text: str
    problems: Sequence[str] = ()
    """Sentences on why the command fails, once it has shown the text."""
    fix: str | None = None
