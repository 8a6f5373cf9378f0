import dataclasses

import numpy as np
import pytest
from scipy import stats

from forkctl.stats import intervals
from forkctl.stats.summary import summarize
from forkctl.stats.verdicts import gate, unsettled_cells
from scripts import simulate_verdicts as simulation
from tests.stats.runs import cell, measurement, noisy, run_of, run_with


def versus(run):
    return {c.cell.id: c.speed.versus for c in summarize(run).cells}


def test_one_comparison_is_the_paired_t_interval():
    base, other = [505, 485, 475, 490], [471.4, 477.4, 440.9, 462]
    found = versus(run_with({"base": base, "other": other}))
    expected = stats.ttest_rel(np.log(other), np.log(base)).confidence_interval(1 - intervals.ERROR_RATE)
    assert found["base"] is None
    assert [found["other"].low, found["other"].high] == pytest.approx(np.exp(expected))


def test_each_verdict_shows_through_drift():
    speeds = {"base": 100, "up": 105, "down": 95, "equal": 100, "barely": 100.6}
    found = versus(run_with(noisy(np.random.default_rng(0), speeds, 12, noise=0.001)))
    assert [found[name].verdict for name in list(speeds)[1:]] == ["faster", "slower", "same", "same"]
    assert found["up"].low < 1.05 < found["up"].high


def test_only_the_same_round_and_sitting_are_paired():
    measurements = [
        *(measurement("base", i, rate) for i, rate in enumerate([100, 200, 300, 400])),
        measurement("other", 0, 110),
        measurement("other", 1, 999, sitting="after a restart"),
        measurement("other", 2, None),
        measurement("other", 3, 440),
        measurement("other", 4, 999),
    ]
    found = versus(run_of([cell("base"), cell("other", "base")], measurements))["other"]
    assert found.pairs == pytest.approx([1.1, 1.1])


def test_one_pair_has_no_interval():
    found = versus(run_with({"base": [100], "other": [200]}))["other"]
    assert (found.ratio, found.low, found.high, found.verdict) == (pytest.approx(2), None, None, "undecided")


def test_more_comparisons_and_repeated_looks_widen_the_interval():
    rates = noisy(np.random.default_rng(1), dict.fromkeys("abcdef", 100), 12)
    two = {name: rates[name] for name in "ab"}
    once = versus(run_with(two))["b"]
    for wider in (run_with(rates), run_with(two, auto=True, rounds=60)):
        assert versus(wider)["b"].low < once.low < once.high < versus(wider)["b"].high


def test_a_wild_sibling_does_not_hide_a_clear_change():
    rates = noisy(np.random.default_rng(2), {"base": 100, "up": 110}, 6, noise=0.005)
    assert versus(run_with(rates | {"wild": [50, 200, 90, 30, 150, 100]}))["up"].verdict == "faster"


def test_an_outlier_among_many_rounds_does_not_hide_a_change():
    rates = noisy(np.random.default_rng(3), {"base": 100, "up": 103}, 20)
    rates["up"][7] *= 0.5
    assert versus(run_with(rates))["up"].verdict == "faster"


def test_prompt_speed_is_compared_by_itself():
    measurements = [
        measurement(name, i, 100 + i, sample={"prompt_tokens_per_second": prompt + i})
        for name, prompt in (("base", 1000), ("other", 800))
        for i in range(4)
    ]
    other = summarize(run_of([cell("base"), cell("other", "base")], measurements)).cells[1]
    assert (other.speed.versus.verdict, other.prompt_speed.versus.verdict) == ("same", "slower")


def test_the_gate_fails_only_what_is_shown_to_be_too_slow():
    rates = noisy(np.random.default_rng(4), {"base": 100, "bad": 80, "slight": 97}, 10, noise=0.003)
    rates["unclear"] = [rate * (0.5 if i % 2 else 1.3) for i, rate in enumerate(rates["base"])]
    summary = summarize(run_with(rates))
    assert [sentence.split()[0] for sentence in gate(summary, 5)] == ["CELL=bad"]
    assert [sentence.split()[0] for sentence in gate(summary, 0)] == ["CELL=bad", "CELL=slight"]
    assert gate(summary, 25) == []


def test_a_gate_with_no_interval_does_not_pass():
    assert "one round" in gate(summarize(run_with({"base": [100], "bad": [50]})), 5)[0]
    assert "nothing to judge" in gate(summarize(run_with({"base": [100, 100]})), 5)[0]


