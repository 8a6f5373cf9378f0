"""Every metric is judged, shown, gated and weighed in the recommendation, from its row alone."""

import csv
import io
import json

import numpy as np
import pytest

from forkctl.report.charts import latency, load
from forkctl.runs.metrics import METRICS, Metric
from forkctl.stats.summary import summarize
from forkctl.stats.verdicts import gate
from tests.report.test_reports import Page, prose, report, text_in
from tests.stats.runs import cell, measurement, run_of, stream, waits

USUAL = {"generation": 100, "prompt": 900, "ttft": 50, "token_p99": 12, "load_time": 2, "peak_ram": 800}
USUAL |= {"peak_vram": 4000, "energy": 0.5, "acceptance": 0.5}
USUAL |= {"request": 2, "stream_speed": 100, "cached": 0.5, "goodput": 3, "tokens_per_round": 2}
LOOP = {"loops": True, "repetition": 0.9}


def measured(name, metrics, rng, **sample):
    for round in range(6):
        found = {key: value * rng.normal(1, 0.001) for key, value in metrics.items()}
        own = {"metrics": found, "prompt_tokens_per_second": found.get("prompt"), **sample}
        yield measurement(name, round, found["generation"], sample=own)


def run(samples=None, real=False, prompts=None, **changes):
    """Each keyword is a cell, with its metrics where they are not the usual ones."""
    rng, changes = np.random.default_rng(0), {"base": {}} | changes
    cells = [cell(name, None if name == "base" else "base", prompts=prompts) for name in changes]
    found = run_of(
        cells,
        [
            m
            for name, own in changes.items()
            for m in measured(name, USUAL | own, rng, **(samples or {}).get(name, {}))
        ],
    )
    for name, facts in found.manifest.models.items():
        found.manifest.models[name] = facts.model_copy(update={"synthetic": not real})
    return found


def chosen(found):
    return json.loads(report(found, "json"))["recommendations"][0]["cell"]


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if not metric.tail_of])
def test_a_metric_is_judged_by_its_direction_and_can_be_gated(name):
    found = run(up={name: USUAL[name] * 1.25}, down={name: USUAL[name] * 0.8}, same={})
    base, *others = (c["metrics"][name] for c in json.loads(report(found, "json"))["cells"])
    verdicts = (
        ["better", "worse", "same"] if METRICS[name].better == "higher" else ["worse", "better", "same"]
    )
    assert [each["versus_baseline"]["verdict"] for each in others] == verdicts
    assert others[0]["versus_baseline"]["low"] < 1.25 < others[0]["versus_baseline"]["high"]
    assert (base["value"], base["versus_baseline"]) == (pytest.approx(USUAL[name], rel=0.01), None)
    assert (base["unit"], base["better"]) == (METRICS[name].unit, METRICS[name].better)
    (problem,) = gate(summarize(found), 10, name)
    assert problem.startswith("CELL=down" if METRICS[name].better == "higher" else "CELL=up")
    assert gate(summarize(found), 30, name) == []


@pytest.mark.parametrize("format", ["table", "md", "csv", pytest.param("html", marks=pytest.mark.slow)])
def test_a_new_row_reaches_every_format(format, monkeypatch):
    monkeypatch.setitem(METRICS, "heat", Metric("heat", "C", "lower", ".0f", "temperature"))
    text = report(run(base={"heat": 50}, hot={"heat": 70}), format)
    if format == "csv":
        row = list(csv.DictReader(io.StringIO(text)))[1]
        assert float(row["heat_low"]) < float(row["heat_ratio"]) < float(row["heat_high"])
        assert (round(float(row["heat"])), row["heat_verdict"]) == (70, "worse")
    else:
        table = (Page(text).text if format == "html" else text).rpartition("Temperature")[2][:600]
        assert "% to +40." in table and "worse" in table


def test_a_metric_that_was_not_measured_is_absent_and_passes_no_gate():
    found = run_of([cell("a"), cell("b", "a")], [measurement(name, 0, 100) for name in "ab"])
    assert [list(c["metrics"]) for c in json.loads(report(found, "json"))["cells"]] == [["generation"]] * 2
    assert "nothing to judge" in gate(summarize(found), 5, "peak_vram")[0]


def test_no_draft_accepted_is_a_value():
    measure = summarize(run(none={"acceptance": 0})).cells[1].metrics["acceptance"]
    assert (measure.value, measure.verdict) == (0, "worse")


