"""The one rule for what is recommended, on invented runs."""

import json
import shlex
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from forkctl.declaration import Variable
from forkctl.runs.record import Output, Sample
from forkctl.runs.served import Served
from forkctl.stats import rule, verdicts
from forkctl.studies.review.page import evidence
from forkctl.studies.review.record import Review
from tests.report.test_reports import GARBAGE, prose, report
from tests.stats.runs import cell, measurement, run_of, stream
from tests.stats.test_quality import found as scored
from tests.stats.test_quality import output

Q4 = {"args": ("-ctk", "q4_0")}
RISKS = {
    "another cache type": [Q4, {"env": {"LLAMA_ARG_CACHE_TYPE_V": "q8_0"}}],
    "another model": [{"model": "q4.gguf"}],
}
SAMPLERS = [{"args": ("--top_k", "1")}, {"request": {"temperature": 0}}, {"env": {"LLAMA_ARG_TOP_K": "1"}}]


def timed(name, speed, first_ms=20, tokens=101, rounds=6, **sample):
    """Each request waits `first_ms`, and then gets its tokens at that speed."""
    rng = np.random.default_rng(sum(name.encode()))
    for round in range(rounds):
        pace = speed * rng.normal(1, 0.001)
        metrics = {"ttft": first_ms, "request": first_ms / 1000 + (tokens - 1) / pace}
        streams = (stream([first_ms] + [1000 / pace] * (tokens - 1)),)
        yield measurement(name, round, pace, sample={"metrics": metrics, "streams": streams, **sample})


def pair(own=None, measured=None, outputs=(), quality=None, **changes):
    """Cell b generates 1.5 times as fast as a, unless `measured` says otherwise."""
    common = {"compare_models": True, "env": {}}
    cells = [cell("a", **common), cell("b", "a", **common | {"build": "new"} | (own or {}))]
    run = run_of(cells, measured or [*timed("a", 100), *timed("b", 150)], outputs, **changes)
    return replace(run, divergences={"b": quality} if quality else {})


def checked(shift=0.0):
    return [output().model_copy(update={"cell": "a"}), output(shift).model_copy(update={"cell": "b"})]


def advice(run):
    return json.loads(report(run, "json"))["recommendations"][0]


def review(run):
    return evidence(run, Review(subject="it", skipped=("quality", "op-tests", "op-speed")))


CRASH = Output(cell="b", unchecked="it was killed by SIGSEGV", failed=True)
HARMS = {
    "it failed 1 of 7 times": {"measured": [*timed("a", 100), *timed("b", 150), measurement("b", 6, None)]},
    "6 of its 12 requests failed": {
        "measured": [
            *timed("a", 100),
            *timed("b", 150, requests=(Served(sent=0), Served(sent=1, failed=True))),
        ]
    },
    "it failed in the output check": {"outputs": [checked()[0], CRASH]},
    "a whole request takes 3.": {"measured": [*timed("a", 100), *timed("b", 150, first_ms=2500)]},
    "its KL divergence is 0.25": {"quality": scored(0.25)},
}


@pytest.mark.parametrize("said", HARMS)
def test_what_rules_a_faster_cell_out_also_fails_a_review(said):
    run = pair(**HARMS[said])
    for each in (run, rule.allowing_loss(run)):
        assert advice(each)["cell"] == "a" and said in advice(each)["text"]
    assert review(run).exit_status == 1 and said in review(run).markdown


def test_with_none_of_those_it_wins():
    run = pair(outputs=checked())
    assert (advice(run)["cell"], review(run).exit_status) == ("b", 0)


def test_a_check_that_suits_no_build_blames_none_and_passes_no_review():
    run = pair(outputs=[CRASH.model_copy(update={"cell": "a"}), CRASH])
    assert advice(run)["cell"] == "b"
    assert evidence(run, Review(subject="it", skipped=("op-tests", "op-speed"))).exit_status == 3


@pytest.mark.parametrize(("speed", "chosen"), [(100, "b"), (50, None)])
def test_a_baseline_that_crashed_is_not_kept(speed, chosen):
    run = pair(measured=[*timed("a", 100), measurement("a", 6, None), *timed("b", speed)])
    assert advice(run)["cell"] == chosen and "it failed 1 of 7 times" in advice(run)["text"]


def test_the_cell_that_answers_soonest_wins_wherever_it_stands():
    cells = {"late": (150, 2500), "quick": (100, 20), "fast": (200, 2000)}
    for base in cells:
        measured = [m for name, (speed, first) in cells.items() for m in timed(name, speed, first)]
        assert (
            advice(run_of([cell(name, None if name == base else base) for name in cells], measured))["cell"]
            == "quick"
        )


@pytest.mark.parametrize(("seconds", "chosen"), [(0.51, "b"), (2.04, "a")])
def test_a_server_that_hides_its_speed_is_judged_by_its_requests(seconds, chosen):
    hidden = [m.model_copy(update={"sample": Sample.of({"request": seconds})}) for m in timed("b", 1)]
    run = pair(measured=[*timed("a", 100), *hidden])
    assert advice(run)["cell"] == chosen
    assert ("answers a request 2.00 times as fast" if chosen == "b" else "at 0.500 times its speed") in prose(
        run
    )


def test_under_arrivals_it_is_the_requests_that_need_more_rounds():
    seconds = {"a": [2, 2, 2], "b": [1, 2.2, 1.4]}
    measured = [
        measurement(name, i, 100, sample={"metrics": {"request": time}})
        for name in seconds
        for i, time in enumerate(seconds[name])
    ]
    text = prose(run_of([cell("a", rate=2), cell("b", "a", rate=2)], measured, rounds=3))
    assert text.startswith("Too few rounds to tell: after 3, CELL=b answers a request 1.37 times as fast")
    assert "1.37 undecided" in text, "the table's figure is the headline's"