def test_auto_goes_on_until_a_cell_is_clear_of_the_gate():
    run = run_with({"base": [100] * 4, "slow": [89, 90, 91, 90]}, auto=True, rounds=60)
    assert unsettled_cells(run) == unsettled_cells(run, [("generation", 30), ("generation", 1)]) == set()
    assert unsettled_cells(run, [("generation", 9)]) == {"base", "slow"}


def run_auto(rates, cap=60, every=1):
    """As the scheduler does: measure what is unsettled, and ask again."""
    run = dataclasses.replace(run_with(rates, auto=True, rounds=cap), measurements=())
    for round in range(cap):
        if round % every == 0:
            wanted = unsettled_cells(run)
        if not wanted:
            break
        more = tuple(measurement(name, round, rates[name][round]) for name in wanted)
        run = dataclasses.replace(run, measurements=run.measurements + more)
    return {c.cell.id: c for c in summarize(run).cells}


def test_auto_stops_spending_on_settled_cells():
    cells = run_auto(noisy(np.random.default_rng(5), {"base": 100, "far": 50, "near": 102}, 60))
    rounds = {name: len(found.measurements) for name, found in cells.items()}
    assert rounds["far"] == 4 < rounds["near"] == rounds["base"] < 60
    assert [cells[name].speed.versus.verdict for name in ("far", "near")] == ["slower", "faster"]


def test_auto_settles_when_it_is_asked_only_between_its_looks():
    cells = run_auto(noisy(np.random.default_rng(5), {"base": 100, "far": 50}, 60), every=5)
    assert len(cells["far"].measurements) == 5


@pytest.mark.parametrize(
    ("rates", "rounds"),
    [
        ({"base": [100] * 60, "broken": [None] * 60}, {"base": 4, "broken": 2}),
        ({"base": [None] * 60, "orphan": [100] * 60}, {"base": 2, "orphan": 4}),
        ({"alone": [100] * 60}, {"alone": 4}),
        ({"base": [100] * 60, "once": [None] + [50] * 59}, {"base": 5, "once": 5}),
    ],
)
def test_auto_ends_where_no_verdict_can_come(rates, rounds):
    assert {name: len(found.measurements) for name, found in run_auto(rates).items()} == rounds


def test_auto_never_asks_for_a_skipped_cell():
    assert unsettled_cells(run_of([cell("base"), cell("no", "base", skipped="why")], auto=True)) == {"base"}


@pytest.mark.parametrize("seed", range(4))
def test_the_simulation_decides_as_the_product_does(seed):
    logs = simulation.log_speeds(np.random.default_rng(seed), simulation.WORLDS["outliers"], 1, 1, 5, 25)
    logs += np.log([1, 1, 1.03, 0.93, 1.3])[:, None]
    rates = {str(i): np.exp(row).tolist() for i, row in enumerate(logs[0, 0])}
    verdicts, used = simulation.decide(logs, auto=True)
    compared = [found.speed.versus for found in list(run_auto(rates, cap=25).values())[1:]]
    assert [(c.verdict, len(c.pairs)) for c in compared] == list(zip(verdicts.flat, used.flat, strict=True))
    fixed = list(versus(run_with(rates)).values())[1:]
    assert [found.verdict for found in fixed] == list(simulation.decide(logs, auto=False)[0].flat)


@pytest.mark.slow
@pytest.mark.parametrize("world", simulation.WORLDS)
def test_at_most_5_percent_of_runs_of_identical_cells_raise_an_alarm(world):
    rng = np.random.default_rng(0)
    for workloads, cells, rounds, runs in (
        (1, 2, 6, 30000),
        (2, 6, 4, 20000),
        (2, 6, 14, 10000),
        (2, 4, None, 6000),
    ):
        assert simulation.false_alarms(rng, simulation.WORLDS[world], runs, workloads, cells, rounds) <= 0.05


def test_borrowing_finds_more_with_few_rounds(monkeypatch):
    def power():
        return simulation.detection(np.random.default_rng(0), simulation.World(), 2000, 2, 6, 5, 0.05)[
            0
        ].mean()

    borrowed = power()
    monkeypatch.setattr(intervals, "BORROW_BELOW", 0)
    assert borrowed > 1.4 * power()
