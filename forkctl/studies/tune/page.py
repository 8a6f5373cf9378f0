"""The part of each report that tells what a search found."""

import math
import re
from collections import Counter
from dataclasses import asdict
from typing import Any

from forkctl.report import advice, answer, private, provenance
from forkctl.report.document import Block, Bullets, Command, Heading, Lead, Paragraph, Picture, Table
from forkctl.report.page import Page
from forkctl.runs.metrics import METRICS
from forkctl.stats import words
from forkctl.stats.summary import Summary
from forkctl.studies.tune.configs import Server
from forkctl.studies.tune.outcome import Finalist, Outcome, outcome_of
from forkctl.studies.tune.record import Dimension, Tuning

_CHOICES_SHOWN = 8


class SearchPage(Page):
    def __init__(self, summary: Summary, tuning: Tuning) -> None:
        super().__init__(summary)
        self.outcome = outcome_of(summary, tuning)

    def progress(self) -> list[str]:
        return []  # the conclusion says how far it is

    def answer(self) -> list[Block]:
        setting = answer.setting(self.summary) if self.summary.run.measurements else []
        objections = [
            f"{_label(self.outcome, f)}: {f.objection}." for f in self.outcome.finalists if f.objection
        ]
        lead = Lead(_lead(self.summary, self.outcome))
        return [lead, *setting, *_finalists(self.outcome), *self.remarks(*objections)]

    def configuration(self) -> dict[str, Any]:
        """Without a confirmed winner, these are of the best so far, or of the nearest."""
        server = Server.of(self.outcome.pick, self.summary.manifest) if self.outcome.pick else None
        return {
            "args": server and server.args,
            "env": server and server.env,
            "server_command": server and server.command,
        }

    def results(self) -> list[Block]:
        return _search(self.outcome.tuning) + (super().results() if self.summary.run.measurements else [])

    def recommendation(self, after_answer: bool = False) -> list[Block]:
        return _result(self.summary, self.outcome)

    def pictures(self) -> list[Block]:
        from forkctl.studies.tune import chart

        svg = chart.draw(self.outcome)
        caption = "Each setting that ran in the search, most of them once. Higher and further left is better."
        return [Heading("Speed against memory"), Picture(svg, caption)] if svg else []

    def data(self) -> dict[str, Any]:
        return _as_json(self.summary, self.outcome)

    def how_to_repeat(self) -> list[Block]:
        return provenance.command(self.summary)


def space(tuning: Tuning) -> list[Block]:
    size = math.prod(len(dimension.choices) for dimension in tuning.space if dimension.role == "free")
    rows = [[dimension.name, _choices(dimension)] for dimension in tuning.space]
    summary = f"{_need(tuning)} The space has {words.count(size, 'setting')}."
    blocks: list[Block] = [Paragraph(summary)]
    blocks += [Table(["Dimension", "besides the default"], rows, ends_in_prose=True)] if rows else []
    return [*blocks, Bullets(list(tuning.notes))] if tuning.notes else blocks


def _choices(dimension: Dimension) -> str:
    labels = [choice.label for choice in dimension.choices[1:]]
    text = (
        "; ".join(labels) if len(labels) <= _CHOICES_SHOWN else f"{labels[0]}; {labels[1]}; ... {labels[-1]}"
    )
    return text if dimension.role == "free" else f"{text} (only if the defaults do not fit)"


def _need(tuning: Tuning) -> str:
    need = tuning.need
    metric = METRICS[need.objective]
    terms = [f"{need.context:,} tokens of context"] if need.context else []
    terms += [f"a {limit}" for limit in need.limits]
    aim = f"The aim is the {'highest' if metric.better == 'higher' else 'lowest'} {metric.title}"
    return f"{aim}, with {words.listed(terms)}." if terms else f"{aim}."