def test_the_recommendation_names_costs_and_savings():
    text = prose(run(fast={"generation": 120, "ttft": 70, "energy": 0.4}))
    assert "It is worse in time to first token (+40." in text or "time to first token (+39." in text
    assert "It is better in energy (-20." in text or "It is better in energy (-19." in text
    assert "It is worse" not in prose(run(fast={"generation": 120}))


def test_a_slower_cell_that_saves_memory_is_named():
    text = prose(run(q8={"generation": 95, "peak_vram": 3000}, q4={"generation": 90, "peak_vram": 3900}))
    advice = text.rpartition("Keep CELL=base.")[2]
    assert advice.startswith(" For peak VRAM (-2") and "there is CELL=q8 (generation -" in advice
    assert "CELL=q4" not in advice


def test_drafts_of_a_loop_are_never_recommended():
    found = run({"ngram": LOOP | {"speculative": True}}, ngram={"generation": 210}, fair={"generation": 105})
    assert chosen(found) == "fair"
    assert "CELL=ngram [LOOPS]" in prose(found) and "loops in 6 of 6 measurements (up to 90%" in prose(found)
    assert "CELL=ngram is ruled out: its output loops." in prose(found)


def test_a_baseline_that_drafts_a_loop_does_not_win_by_it():
    assert chosen(run({"base": LOOP | {"speculative": True}}, plain={"generation": 50})) is None


def test_a_loop_without_drafts_counts_only_if_the_cell_causes_it():
    assert chosen(run({"greedy": LOOP}, real=True, greedy={"generation": 110})) == "base"
    both = run({"base": LOOP, "fork": LOOP}, real=True, fork={"generation": 110})
    assert chosen(both) == "fork" and "Every cell: the output loops" in prose(both)
    assert "loops" not in prose(run({"fork": LOOP}, fork={"generation": 110}))


@pytest.mark.parametrize(("real", "prompts", "said"), [(1, None, True), (1, "chat", False), (0, None, False)])
def test_a_real_model_on_filler_is_pointed_to_prompts(real, prompts, said):
    assert ("`prompts` is the better test" in prose(run(real=real, prompts=prompts))) == said


def test_a_drivers_caveats_and_back_end_are_shown():
    text = prose(run({"odd": {"caveats": ("It counts no tokens.",), "backend": "cpu"}}, odd={}))
    assert "CELL=odd: It counts no tokens." in text and "cuda back end, ran on cpu" in text


@pytest.mark.parametrize(("axis", "loads"), [("rate", [0.5, 7, None]), ("concurrency", [1, 13])])
def test_throughput_is_plotted_against_latency(axis, loads):
    rng = np.random.default_rng(0)
    cells = [cell(f"c{value}", env={}, **{axis: value}) for value in loads]
    measurements = [m for c in cells for m in measured(c.id, USUAL, rng)]
    (svg,) = (picture.svg for picture in load.draw(summarize(run_of(cells, measurements))))
    assert "throughput" in text_in(svg) and "time to first token" in text_in(svg)
    assert {str(value or "back") for value in loads} <= set(text_in(svg).split())
    assert list(load.draw(summarize(run(other={})))) == []


def test_no_latency_line_crosses_the_prompt_between_turns():
    rng = np.random.default_rng(0)
    streams = tuple(stream(waits(rng, 100), start) for start in (10, 20, 600, 1200))
    found = run_of([cell("a", turns=3)], [measurement("a", 0, 100, sample={"streams": streams})])
    traces = latency._traces(summarize(found).cells[0].latency)
    assert [(t.positions[0] // 10, t.positions[-1] // 10) for t in traces] == [(1, 10), (60, 69), (120, 129)]


@pytest.mark.parametrize(
    ("typed", "said"), [("tfft=5", "ttft"), ("ttft=2,5", "ttft=2.5"), ("prompt=100", "fall")]
)
def test_a_bad_gate_is_refused_before_anything_runs(forkctl, tmp_path, typed, said):
    assert said in forkctl("run", "--fail-if-worse", typed, cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize("forced", [["b"], ["a", "b"]])
def test_forced_acceptance_is_said_and_never_recommended(forced):
    args = {name: ("--spec-synth-len", "3.0") if name in forced else () for name in "ab"}
    cells = [cell("a", args=args["a"]), cell("b", "a", args=args["b"])]
    rng = np.random.default_rng(0)
    found = run_of(cells, [*measured("a", USUAL, rng), *measured("b", USUAL | {"generation": 200}, rng)])
    assert chosen(found) not in forced and "accepted by lot" in prose(found)
