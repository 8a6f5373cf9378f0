"""What the quality check stores."""

from forkctl.runs.record import Record


class Score(Record):
    """One pass over the text, against the same pass of the baseline. None: the logits were not finite."""

    perplexity: float | None = None
    kl: float | None = None
    """The mean KL divergence from the baseline, in nats a token."""
    largest_kl: float | None = None
    """Of any one token."""
    same_top: float | None = None
    """The share of tokens at which the likeliest word is the baseline's."""
    identical: bool = False


class Divergence(Record):
    cell: str
    baseline: str
    """The cell that it was held against. A baseline names itself."""
    failure: str | None = None
    text: str
    context: int
    tokens: int = 0
    """Scored in each pass."""
    scores: dict[str, Score] = {}
    """Of `decode`, which takes one token at a time, and of `batch`."""
    yardsticks: dict[str, float] = {}
    """The KL divergence that each harmless change causes in the baseline."""
    left_out: tuple[str, ...] = ()
    """The cell's flags and variables that only a server can use."""
    uncovered: tuple[str, ...] = ()
    """The settings in which it differs from the baseline, and which were not in force. It is then not passed."""