def _search(tuning: Tuning) -> list[Block]:
    trials = tuning.trials
    settings = words.count(len({trial.point for trial in trials}), "setting")
    spent = f"{tuning.spent_seconds:,.0f} s of the budget of {tuning.budget_seconds:,.0f} s are spent"
    items = [f"The search made {words.count(len(trials), 'trial')} of {settings}, and {spent}."]
    causes = Counter(re.sub(r"\d[\d.]{3,}", "N", trial.failure) for trial in trials if trial.failure)
    items += [f"{words.count(times, 'trial')} did not run: {cause}" for cause, times in causes.most_common(4)]
    items += [f"Quality of {label}: {loss.verdict} ({loss.detail})." for label, loss in tuning.losses.items()]
    return [Heading("Search"), *space(tuning), Bullets(items)]


def _lead(summary: Summary, outcome: Outcome) -> str:
    winner, gain = outcome.winner, outcome.gain
    if not (winner and gain and outcome.tuning.stage == "done" and gain.verdict == "faster"):
        return conclusion(summary, outcome)
    metric = METRICS[outcome.tuning.need.objective]
    return (
        f"{_label(outcome, winner)} is {words.times(gain.ratio)} as good as {_label(outcome, outcome.finalists[0])} "
        f"in {metric.title} ({words.span(gain)})."
    )


def _finalists(outcome: Outcome) -> list[Block]:
    metric = METRICS[outcome.tuning.need.objective]
    header = [words.capital(metric.title), "n", metric.unit, "gain", "95% interval", "verdict"]
    return [Table(header, [_row(outcome, each) for each in outcome.finalists])] if outcome.finalists else []


def _result(summary: Summary, outcome: Outcome) -> list[Block]:
    """It ends with the command."""
    blocks: list[Block] = [Heading("Recommendation")]
    if outcome.winner and (effects := outcome.winner.pick.effects):
        doubtful = outcome.winner.pick.doubtful
        rows = [
            [label, words.change(effects[label]) + (", in doubt" if label in doubtful else "")]
            for label in sorted(effects, key=lambda key: -effects[key])
        ]
        blocks.append(Table(["Flags that mattered", "gain, as the search estimated it"], rows))
    blocks.append(Paragraph(conclusion(summary, outcome)))
    return [*blocks, Command(outcome.pick.usage)] if outcome.pick else blocks


def _label(outcome: Outcome, finalist: Finalist) -> str:
    return outcome.tuning.label(finalist.pick.point)


def _row(outcome: Outcome, finalist: Finalist) -> list[str]:
    value = finalist.values.get(outcome.tuning.need.objective)
    row = [_label(outcome, finalist), str(len(finalist.cell.speed.samples)), words.figure(value, 4)]
    if gain := finalist.gain:
        return [*row, words.change(gain.ratio), words.interval(gain), _verdict(outcome, gain.verdict)]
    return [*row, "", "", "baseline" if finalist.cell.is_baseline else "unpaired"]


def _verdict(outcome: Outcome, verdict: str) -> str:
    timed = METRICS[outcome.tuning.need.objective].unit in ("s", "ms", "tokens/s")
    return verdict if timed else {"faster": "better", "slower": "worse"}.get(verdict, verdict)


def headline(outcome: Outcome) -> str:
    """For a list of runs."""
    if outcome.tuning.stage != "done":
        return "an unfinished search"
    if not outcome.winner:
        return "tuned: nothing meets the need"
    if outcome.winner.cell.is_baseline:
        return f"tuned: keep {_label(outcome, outcome.winner)}"
    gain = f", {words.change(outcome.gain.ratio)}" if outcome.gain else ""
    return f"tuned{gain}: {_label(outcome, outcome.winner)}"


