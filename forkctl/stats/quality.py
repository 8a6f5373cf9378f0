"""Judges what the quality check measured, and gives its part of each report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forkctl.report.document import Block, Bullets, Paragraph, Table
from forkctl.runs.quality import Divergence, Score
from forkctl.stats import words

TOLERANCE = 4
"""Times the largest yardstick. KL divergence grows with the square of an error, so this allows twice the error."""
LEAST_YARDSTICK = 1e-8
"""What storing log-probabilities in 16 bits causes by itself."""

Verdict = Literal["identical", "equivalent", "worse"]
_PASSES = {"decode": "Quality, token by token", "batch": "Quality, in batches"}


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
        """None if the cell could not be scored."""
        verdicts = {self.verdict_of(score) for score in self.found.scores.values()}
        order: tuple[Verdict, ...] = ("worse", "equivalent", "identical")
        return next((verdict for verdict in order if verdict in verdicts), None)

    def verdict_of(self, score: Score) -> Verdict:
        if score.kl is None or score.kl > self.limit:
            return "worse"
        return "identical" if score.identical else "equivalent"

    @property
    def fault(self) -> str | None:
        """Why it is `worse`, if it is."""
        if self.verdict != "worse":
            return None
        if self.worst.kl is None:
            return "its probabilities are not finite"
        return f"its KL divergence is {_kl(self.worst.kl)}, and rounding explains up to {_kl(self.limit)}"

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


def columns(quality: Quality | None) -> dict[str, object]:
    """For a row of a spreadsheet."""
    figures = {name: quality and getattr(quality.worst, name) for name in ("kl", "perplexity", "same_top")}
    return figures | {"quality": quality and quality.verdict}


def blocks(cells: Sequence[tuple[str, Quality | None]]) -> list[Block]:
    """For the labelled cells of one workload."""
    checked = [(label, quality) for label, quality in cells if quality]
    scored = [(label, quality) for label, quality in checked if quality.found.scores]
    result: list[Block] = []
    if scored:
        for name, title in _PASSES.items():
            rows = [[label, *_row(quality, quality.found.scores[name])] for label, quality in scored]
            result.append(Table([title, "perplexity", "KL", "largest KL", "same top", "verdict"], rows))
        result.append(Paragraph(_method(scored[0][1])))
    baseline = next((quality for _, quality in scored if quality.found.cell == quality.found.baseline), None)
    remarks = [f"{label}: {remark}" for label, quality in checked for remark in _remarks(quality, baseline)]
    return [*result, Bullets(remarks)] if remarks else result


def _row(quality: Quality, score: Score) -> list[str]:
    perplexity = words.figure(score.perplexity, 4)
    if quality.found.cell == quality.found.baseline and score.kl is not None:
        return [perplexity, "", "", "", "baseline"]
    return [
        perplexity,
        _kl(score.kl),
        _kl(score.largest_kl),
        words.share(score.same_top),
        quality.verdict_of(score),
    ]


def _method(quality: Quality) -> str:
    found = quality.found
    text = f"Scored on {words.count(found.tokens, 'token')} of {found.text}, in chunks of {found.context:,}."
    if not found.yardsticks:
        return text
    changes = " and ".join(f"{_kl(kl)} ({name})" for name, kl in found.yardsticks.items())
    return f"{text} Harmless changes give the baseline a KL of {changes}, so up to {_kl(quality.limit)} is equivalent."


def _remarks(quality: Quality, baseline: Quality | None) -> list[str]:
    found = quality.found
    remarks = [f"not scored: {' '.join(found.failure.split())}"] if found.failure else []
    if found.left_out and found.scores:
        remarks.append(f"scored without {', '.join(found.left_out)}, which only a server uses")
    own, base = quality.worst.perplexity, baseline and baseline.worst.perplexity
    if quality.verdict == "worse" and own and base and own < 0.98 * base:
        remarks.append("its perplexity is lower than the baseline's, so the baseline may be the worse one")
    return remarks


def _kl(value: float | None) -> str:
    return words.figure(value, 2)
