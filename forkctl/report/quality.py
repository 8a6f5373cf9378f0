"""The quality check's part of each report."""

from collections.abc import Sequence

from forkctl.report.document import Block, Bullets, Paragraph, Table
from forkctl.runs.quality import Score
from forkctl.stats import words
from forkctl.stats.quality import Quality, show_kl

_PASSES = {"decode": "Quality, token by token", "batch": "Quality, in batches"}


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
        result += map(Paragraph, dict.fromkeys(_method(quality) for _, quality in scored))
    baseline = next((quality for _, quality in scored if quality.found.cell == quality.found.baseline), None)
    remarks = [f"{label}: {remark}" for label, quality in checked for remark in _remarks(quality, baseline)]
    return [*result, Bullets(remarks)] if remarks else result


def _row(quality: Quality, score: Score) -> list[str]:
    perplexity = words.figure(score.perplexity, 4)
    if quality.found.cell == quality.found.baseline and score.kl is not None:
        return [perplexity, "", "", "", "baseline"]
    return [
        perplexity,
        show_kl(score.kl),
        show_kl(score.largest_kl),
        words.share(score.same_top),
        quality.verdict_of(score) or "none",
    ]


def _method(quality: Quality) -> str:
    found = quality.found
    text = f"Scored on {words.count(found.tokens, 'token')} of {found.text}, in chunks of {found.context:,}."
    if not found.yardsticks:
        return text
    changes = " and ".join(f"{show_kl(kl)} ({name})" for name, kl in found.yardsticks.items())
    limit = show_kl(quality.limit)
    return f"{text} Harmless changes give the baseline a KL of {changes}, so up to {limit} is equivalent."


def _remarks(quality: Quality, baseline: Quality | None) -> list[str]:
    found = quality.found
    remarks = [f"{'not scored' if found.failure else 'no verdict'}: {quality.gap}"] if quality.gap else []
    if found.left_out and found.scores:
        remarks.append(f"scored without {', '.join(found.left_out)}, which only a server uses")
    own, base = quality.worst.perplexity, baseline and baseline.worst.perplexity
    if quality.verdict == "worse" and own and base and own < 0.98 * base:
        remarks.append("its perplexity is lower than the baseline's, so the baseline may be the worse one")
    return remarks
