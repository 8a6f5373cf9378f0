"""What to use for a workload, in plain words. `stats.rule` says what may be recommended at all."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from forkctl.report import private
from forkctl.runs.metrics import METRICS, SPEEDS
from forkctl.stats import risks, rule, words
from forkctl.stats.pairing import Comparison
from forkctl.stats.rule import Standing
from forkctl.stats.summary import CellSummary, Group, Measure, Summary

Rival = tuple[CellSummary, Comparison]

_NAMED = 4
_LEAST_ROUNDS = 6
# They mostly repeat the speeds.
_NO_TRADE_OFF = (*SPEEDS, "stream_speed")


@dataclass(frozen=True)
class Advice:
    headline: str
    """Who won and by how many times, or why nobody did."""
    cell: CellSummary | None = None
    """The one to use."""
    steps: list[str] = field(default_factory=list)
    """Sentences on what to do, and on what that costs and saves."""
    gain: Comparison | None = None
    """By which it beat the baseline."""
    passed_over: list[str] = field(default_factory=list)
    """Sentences on the cells that look better, and why they are not the one."""

    @property
    def text(self) -> str:
        return " ".join([*self.steps, *self.passed_over])

    @property
    def usage(self) -> str | None:
        if not self.cell:
            return None
        return self.cell.cell.usage_on(next((m.visible_devices for m in self.cell.measurements), ""))


def advise(summary: Summary, group: Group, standings: Mapping[str, Standing]) -> Advice:
    baseline, margin = standings[group.baseline.cell.id], summary.manifest.margin
    if baseline.cell.status != "ok":
        state = "failed" if baseline.cell.status == "failed" else "was not measured"
        return _none(f"The baseline ({baseline.cell.label}) {state}, so nothing can be compared with it.")
    if baseline.cell.cell.settings.forces_acceptance:
        return _none("The acceptance of drafts was forced, so nothing is recommended.")
    if baseline.cell.output.flagged:
        label = baseline.cell.label
        return _none(f"The output of the baseline ({label}) is garbage. Fix that, then measure again.")
    own = (standings[cell.cell.id] for cell in group.cells)
    compared = [each for each in own if each.speed]
    compared.sort(key=lambda each: -_speed(each).ratio)
    sound = [each for each in compared if not each.objections]
    gaining = [each for each in sound if _gains(each, margin)]
    if gaining:
        advice = _for_winner(_best(gaining), gaining, baseline, margin)
    elif baseline.objections:
        advice = _without_baseline(group, baseline, sound, margin)
    elif hopeful := [each for each in sound if _could_gain(each, margin)]:
        advice = _too_few_rounds(summary, hopeful[0], baseline)
    else:
        advice = _for_baseline(baseline.cell, compared, margin)
    # One that is plainly slower may still suit someone who needs something else than speed.
    rivals = [
        (each.cell, each.cell.main_speed.versus)
        for each in compared
        if each.cell.main_speed.versus
        and all(found.kind == "slower" and _speed(each).verdict != "faster" for found in each.objections)
    ]
    steps = advice.steps
    if choice := advice.cell or (None if baseline.objections else baseline.cell):
        steps = steps + _on_prompts(choice, rivals) + _on_other_metrics(choice, rivals, margin)
        steps += _on_stalls(choice, rivals)
    return replace(advice, steps=steps, passed_over=_passed_over(summary, group, compared, advice.cell))


def _none(reason: str) -> Advice:
    return Advice(reason, None, [reason])


def _speed(standing: Standing) -> Comparison:
    assert standing.speed
    return standing.speed


def _does(cell: CellSummary) -> str:
    return "reads prompts" if cell.about_prompts else "generates"


def _gains(standing: Standing, margin: float) -> bool:
    return _speed(standing).verdict == "faster" or standing.answers_sooner(margin)


def _could_gain(standing: Standing, margin: float) -> bool:
    found = _speed(standing)
    return found.verdict == "undecided" and (found.high is None or found.high > 1 + margin)


def _best(candidates: list[Standing]) -> Standing:
    """The first, unless another's whole requests are clearly faster than its own."""
    sooner = (each.whole for each in candidates if each.answers_sooner(0))
    bar = max((whole.low for whole in sooner if whole and whole.low), default=0)
    return next(each for each in candidates if not each.whole or (each.whole.high or bar) >= bar)


