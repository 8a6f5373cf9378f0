"""Finds output that has fallen into a loop, which speculation predicts for free."""

import collections
from collections.abc import Sequence

FLAGGED = 0.2
"""From this share of repetition on, a measurement is flagged."""

# Long enough that ordinary prose and code do not hold the same run three times.
_TOKENS = 12
_CHARACTERS = 48


def repetition(answers: Sequence[str | Sequence[int]]) -> float:
    """The share of these texts, or lists of tokens, that repeats what the same answer has said twice already.

    Saying a thing once more is no loop: a good answer may quote its own code, or its prompt.
    """
    repeated = places = 0
    for answer in answers:
        whole, width = (answer, _CHARACTERS) if isinstance(answer, str) else (tuple(answer), _TOKENS)
        runs = collections.Counter(whole[start : start + width] for start in range(len(whole) - width + 1))
        repeated += sum(count - 2 for count in runs.values() if count > 2)
        places += len(whole)
    return repeated / places if places else 0.0
