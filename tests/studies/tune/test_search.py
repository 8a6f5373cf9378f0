"""The search and its confirmation, on simulated machines. scripts/simulate_tuning.py measures the rates."""

import dataclasses
import json

import numpy as np
import pytest

from forkctl.models.header import Header, Tensor
from forkctl.report import formats
from forkctl.runs.record import Output, Sample
from forkctl.stats.summary import summarize
from forkctl.studies.tune.need import Limit, Need, values_of
from forkctl.studies.tune.outcome import outcome_of
from forkctl.studies.tune.page import SearchPage
from forkctl.studies.tune.record import Choice, Dimension, Tuning
from forkctl.studies.tune.region import Region
from forkctl.studies.tune.search import Search
from forkctl.studies.tune.space import moved_bytes
from tests.report.test_reports import GARBAGE, Page
from tests.stats.runs import cell, stream
from tests.studies.tune.machines import Machine


def machine(*effects, kind="flat"):
    """With these effects for the choices after each default."""
    found = Machine(kind, 1, noise=0.003, sizes=[len(each) + 1 for each in effects])
    found.effects[: len(effects)] = [np.array([0, *each]) for each in effects]
    found.pairs = []
    return found


def report(simulated, format="table"):
    text = formats.render(SearchPage(summarize(simulated.run()), simulated.saved), format)
    return " ".join(text.split()) if format == "table" else text


def lossy(verdicts, **need):
    found = machine([0.1, 0.2], [0.05])
    default, *others = found.space[0].choices
    choices = (default, *(choice.model_copy(update={"lossy": True}) for choice in others))
    found.space[0] = Dimension(name="cache", choices=choices)
    found.verdicts = dict(zip(("--d0 1", "--d0 2"), verdicts, strict=True))
    found.need = Need(objective="generation", **need)
    return found


def test_it_finds_what_matters_drops_the_rest_and_keeps_its_budget():
    simulated = machine([0.1, -0.3], [0], [0, 0], [0.02, 0.06])
    outcome = simulated.tune(120)
    assert outcome.winner.pick.point == (1, 0, 0, 2)
    assert outcome.gain.low < np.exp(0.16) < outcome.gain.high
    assert outcome.winner.pick.effects == pytest.approx({"--d0 1": 1.105, "--d3 2": 1.062}, abs=0.02)
    assert simulated.now <= 120
    assert sum(trial.point[0] == 2 for trial in outcome.tuning.trials) < len(outcome.tuning.trials) / 5
    assert "in doubt" not in report(simulated)
    assert report(simulated).endswith("llama-server -m a.gguf --d0 1 --d3 2")
    content = json.loads(report(simulated, "json"))
    assert (content["args"], content["env"], content["confirmed"]) == (["--d0", "1", "--d3", "2"], {}, True)
    assert content["versus_baseline"]["verdict"] == "faster"


def test_it_finds_two_flags_that_gain_only_together():
    simulated = machine([0], [0], [0, 0], [0])
    simulated.pairs = [([(0, 1), (1, 1)], 0.12)]
    assert simulated.tune(80).winner.pick.point == (1, 1, 0, 0)


def test_a_gain_that_fresh_rounds_do_not_show_is_not_reported():
    simulated = machine([0.2], [0])
    confirm = simulated.confirm
    simulated.confirm = lambda seconds: (simulated.effects[0].fill(0), confirm(seconds))
    outcome = simulated.tune(60)
    assert outcome.finalists[1].pick.point[0] == 1 and outcome.winner.pick.point == (0, 0)
    assert "Nothing was shown to beat the baseline. Keep the defaults." in report(simulated)


def test_running_out_of_memory_is_a_fact_about_one_setting():
    simulated = machine([0.1], [0.05], [0.05])
    simulated.fatal = [(0, 1), (1, 1)]
    assert simulated.tune(80).winner.pick.point == (1, 0, 1)
    assert "did not run: out of memory" in report(simulated)


