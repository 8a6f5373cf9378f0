"""Judges what the quality check measured."""

from dataclasses import dataclass
from typing import Any, Literal

from forkctl.runs.quality import Divergence, Score
from forkctl.stats import words

TOLERANCE = 4
"""Times the largest yardstick. KL divergence grows with the square of an error, so this allows twice the error."""
LEAST_YARDSTICK = 1e-8
"""What storing log-probabilities in 16 bits causes by itself."""

Verdict = Literal["identical", "equivalent", "worse"]


@dataclass(frozen=True)
class Quality:
    found: Divergence

    @property
    def limit(self) -> float:
        return TOLERANCE * max([LEAST_YARDSTICK, *self.found.yardsticks.values()])

    @property
    def worst(self) -> Score:
        """The pass that is furthest from the baseline."""
        scores = self.found.scores.values()
        return max(scores, key=lambda score: (score.kl is None, score.kl), default=Score())

    @property
    def verdict(self) -> Verdict | None:
        """None if the cell could not be scored, or if the scores do not cover all in which it differs."""
        verdicts = {self.verdict_of(score) for score in self.found.scores.values()}
        order: tuple[Verdict, ...] = ("worse", "equivalent", "identical")
        return next((verdict for verdict in order if verdict in verdicts), None)

    def verdict_of(self, score: Score) -> Verdict | None:
        if score.kl is None or score.kl > self.limit:
            return "worse"
        if self.found.uncovered:
            return None
        return "identical" if score.identical else "equivalent"

    @property
    def fault(self) -> str | None:
        """Why it is `worse`, if it is."""
        if self.verdict != "worse":
            return None
        if self.worst.kl is None:
            return "its probabilities are not finite"
        return f"its KL divergence is {show_kl(self.worst.kl)}, and rounding explains up to {show_kl(self.limit)}"

    @property
    def gap(self) -> str | None:
        """Why it has no verdict, if it has none."""
        if self.verdict:
            return None
        uncovered = f"the scores do not show the effect of {words.listed(list(self.found.uncovered))}"
        return " ".join((self.found.failure or uncovered).split())

    def as_json(self) -> dict[str, Any]:
        passes = {
            name: score.model_dump(exclude={"identical"}) | {"verdict": self.verdict_of(score)}
            for name, score in self.found.scores.items()
        }
        return {
            **self.worst.model_dump(exclude={"identical"}),
            "verdict": self.verdict,
            "limit": self.limit if passes else None,
            **passes,
            **self.found.model_dump(mode="json", exclude={"cell", "scores"}),
        }


def show_kl(value: float | None) -> str:
    return words.figure(value, 2)