def test_shorter_answers_are_no_gain():
    assert advice(pair(measured=[*timed("a", 100), *timed("b", 100, tokens=21)]))["cell"] == "a"


def reading(generate, **speeds):
    """Each cell's speed of generation and of a prompt of 16,000 tokens, which its requests do not include."""
    cells = [cell(name, None if name == "a" else "a", prompt=16000, generate=generate) for name in speeds]
    measured = [
        m
        for name, (speed, prompt) in speeds.items()
        for m in timed(name, speed, 2, generate, prompt_tokens_per_second=prompt)
    ]
    return run_of(cells, measured)


def test_a_workload_that_hardly_generates_is_judged_by_its_prompts():
    run = reading(2, a=(500, 8000), b=(2000, 8000), c=(400, 12000))
    assert prose(run).startswith("CELL=c reads prompts 1.50 times as fast as CELL=a")
    assert advice(run)["cell"] == "c" and not verdicts.unsettled_cells(run)


def test_a_slow_prompt_is_noticed_beside_a_short_answer():
    assert advice(reading(16, a=(1000, 8000), b=(1200, 6000)))["cell"] == "a"


def test_slow_prompts_count_where_a_driver_times_no_request():
    measured = [
        measurement(name, i, speed + i / 100, sample={"prompt_tokens_per_second": prompt})
        for name, speed, prompt in (("a", 100, 1000), ("b", 110, 100))
        for i in range(6)
    ]
    cells = [cell(name, base, prompt=512, generate=128) for name, base in (("a", None), ("b", "a"))]
    assert advice(run_of(cells, measured))["cell"] == "a"


@pytest.mark.parametrize(("what", "own"), [(what, own) for what, each in RISKS.items() for own in each])
@pytest.mark.parametrize(
    ("quality", "chosen", "said"),
    [
        (None, "a", "is a trade: it generates 1.50 times as fast as the baseline, but nothing shows"),
        (scored(0.25), "a", "1.50 times as fast as the baseline, but with {} its KL divergence is 0.25"),
        (scored(0.002), "b", "With {}, its quality is equivalent."),
    ],
)
def test_a_possible_loss_needs_a_verdict_or_consent(what, own, quality, chosen, said):
    run = pair(own, outputs=checked(), quality=quality)
    assert advice(run)["cell"] == chosen and said.format(what) in advice(run)["text"]
    assert advice(rule.allowing_loss(run))["cell"] == "b"


def test_the_quick_check_gives_a_trade_its_second_figure():
    run = pair(Q4, outputs=checked(0.2))
    assert "its KL divergence is about 0.08" in advice(run)["text"]
    assert "possible loss of quality. synth:small new (lean) -ctk q4_0 generates 1.50" in prose(run)[:150]


@pytest.mark.parametrize("own", SAMPLERS)
def test_no_verdict_speaks_for_a_sampler(own):
    run = pair(own, quality=scored(0.0))
    assert advice(run)["cell"] == "a" and "with another sampler" in advice(run)["text"]
    assert advice(rule.allowing_loss(run))["cell"] == "b"


@pytest.mark.parametrize(("lossy", "chosen"), [(True, "a"), (False, "b")])
def test_a_variable_is_a_risk_if_it_is_declared_so(lossy, chosen):
    run = pair({"env": {"ROUGH": "1"}}, variables={"ROUGH": Variable(kind="switch", lossy=lossy)})
    assert advice(run)["cell"] == chosen


@pytest.mark.parametrize(("prompts", "chosen"), [(None, "a"), ("chat", "b")])
def test_drafts_win_only_on_real_text(prompts, chosen):
    cells = [cell("a", prompts=prompts), cell("b", "a", prompts=prompts, args=("--spec-type", "ngram-mod"))]
    assert advice(run_of(cells, [*timed("a", 100), *timed("b", 150, speculative=True)]))["cell"] == chosen


def test_consent_does_not_cover_garbage():
    for run in (pair(Q4, outputs=[Output(cell="b", **GARBAGE)]), pair(Q4, quality=scored(None))):
        assert advice(rule.allowing_loss(run))["cell"] == "a"


@pytest.mark.parametrize("speeds", [[120], [90, 130], [104, 97, 108, 99]])
def test_too_few_rounds_are_called_that(speeds):
    measured = [
        measurement(name, i, rate) for i, own in enumerate(speeds) for name, rate in (("a", 100), ("b", own))
    ]
    run = pair(measured=measured, rounds=len(speeds))
    assert prose(run).startswith(f"Too few rounds to tell: after {len(speeds)},") and "Keep" not in prose(run)
    assert advice(run)["cell"] is None and "forkctl run --resume example --rounds " in advice(run)["text"]


def test_the_command_names_the_gpu_and_survives_long_request_fields():
    comment = f"# and in each request: {json.dumps({'stop': ['; echo no'] * 20})}"
    measured = [m.model_copy(update={"visible_devices": "1"}) for m in (*timed("a", 100), *timed("b", 150))]
    run = pair({"usage": f"printenv CUDA_VISIBLE_DEVICES  {comment}"}, measured)
    assert shlex.split(advice(run)["usage"])[0] == "CUDA_VISIBLE_DEVICES=1"
    pasted = subprocess.run(["sh", "-c", report(run).split("\n\n")[-1]], capture_output=True, text=True)
    assert (pasted.stdout, pasted.stderr) == ("1\n", "")