@pytest.fixture(scope="module")
def limited():
    simulated = machine([0], [0, 0, 0], [0.08], [0, 0], kind="limited")
    simulated.need = Need(objective="generation", limits=(Limit(metric="peak_vram", bound=12_000),))
    return simulated, simulated.tune(120)


def test_under_a_limit_the_baseline_is_the_least_offload_that_fits(limited):
    simulated, outcome = limited
    assert outcome.finalists[0].pick.point == (0, 0, 0, 0, 20)
    assert outcome.winner.values["peak_vram"] <= 12_000 and outcome.gain.low > 1.05
    assert "so the baseline is -ncmoe 20" in report(simulated)


def test_a_slower_cache_is_chosen_where_it_makes_room_for_more_layers():
    simulated = machine([0], [-0.1, 0, 0], [0], [-0.1, -0.01], kind="limited")
    simulated.need = Need(objective="generation", limits=(Limit(metric="peak_vram", bound=12_000),))
    tuning = simulated.tuning(100)
    # The trade itself has had no trial: each half of it is slower, or over the limit.
    points = [(0, 0, 0, cache, step) for cache in (0, 1) for step in (0, 18, 19, 20, 21, 22)]
    points += [(0, 0, 0, 2, step) for step in (0, 20, 21, 22)] + [(0, 0, 0, 0, 20)] * 5
    trials = tuple(simulated.trial(point, 0, 1) for point in points)
    search = Search(tuning.model_copy(update={"trials": trials}), 1)
    assert search.ranked()[0] == (0, 0, 0, 0, 20)
    assert search.best()[3:] == (2, 18)


@pytest.mark.parametrize(("freed", "most"), [(360, 2), (300, 3), (100, 3), (1000, 3), (0, 7)])
def test_the_offload_is_predicted_from_the_weights_and_a_poor_prediction_only_costs_trials(freed, most):
    simulated = machine([0], [0], [0], [0], kind="limited")
    simulated.need = Need(objective="generation", limits=(Limit(metric="peak_vram", bound=12_000),))
    steps = [c.model_copy(update={"frees_mib": freed * n}) for n, c in enumerate(simulated.space[-1].choices)]
    simulated.space[-1] = simulated.space[-1].model_copy(update={"choices": tuple(steps)})
    tuning = simulated.tuning(100)
    while point := Region(tuning).to_fit:
        tuning = tuning.model_copy(update={"trials": (*tuning.trials, simulated.trial(point, 0, 1))})
    assert Region(tuning).start[-1] == 20 and len(tuning.trials) <= most


@pytest.mark.parametrize(
    ("args", "moved"), [("--n-cpu-moe 2", 200), ("--n-cpu-moe 3 -ngl 3", 301), ("-ngl 1", 303), ("-ngl 4", 0)]
)
def test_the_weights_that_an_offload_moves(args, moved):
    sizes = {"ffn_up_exps": 100, "attn_q": 1}
    tensors = [Tensor(f"blk.{n}.{name}.weight", (), "", sizes[name]) for n in range(3) for name in sizes]
    header = Header({"general.architecture": "a", "a.block_count": 3}, tuple(tensors))
    assert moved_bytes(header, args.split()) == moved


def test_a_budget_of_eight_measurements_confirms_the_promising_choices_together():
    simulated = Machine("hinted", 1, noise=0.003)
    outcome = simulated.tune(8, simulated.tuning(8).model_copy(update={"checks_output": False}))
    assert outcome.winner.pick.point == (0, 0, 0, 0, 1, 1, 0, 0) and simulated.now == 8
    assert "in doubt" in report(simulated)


@pytest.mark.slow
def test_the_page_plots_speed_against_memory(limited):
    assert "Speed against memory" in Page(report(limited[0], "html")).text


