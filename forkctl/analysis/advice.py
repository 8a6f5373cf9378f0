"""What to use for a workload, in plain words."""

from dataclasses import dataclass

from forkctl.analysis import words
from forkctl.analysis.pairing import Comparison
from forkctl.analysis.summary import CellSummary, Group

Rival = tuple[CellSummary, Comparison]


@dataclass(frozen=True)
class Advice:
    text: str
    cell: CellSummary | None = None
    """The one to use; never one whose output was flagged."""


def advise(group: Group, margin: float) -> Advice:
    baseline = group.baseline
    compared = [
        (cell, cell.speed.versus) for cell in group.cells if cell.speed.versus and cell.status == "ok"
    ]
    rivals = sorted((r for r in compared if not r[0].output.flagged), key=lambda r: -r[1].ratio)
    faster = [rival for rival in rivals if rival[1].verdict == "faster"]
    if baseline.status != "ok":
        state = "failed" if baseline.status == "failed" else "was not measured"
        return Advice(f"The baseline ({baseline.label}) {state}, so nothing can be compared with it.")
    if baseline.output.flagged:
        return Advice(
            f"The output of the baseline ({baseline.label}) is garbage. Fix that, then measure again."
        )
    if faster:
        choice, sentences = faster[0][0], _for_winner(faster)
    elif compared:
        choice, sentences = baseline, _for_baseline(baseline, rivals, margin)
    else:
        choice, sentences = baseline, [f"Nothing was compared with the baseline ({baseline.label})."]
    sentences += _on_prompts(choice, rivals)
    if flagged := [cell.label for cell in group.cells if cell.output.flagged]:
        sentences.append(f"Ruled out for wrong output: {words.some(flagged)}.")
    return Advice(" ".join(sentences + _on_stalls(choice, rivals)), choice)


def _for_winner(faster: list[Rival]) -> list[str]:
    cell, found = faster[0]
    sentences = [
        f"Use {cell.label}: {found.ratio - 1:.1%} faster than the baseline ({words.interval(found)})."
    ]
    if close := [other.label for other, its in faster[1:] if (its.high or 0) >= found.ratio]:
        sentences.append(f"About as fast: {words.some(close)}.")
    prompt = cell.prompt_speed.versus
    if prompt and prompt.verdict == "slower":
        sentences.append(f"It reads prompts {1 - prompt.ratio:.1%} more slowly.")
    if cell.output.status == "unchecked":
        sentences.append("Its output was not checked.")
    if cell.output.status == "lossy":
        sentences.append("Its cache changes the probabilities; `forkctl quality` says by how much.")
    if cell.failures:
        sentences.append(f"It failed {len(cell.failures)} of {words.count(len(cell.measurements), 'time')}.")
    return sentences


def _for_baseline(baseline: CellSummary, rivals: list[Rival], margin: float) -> list[str]:
    verdicts = [found.verdict for _, found in rivals]
    names = {"slower": "slower", "same": f"the same within {margin * 100:g}%", "undecided": "undecided"}
    tally = ", ".join(f"{verdicts.count(key)} {name}" for key, name in names.items() if key in verdicts)
    sentences = ["Nothing beat the baseline" + (f" ({tally})." if tally else "."), f"Keep {baseline.label}."]
    for cell, found in rivals:
        could_gain = found.verdict == "undecided" and (found.high is None or found.high > 1 + margin)
        if could_gain and not cell.failures:
            sentences.append(
                f"More rounds could still show a gain for {cell.label}, "
                f"now at {words.change(found.ratio)} ({words.interval(found)})."
            )
            break
    return sentences


def _on_prompts(choice: CellSummary, rivals: list[Rival]) -> list[str]:
    """The choice goes by generation, so name a cell that clearly reads prompts faster than it does."""
    own = choice.prompt_speed.versus
    bar = max(own.high or own.ratio, 1) if own else 1
    ahead = [
        (prompt.ratio, cell.label, found)
        for cell, found in rivals
        if (prompt := cell.prompt_speed.versus) and prompt.verdict == "faster" and prompt.ratio > bar
    ]
    if not ahead:
        return []
    ratio, label, found = max(ahead, key=lambda item: item[0])
    return [
        f"For long prompts there is {label}, which reads them {ratio - 1:.1%} faster than the baseline "
        f"(generation {words.change(found.ratio)}, {found.verdict})."
    ]


def _on_stalls(choice: CellSummary, rivals: list[Rival]) -> list[str]:
    """Even pacing can matter more than throughput, so name the fastest cell that offers it."""
    period = choice.latency.period if choice.latency else None
    if period is None or not period.boundary:
        return []
    for cell, found in rivals:
        if cell.latency and (cell.latency.period is None or cell.latency.period.tokens > period.tokens):
            name = "The baseline" if choice.is_baseline else choice.label
            return [
                f"{name} stalls every {period.tokens} tokens; for steadier pacing there is {cell.label} "
                f"({words.change(found.ratio)}, {found.verdict})."
            ]
    return []