def _gain(standing: Standing) -> tuple[Comparison, str]:
    """What it is chosen for."""
    if _speed(standing).verdict != "faster" and standing.whole and standing.answers_sooner(0):
        return standing.whole, "answers a request"
    found = _speed(standing)
    return found, _does(standing.cell) if found is standing.cell.main_speed.versus else "answers a request"


def _for_winner(winner: Standing, gaining: list[Standing], baseline: Standing, margin: float) -> Advice:
    cell, (found, does) = winner.cell, _gain(winner)
    main = " on prompts" if cell.about_prompts else ""
    kind = main if found is cell.main_speed.versus else " over a whole request"
    steps = [
        f"Use {cell.label}: {found.ratio - 1:.1%} faster than the baseline{kind} ({words.interval(found)})."
    ]
    if _speed(winner).verdict == "slower":
        steps.append(f"It {_does(cell)} {1 - _speed(winner).ratio:.1%} more slowly.")
    others = [each for each in gaining if each is not winner and _best([each, winner]) is each]
    if close := [each.cell.label for each in others if (_gain(each)[0].high or 0) >= found.ratio]:
        steps.append(f"About as fast: {words.some(close)}.")
    headline = f"{cell.label} {does} {words.times(found.ratio)} as fast as {baseline.cell.label}"
    headline += f" ({words.span(found)})"
    headline += f", but {winner.loss.text}." if winner.loss else "."
    return Advice(headline, cell, steps + _on_the_choice(winner, margin), found)


def _on_the_choice(choice: Standing, margin: float) -> list[str]:
    cell, sentences = choice.cell, []
    prompt = cell.prompt_speed.versus
    if prompt and prompt.verdict == "slower" and not cell.about_prompts:
        sentences.append(f"It reads prompts {1 - prompt.ratio:.1%} more slowly.")
    if cell.output.status == "unchecked":
        sentences.append("Its output was not checked.")
    if choice.loss:
        sentences.append(f"You allowed a loss, and {choice.loss.text}.")
    elif choice.risk:
        sentences.append(f"With {choice.risk.what}, its quality is {choice.risk.verdict}.")
    return sentences + trade_offs(cell, margin)


def _without_baseline(group: Group, baseline: Standing, sound: list[Standing], margin: float) -> Advice:
    objection = baseline.objections[0]
    reason = f"The baseline ({baseline.cell.label}) is ruled out: {objection.text}."
    if objection.kind == "loops":  # its speed is no yardstick either
        return _none(
            f"{reason} Its drafts profit from that, so nothing is recommended. {_against_loops(group)}"
        )
    if not sound:
        return _none(f"{reason} Nothing is recommended.")
    choice = _best(sound)
    step = f"{reason} Use {choice.cell.label}, which is not shown to be slower."
    return Advice(step, choice.cell, [step, *_on_the_choice(choice, margin)])


def _too_few_rounds(summary: Summary, hope: Standing, baseline: Standing) -> Advice:
    (found, does), rounds = _gain(hope), len({m.round for m in summary.run.measurements})
    headline = (
        f"Too few rounds to tell: after {rounds:,}, {hope.cell.label} {does} {words.times(found.ratio)} "
        f"as fast as {baseline.cell.label} ({words.span(found)})."
    )
    more = max(2 * rounds, _LEAST_ROUNDS, summary.manifest.rounds if not summary.manifest.auto else 0)
    command = f"forkctl run --resume {private.as_argument(summary.run.path)} --rounds {more}"
    return Advice(f"{headline} `{command}` adds rounds.", None, [headline, f"`{command}` adds rounds."])


def _for_baseline(baseline: CellSummary, compared: list[Standing], margin: float) -> Advice:
    if not compared:
        alone = f"Nothing was compared with the baseline ({baseline.label})."
        mean = baseline.main_speed.mean
        speed = f" It {_does(baseline)} at {words.figure(mean, 4)} tokens a second." if mean else ""
        return Advice(alone + speed, baseline, [alone])
    for each in compared:
        only_a_loss = each.objections and all(one.kind in rule.CONSENT_LIFTS for one in each.objections)
        if only_a_loss and (_gains(each, margin) or _could_gain(each, margin)) and _gain(each)[0].ratio > 1:
            found, does = _gain(each)
            text = f"Keep {baseline.label}, unless you accept a possible loss of quality."
            trade = f"{each.cell.label} {does} {words.times(found.ratio)} as fast ({words.span(found)})."
            return Advice(f"{text} {trade}", baseline, [text])
    names = {"slower": "slower", "same": f"the same within {margin * 100:g}%", "undecided": "no faster"}
    verdicts = [
        names[verdict] if verdict == "slower" or not each.objections else "ruled out"
        for each in compared
        for verdict in [_speed(each).verdict]
    ]
    tally = ", ".join(
        f"{verdicts.count(name)} {name}" for name in (*names.values(), "ruled out") if name in verdicts
    )
    text = f"Nothing beat the baseline ({tally}). Keep {baseline.label}."
    label, found = compared[0].cell.label, _speed(compared[0])
    nearest = f" The nearest is {label}, at {words.times(found.ratio)} its speed ({words.span(found)})."
    ruled_out = compared[0].objections and found.verdict != "slower"
    return Advice(text if ruled_out else text + nearest, baseline, [text])


