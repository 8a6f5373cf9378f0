import pytest

from forkctl.runs.record import Output
from forkctl.stats.outputs import judge

PATH = tuple(range(100, 132))


def output(tokens=PATH, path=None, gap=0.1, top=-1.0):
    """At every step, token 7 is second by `gap`."""
    steps = tuple(
        {8: top - 5} if token is None else {token: top} | {7: top - gap} for token in path or tokens
    )
    return Output(cell="x", tokens=tokens, candidates=steps)


def departing(token, then=tuple(range(200, 226))):
    return (*PATH[:5], token, *then)


def status(own, base, synthetic=False):
    return judge(own, base, is_baseline=False, synthetic=synthetic).status


@pytest.mark.parametrize(
    ("own", "base", "expected"),
    [
        (output(), output(), "identical"),
        (output(top=-1.3), output(), "identical"),
        (output(top=-4.0), output(), "differs"),
        (output(departing(7)), output(gap=0.3), "rounding"),
        (output(departing(7), PATH), output(gap=3), "differs"),
        (output(departing(9)), output(), "differs"),
        (output(PATH[:10]), output(), "differs"),
        (output((5,) * 32), output(), "garbage"),
        (output((5, 6) * 16), output((5, 6) * 16), "identical"),
        (Output(cell="x", tokens=PATH, candidates=({100: None},)), output(), "garbage"),
        (Output(cell="x"), output(), "garbage"),
        (Output(cell="x", unchecked="no server"), output(), "unchecked"),
        (None, output(), "unchecked"),
        (output(), None, "unchecked"),
        (Output(cell="x", tokens=departing(9)), Output(cell="y", tokens=PATH), "unchecked"),
    ],
)
def test_judgement(own, base, expected):
    assert status(own, base) == expected


def test_a_broken_fast_path_is_caught_although_the_probabilities_agree():
    check = judge(output(departing(9), PATH), output(), is_baseline=False, synthetic=False)
    assert check.flagged
    assert "at token 6" in check.detail


def test_probabilities_from_another_path_prove_nothing():
    wandering = (100, 9, *range(300, 330))
    assert status(output(departing(7), wandering), output(PATH, wandering, gap=3)) == "unchecked"
    assert status(output(departing(7), PATH), output(PATH, wandering, gap=3)) == "rounding"


def test_only_random_weights_may_loop_after_a_fair_departure():
    looping = output(departing(7, (5,) * 26))
    assert status(looping, output(), synthetic=True) == "rounding"
    assert status(looping, output()) == "garbage"
    assert status(output((5,) * 32), output(), synthetic=True) == "garbage"


def test_a_baseline_can_be_garbage_and_then_judges_nobody():
    broken = Output(cell="x", tokens=PATH, candidates=({100: None},))
    assert judge(broken, broken, is_baseline=True, synthetic=False).flagged
    assert status(output(), broken) == "unchecked"
