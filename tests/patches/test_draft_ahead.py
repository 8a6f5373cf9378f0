"""Steps that run ahead of n-gram drafts: when they are used, and that the others leave no trace."""

import re
import subprocess

import pytest

from tests.patches.serving import DRAFTS, FORCED, PLACEMENT, Talk, fast_paths, text_of
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = FORCED | {"LLAMA_SERVER_DRAFT_AHEAD": "0"}
USED = "using the foreseen step"


def in_turn(period, slip=-1000):
    """Makes any model repeat `period` tokens in turn. With a `slip` of -170, another comes in 3% of the places."""
    bias = [[400 + index, 5000] for index in range(period)] + [[399, 5000 + slip]]
    options = {"logit_bias": bias, "presence_penalty": 3000, "repeat_last_n": period - 1}
    return options | {"temperature": 50, "top_p": 1, "min_p": 0, "n_predict": 300, "prompt": [300, 301]}


def slips_stops_and_two_slots(talk):
    options = in_turn(5, slip=-170) | {"n_probs": 2}
    whole = talk.all(**options)
    stopped = [talk.all(**options, stop=[text_of(whole[:end])], cache_prompt=False) for end in range(60, 64)]
    del options["prompt"]
    return whole, stopped, talk.at_once([[500, 501], [600, 601]], **options | {"n_predict": 150})


@pytest.fixture
def held(builds, tiny_model, tmp_path):
    """Holds a conversation with the fork, and returns the answers with the server's debug log."""

    def hold(conversation, env, *args):
        args = ("-c", 1024, "-lv", 5, *PLACEMENT, *DRAFTS, *args)
        with serve(builds[0], tiny_model, tmp_path, *args, env=env) as (_, server):
            talk = Talk(server)
            return conversation(talk), talk.debug_log()

    return hold


@pytest.mark.parametrize("launch", "01")
@pytest.mark.parametrize(
    "args",
    [(), ("-np", 2), ("--spec-ngram-mod-n-min", 11, "--spec-ngram-mod-n-max", 11)],
    ids=["one cache", "a cache each", "long drafts"],
)
def test_the_answers_are_the_same_down_to_the_probabilities(held, launch, args):
    answers, log = held(slips_stops_and_two_slots, FORCED | {"LLAMA_SERVER_RUN_AHEAD": launch}, *args)
    assert answers == held(slips_stops_and_two_slots, OFF, *args)[0]
    assert [events[-1]["stop_type"] for events in answers[1]] == ["word"] * 4
    outcomes = re.findall(rf"prepared = 1, launch = {launch}.*?step was foreseen = (\d)", log, re.DOTALL)
    assert outcomes.count("1") > 5 and outcomes.count("0") > 2
    assert log.count(USED) == outcomes.count("1") * int(launch)


def test_a_context_shift_among_drafts(held):
    def conversation(talk):
        return talk.all(**in_turn(5, slip=-200) | {"n_predict": 700, "n_discard": 30, "n_probs": 2})

    args = ("-np", 2, "--context-shift")
    events, log = held(conversation, FORCED, *args)
    assert events == held(conversation, OFF, *args)[0]
    assert events[-1]["truncated"] and log.partition("slot context shift")[2].count(USED) > 0


@pytest.mark.parametrize("period", [1, 3, 4, 7])
def test_a_text_that_repeats_is_foreseen_and_its_end_wastes_no_step(held, period):
    _, log = held(lambda talk: talk.all(**in_turn(period) | {"n_predict": 200}), FORCED)
    assert log.count(USED) > 35
    assert "step was foreseen = 0" not in log


@pytest.mark.parametrize(
    ("step", "accepting", "rejecting", "pattern", "launched"),
    [
        (2200, 450, 200, "1111111110", True),
        (2200, 450, 200, "110", False),
        (8000, 4000, 200, "1110", True),
        (2000, 8000, 200, "10000", False),  # a step cannot save more than its own time
        (700, 450, 450, "0", False),
        (20_000, 4000, 200, "1", False),
    ],
)
def test_steps_are_launched_only_while_that_pays(
    compile_harness, step, accepting, rejecting, pattern, launched
):
    command = [compile_harness("draft_balance_harness"), *map(str, (step, accepting, rejecting, pattern))]
    assert int(subprocess.check_output(command)) == pytest.approx(100 * launched, abs=2)


@pytest.mark.parametrize(
    ("model", "reason"), [("sliding_model", "a sliding window"), ("recurrent_model", "a recurrent state")]
)
def test_the_log_says_which_caches_are_left_out(builds, request, tmp_path, model, reason):
    path = request.getfixturevalue(model)
    with serve(builds[0], path, tmp_path, "-c", 512, *PLACEMENT, env=FORCED) as (_, server):
        assert dict(fast_paths(server.log))["draft-ahead"].startswith(f"off ({reason}")