def _passed_over(
    summary: Summary, group: Group, compared: list[Standing], choice: CellSummary | None
) -> list[str]:
    bar = next((_speed(each).ratio for each in compared if each.cell is choice), 1)
    margin, sentences, trades = summary.manifest.margin, [], []
    for each in compared:
        found, does = _gain(each)
        if not each.objections:
            if choice and each.cell is not choice and found.verdict == "faster" and _speed(each).ratio > bar:
                sentences.append(
                    f"{each.cell.label} {_does(each.cell)} faster, but its whole requests take longer."
                )
            continue
        objection = each.objections[0]
        faster = f"it {does} {words.times(found.ratio)} as fast as the baseline"
        if objection.kind in rule.CONSENT_LIFTS:
            if (_gains(each, margin) or _could_gain(each, margin)) and found.ratio > bar:
                sentences.append(f"{each.cell.label} is a trade: {faster}, but {objection.text}.")
                trades.append(each)
        elif objection.kind != "slower":
            sentences.append(f"{each.cell.label} is ruled out: {objection.text}.")
        elif found.verdict == "faster":
            sentences.append(f"{each.cell.label} is ruled out: {faster}, but {objection.text}.")
    if more := len(sentences[_NAMED:]):
        sentences[_NAMED:] = [
            f"{words.count(more, 'more cell')} {'was' if more == 1 else 'were'} passed over."
        ]
    if any(each.cell.speed_misleads for each in compared):
        sentences.append(_against_loops(group))
    return sentences + _on_trades(summary, trades)


def _on_trades(summary: Summary, trades: list[Standing]) -> list[str]:
    if not trades:
        return []
    unscored = any(
        each.risk and not each.risk.verdict and risks.SAMPLER not in each.risk.what for each in trades
    )
    check = (
        f"`forkctl quality {private.as_argument(summary.run.path)}` measures the loss, and "
        if unscored
        else ""
    )
    return [f"{check}`--allow-loss` accepts {'it' if check else 'a trade'}."]


def trade_offs(cell: CellSummary, margin: float) -> list[str]:
    """What the cell costs and saves besides speed.

    A cost is named as soon as it is shown. A saving must clear the margin, since one metric of several will
    often differ by chance.
    """
    others = [measure for name, measure in cell.metrics.items() if name not in _NO_TRADE_OFF]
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


def _on_prompts(choice: CellSummary, rivals: list[Rival]) -> list[str]:
    """The choice goes by generation, so name a cell that clearly reads prompts faster than it does."""
    if choice.about_prompts:
        return []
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
    main = choice.cell.settings.workload.main_speed
    ahead: dict[str, tuple[Comparison, list[str]]] = {}
    for name, metric in METRICS.items():
        sign = 1 if metric.better == "higher" else -1
        own = choice.metrics[name].versus if name in choice.metrics else None
        bar = max(sign * (ratio or 1) for ratio in (1, own and own.low, own and own.high))
        better = [
            (sign * measure.versus.ratio, cell, found)
            for cell, found in rivals
            if name not in _NO_TRADE_OFF and (measure := cell.metrics.get(name)) and measure.versus
            if _clearly_better(measure, margin) and sign * measure.versus.ratio > bar and cell is not choice
        ]
        if better:
            _, cell, found = max(better, key=lambda item: item[0])
            ahead.setdefault(cell.label, (found, []))[1].append(_amount(cell.metrics[name]))
    return [
        f"For {words.listed(amounts)} there is {label} ({main} {words.change(found.ratio)}, {found.verdict})."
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