def conclusion(summary: Summary, outcome: Outcome) -> str:
    tuning, winner = outcome.tuning, outcome.winner
    resume = f"`forkctl tune --resume {private.as_argument(summary.run.path)}` goes on with it."
    if winner is None and tuning.stage != "done":
        best = (
            " Below is the best so far. It is not confirmed, so no gain is claimed." if tuning.leader else ""
        )
        return f"The search is unfinished. {resume}{best}"
    if winner is None:
        return unmet(outcome)
    sentences = (
        [] if tuning.stage == "done" else [f"The confirmation is unfinished, so this may change. {resume}"]
    )
    baseline = next(each for each in outcome.finalists if each.cell.is_baseline)
    if any(baseline.pick.point):
        sentences.append(
            f"The defaults do not run within the need, so the baseline is {_label(outcome, baseline)}."
        )
    if winner is baseline:
        hopeful = [
            _label(outcome, each)
            for each in outcome.finalists
            if each.gain and each.gain.verdict == "undecided" and each.gain.ratio > 1 and not each.objection
        ]
        sentences.append(
            f"Too few rounds to tell whether {hopeful[0]} beats {_label(outcome, winner)}. "
            "A larger --budget, or a quieter machine, could show that."
            if hopeful
            else f"Nothing was shown to beat the baseline. Keep {_label(outcome, winner)}."
        )
    else:
        sentences += _for_winner(outcome, winner, baseline) + advice.trade_offs(
            winner.cell, summary.manifest.margin
        )
    for choice in tuning.choices(winner.pick.point):
        if loss := tuning.losses.get(choice.label):
            harmless = loss.verdict in ("identical", "equivalent")
            effect = "leaves the quality as it is" if harmless else "may lose quality, as you allowed"
            sentences.append(f"{choice.label} {effect}: {loss.detail}.")
    if not winner.cell.is_baseline and winner.cell.output.status == "unchecked":
        sentences.append("Its output was not checked.")
    return " ".join(sentences)


def _for_winner(outcome: Outcome, winner: Finalist, baseline: Finalist) -> list[str]:
    need, gain = outcome.tuning.need, winner.gain
    metric = METRICS[need.objective]
    text = f"Use {_label(outcome, winner)}. Its {metric.title} is {metric.show(winner.values[metric.name])}"
    if gain:
        pairs = words.count(len(gain.pairs), "fresh round")
        text += (
            f", a gain of {words.change(gain.ratio)} over the baseline ({words.interval(gain)}, in {pairs})"
        )
    return [f"{text}.", *(["Unlike the baseline, it meets the need."] if baseline.objection else [])]


def unmet(outcome: Outcome) -> str:
    tuning, nearest = outcome.tuning, outcome.tuning.leader
    if nearest and (values := tuning.means(nearest.point)):
        figures = [
            f"a {metric.title} of {metric.show(values[metric.name])}"
            for metric in (METRICS[limit.metric] for limit in tuning.need.limits)
            if metric.name in values
        ]
        had = f", which had {words.listed(figures)} in the search" if figures else ""
        return f"No setting was shown to meet the need. The nearest is {tuning.label(nearest.point)}{had}."
    causes = Counter(trial.failure for trial in tuning.trials if trial.failure).most_common(1)
    cause = f"No setting ran: {causes[0][0]}." if causes else "No setting ran."
    return f"{cause} The nearest that runs has less context." if nearest else cause


def _as_json(summary: Summary, outcome: Outcome) -> dict[str, Any]:
    tuning, pick, gain = outcome.tuning, outcome.pick, outcome.gain
    cell = outcome.winner.cell.cell.id if outcome.winner else None
    text = conclusion(summary, outcome)
    usage = private.in_command(pick.usage) if outcome.winner and pick else None
    return {
        "confirmed": outcome.winner is not None and tuning.stage == "done",
        "versus_baseline": gain and asdict(gain) | {"verdict": _verdict(outcome, gain.verdict)},
        "effects": pick.effects if outcome.winner and pick else {},
        "recommendations": [
            {"workload": tuning.base.workload._asdict(), "text": text, "cell": cell, "usage": usage}
        ],
        "search": tuning.model_dump(mode="json", exclude={"format", "base", "leader"}),
    }
