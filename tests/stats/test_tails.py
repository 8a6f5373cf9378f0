import pytest

from forkctl.runs import served
from forkctl.runs.served import Served
from forkctl.stats.summary import summarize
from tests.stats.runs import cell, measurement, run_of


def requests(*waits):
    """None is a request that failed."""
    return tuple(
        Served(sent=0, metrics={"ttft": wait, "request": wait / 100}) if wait else Served(sent=0, failed=True)
        for wait in waits
    )


def summary(rounds, **waits):
    cells = [cell(name, None if name == "a" else "a") for name in waits]
    found = [
        measurement(name, round, 100, sample={"requests": requests(*own)})
        for name, own in waits.items()
        for round in range(rounds)
    ]
    return summarize(run_of(cells, found, rounds=rounds))


def test_a_percentile_needs_twenty_requests():
    assert served.tails(requests(*range(1, 20))) == {}
    assert served.tails(requests(*range(1, 41))) == {"ttft_p95": 38, "request_p95": 0.38}
    assert "ttft_p95" not in summary(4, a=[1, 2, 3, 4]).cells[0].metrics


def test_a_failed_request_counts_as_endless():
    assert served.tails(requests(*range(1, 20), None))["ttft_p95"] == 19
    assert served.tails(requests(*range(1, 19), None, None)) == {}
    assert served.summed_up(requests(1, 2, 3, None, None))["ttft"] == 3


def test_rounds_with_few_requests_are_pooled_and_still_get_a_verdict():
    tail = summary(7, a=10 * [100], b=8 * [10] + 2 * [3000]).cells[1].metrics["ttft_p95"]
    assert (tail.value, len(tail.samples), tail.verdict) == (3000, 3, "worse")
    assert tail.versus.ratio == pytest.approx(30)