def test_a_need_that_nothing_meets_names_the_nearest_setting():
    simulated = machine([0.1], [0.05])
    simulated.need = Need(objective="generation", limits=(Limit(metric="generation", bound=500),))
    assert simulated.tune(60).winner is None
    assert "The nearest is --d0 1 --d1 1, which had a generation speed of 11" in report(simulated)


@pytest.mark.parametrize(
    ("verdicts", "allowed", "chosen", "said"),
    [
        (("equivalent", "worse"), False, 1, "--d0 1 leaves the quality as it is: KL"),
        (("unchecked", "worse"), False, 0, "Quality of --d0 2: worse"),
        (("worse", "worse"), True, 2, "--d0 2 may lose quality, as you allowed: KL divergence 0.04"),
    ],
)
def test_a_lossy_choice_needs_quality_or_consent(verdicts, allowed, chosen, said):
    simulated = lossy(verdicts, allow_loss=allowed)
    assert simulated.tune(80).winner.pick.point == (chosen, 1)
    assert said in report(simulated)


def test_wrong_output_does_not_win():
    simulated = machine([0.5], [-0.1])
    tuning = simulated.tune(60).tuning
    run = dataclasses.replace(simulated.run(), outputs={"c1": Output(cell="c1", **GARBAGE)})
    assert outcome_of(summarize(run), tuning).winner.pick.point == (0, 0)


@pytest.mark.parametrize(("objective", "chosen"), [("generation", 0), ("peak_vram", 1)])
def test_slower_requests_win_only_if_memory_was_asked_for(objective, chosen):
    simulated = machine([0.5], [-0.1])
    tuning = simulated.tune(60).tuning.model_copy(update={"need": Need(objective=objective)})
    late = {"ttft": 60_000, "peak_vram": 2000}
    measured = [
        m.model_copy(update={"sample": m.sample.with_metrics(late)}) if m.cell != "c0" else m
        for m in simulated.measurements
    ]
    run = dataclasses.replace(simulated.run(), measurements=tuple(measured))
    assert outcome_of(summarize(run), tuning).winner.pick.point[0] == chosen


def test_an_interrupted_search_claims_nothing_and_resumes_within_its_budget():
    simulated = machine([0.1], [0.05], [0, 0])
    trial = simulated.trial

    def interrupted(*args):
        if simulated.now == 20:
            raise KeyboardInterrupt
        return trial(*args)

    simulated.trial = interrupted
    with pytest.raises(KeyboardInterrupt):
        simulated.tune(80)
    content = json.loads(report(simulated, "json"))
    assert "--d0" in content["args"] and content["versus_baseline"] is None and not content["confirmed"]
    stored = Tuning.model_validate_json(simulated.saved.model_dump_json())
    simulated.trial, simulated.now = trial, 5000
    outcome = simulated.tune(80, stored)
    assert outcome.tuning.trials[:20] == stored.trials and simulated.now - 5000 <= 60
    assert outcome.winner.pick.point == (1, 1, 0)


def test_flags_that_clash_are_never_tried_together():
    flags = [("-fa", "off"), ("-ctv", "q8_0"), ("-b", "512"), ("-ub", "1024")]
    space = [Dimension(name=args[0], choices=(Choice(), Choice(args=args))) for args in flags]
    region = Region(Tuning(need=Need(), base=cell("a").settings, space=space, budget_seconds=1))
    assert [region.holds(point) for point in [(1, 1, 0, 0), (0, 0, 1, 1), (1, 0, 0, 1)]] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("tokens", [11, 101])
def test_a_request_counts_prompt_and_generation_however_soon_the_answer_ends(tokens):
    sample = Sample(
        tokens_per_second=100, prompt_tokens_per_second=1000, streams=(stream([50] + [10] * (tokens - 1)),)
    )
    found = values_of(sample, cell("a", generate=101, prompt=500).settings)
    assert found["request"] == pytest.approx(0.05 + 1 + 0.5)
