"""Steps that run ahead of n-gram drafts: when they are used, and that the others leave no trace."""

import re
import subprocess

import pytest

from tests.patches.serving import DRAFTS, FORCED, LONG, PLACEMENT, Talk, accepted, in_turn, text_of
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = FORCED | {"LLAMA_SERVER_DRAFT_AHEAD": "0"}
USED = "using the foreseen step"


def slips_stops_and_two_slots(talk):
    options = in_turn(5, slip=-170) | {"n_probs": 2}
    whole = talk.all(**options)
    stopped = [talk.all(**options, stop=[text_of(whole[:end])], cache_prompt=False) for end in range(60, 64)]
    del options["prompt"]
    return whole, stopped, talk.at_once([[500, 501], [600, 601]], **options | {"n_predict": 150})


@pytest.fixture
def held(builds, tiny_model, tmp_path):
    """Holds a conversation with the fork, and returns the answers with the server's debug log."""

    def hold(conversation, env, *args, model=tiny_model):
        args = ("-c", 1024, "-lv", 5, *PLACEMENT, *DRAFTS, *args)
        with serve(builds[0], model, tmp_path, *args, env=env) as (_, server):
            talk = Talk(server)
            return conversation(talk), talk.debug_log()

    return hold


@pytest.mark.parametrize("launch", "01")
@pytest.mark.parametrize(
    "args",
    [(), ("-np", 2), LONG],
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


def laps_of_a_window(talk):
    options = in_turn(5, slip=-170) | {"n_probs": 2, "n_predict": 900}
    whole = talk.all(**options)
    stopped = talk.all(**options, stop=[text_of(whole[380:440])], cache_prompt=False)
    more = [*options["prompt"], *(token for event in stopped for token in event["tokens"])]
    return whole, stopped, talk.all(**options | {"prompt": more, "n_predict": 100})


@pytest.fixture
def lapped(held, cuda_device):
    """The log of laps through a window's cache, once their answers have been found the same as without draft-ahead."""

    def compare(model, *args):
        args = ("--device", "CUDA0", "-ngl", 99, *args)
        answers, log = held(laps_of_a_window, cuda_device | FORCED, *args, model=model)
        assert answers == held(laps_of_a_window, cuda_device | OFF, *args, model=model)[0]
        assert answers[1][-1]["stop_type"] == "word"
        assert log.count("step was foreseen = 0") > 10
        return log

    return compare


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("gemma3-4b", ("-np", 1)),
        ("gemma3-4b", ("-np", 2, "-c", 2048, "-ctk", "q8_0", "-ctv", "q8_0", *LONG)),
        ("gpt-oss-20b", ("-np", 2, "-kvu")),
    ],
    ids=["one slot", "a quantised cache each", "a shared cache"],
)
def test_a_window_that_wraps(lapped, shrunk, name, args):
    log = lapped(shrunk(name), "-ub", 32, *args)
    assert {0, 1, 2, 3} <= set(accepted(log)) and log.count(USED) > 20


@pytest.mark.parametrize("flash", ["on", "off"])
def test_a_wasted_step_gives_back_the_cells_that_a_rejection_needs(lapped, shrunk, flash):
    """The cache of 256 cells has room for the window and one batch of drafts, but not for two."""
    model = shrunk("gemma4-26b-a4b", small={"attention.sliding_window": 244})
    log = lapped(model, "-np", 1, "-ub", 12, "-fa", flash, *LONG)
    # transposed values are not put aside, so once the cache is full their steps are only prepared
    assert (log.count(USED) == log.count("step was foreseen = 1")) == (flash == "on")


def test_a_batch_that_is_split_is_declined_before_it_evicts_anything(held, shrunk):
    args = ("-np", 2, "-kvu", "-ub", 8, *LONG)
    model = shrunk("gemma4-26b-a4b", small={"attention.sliding_window": 244})
    answers, log = held(laps_of_a_window, FORCED, *args, model=model)
    assert answers == held(laps_of_a_window, OFF, *args, model=model)[0]
    assert "step after drafts prepared = 0" in log and USED not in log


def test_two_windows_and_a_context_shift(held, shrunk):
    def conversation(talk):
        options = in_turn(5, slip=-200) | {"n_predict": 700, "n_discard": 30, "n_probs": 2}
        del options["prompt"]
        return talk.at_once([[500, 501], [600, 601]], **options)

    args = ("-np", 2, "--swa-full", "--context-shift")  # upstream shifts no smaller cache
    answers, log = held(conversation, FORCED, *args, model=shrunk("gemma3-4b"))
    assert answers == held(conversation, OFF, *args, model=shrunk("gemma3-4b"))[0]
    assert answers[0][-1]["truncated"] and USED in log.partition("slot context shift")[2]
