"""What to use for a workload, in plain words."""

from dataclasses import dataclass

from forkctl.runs.metrics import METRICS, SPEEDS
from forkctl.stats import words
from forkctl.stats.pairing import Comparison
from forkctl.stats.summary import CellSummary, Group, Measure

Rival = tuple[CellSummary, Comparison]


@dataclass(frozen=True)
class Advice:
    text: str
    cell: CellSummary | None = None
    """The one to use; never one whose output was flagged, or whose speed came from a loop."""


def advise(group: Group, margin: float) -> Advice:
    baseline = group.baseline
    compared = [
        (cell, cell.speed.versus) for cell in group.cells if cell.speed.versus and cell.status == "ok"
    ]
    compared = [rival for rival in compared if not rival[0].cell.settings.forces_acceptance]
    sound = (rival for rival in compared if not (rival[0].output.flagged or rival[0].speed_misleads))
    rivals = sorted(sound, key=lambda rival: -rival[1].ratio)
    faster = [rival for rival in rivals if rival[1].verdict == "faster"]
    if baseline.status != "ok":
        state = "failed" if baseline.status == "failed" else "was not measured"
        return Advice(f"The baseline ({baseline.label}) {state}, so nothing can be compared with it.")
    if baseline.cell.settings.forces_acceptance:
        return Advice("The acceptance of drafts was forced, so nothing is recommended.")
    if baseline.output.flagged:
        return Advice(
            f"The output of the baseline ({baseline.label}) is garbage. Fix that, then measure again."
        )
    if baseline.speed_misleads and not faster:
        return Advice(
            f"The output of the baseline ({baseline.label}) loops, and its drafts profit from that, "
            f"so nothing is recommended. {_against_loops(group)}"
        )
    if faster:
        choice, sentences = faster[0][0], _for_winner(faster) + trade_offs(faster[0][0], margin)
    elif compared:
        choice, sentences = baseline, _for_baseline(baseline, rivals, margin)
    else:
        choice, sentences = baseline, [f"Nothing was compared with the baseline ({baseline.label})."]
    sentences += _on_prompts(choice, rivals) + _on_other_metrics(choice, rivals, margin)
    if flagged := [cell.label for cell in group.cells if cell.output.flagged]:
        sentences.append(f"Ruled out for wrong output: {words.some(flagged)}.")
    if looping := [cell.label for cell in group.cells if cell.speed_misleads and not cell.output.flagged]:
        sentences.append(f"Ruled out for output that loops: {words.some(looping)}. {_against_loops(group)}")
    elif choice.drafts and not group.workload.prompts:
        sentences.append("It drafted from filler, so confirm that with `prompts`.")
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
    if cell.output.status == "reference":
        sentences.append(f"It is another model{_as_quality_found(cell)}.")
    if cell.failures:
        sentences.append(f"It failed {len(cell.failures)} of {words.count(len(cell.measurements), 'time')}.")
    return sentences


def _as_quality_found(cell: CellSummary) -> str:
    if not (cell.quality and cell.quality.verdict and cell.quality.found.baseline == cell.cell.baseline):
        return "; `forkctl quality` says how far its probabilities are from the baseline's"
    fault = cell.quality.fault
    return f", and its quality is {cell.quality.verdict}" + (f": {fault}" if fault else "")


def trade_offs(cell: CellSummary, margin: float) -> list[str]:
    """What the cell costs and saves besides speed.

    A cost is named as soon as it is shown. A saving must clear the margin, since one metric of several will
    often differ by chance.
    """
    others = [measure for name, measure in cell.metrics.items() if name not in SPEEDS]
    costs = [_amount(measure) for measure in others if measure.verdict == "worse"]
    savings = [_amount(measure) for measure in others if _clearly_better(measure, margin)]
    kinds = (("It is worse in", costs), ("It is better in", savings))
    return [f"{start} {words.listed(found)}." for start, found in kinds if found]


def _clearly_better(measure: Measure, margin: float) -> bool:
    return bool(measure.versus and measure.versus.beyond(margin, measure.metric.better))


def _amount(measure: Measure) -> str:
    assert measure.versus
    metric = measure.metric
    return f"{metric.title} ({words.change(measure.versus.ratio)}, at {metric.show(measure.value)})"


def _against_loops(group: Group) -> str:
    if group.workload.prompts:
        return "Use a model, prompts or sampling with which the text does not repeat itself."
    return "Measure real weights with `prompts`."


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


def _on_other_metrics(choice: CellSummary, rivals: list[Rival], margin: float) -> list[str]:
    """Names the cell that is best in each other metric, where it clearly beats the baseline and the choice."""
    ahead: dict[str, tuple[Comparison, list[str]]] = {}
    for name, metric in METRICS.items():
        sign = 1 if metric.better == "higher" else -1
        own = choice.metrics[name].versus if name in choice.metrics else None
        bar = max(sign * (ratio or 1) for ratio in (1, own and own.low, own and own.high))
        better = [
            (sign * measure.versus.ratio, cell, found)
            for cell, found in rivals
            if name not in SPEEDS and (measure := cell.metrics.get(name)) and measure.versus
            if _clearly_better(measure, margin) and sign * measure.versus.ratio > bar and cell is not choice
        ]
        if better:
            _, cell, found = max(better, key=lambda item: item[0])
            ahead.setdefault(cell.label, (found, []))[1].append(_amount(cell.metrics[name]))
    return [
        f"For {words.listed(amounts)} there is {label} (generation {words.change(found.ratio)}, {found.verdict})."
        for label, (found, amounts) in ahead.items()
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
