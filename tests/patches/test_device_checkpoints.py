"""Drafts on a recurrent state, whose checkpoints stay on the device: they give what the host's checkpoints give."""

import re
import time

import httpx
import pytest

from tests.patches.serving import DRAFTS, FORCED, GPU_BUILDS, LONG, Talk, fast_paths, in_turn, text_of
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = {"LLAMA_DEVICE_CHECKPOINTS": "0", "LLAMA_SERVER_PREPARE": "0"}
ASK = in_turn(5, slip=-170) | {"n_probs": 2}
ON_HOST = "created speculative checkpoint"
COPIED, TAKEN_OVER, PUT_BACK = " copied\n", " taken over\n", " put back\n"
USED = "using the foreseen step"


@pytest.fixture
def held(builds, shrunk, cuda_device, tmp_path):
    """Holds a conversation with the fork, and returns the answers with the server's debug log."""

    def hold(conversation, env, *args, model=None):
        flags = ("-c", 1024, "-lv", 5, "--device", "CUDA0", "-ngl", 99, "--slot-save-path", tmp_path)
        model, env = model or shrunk("qwen35-9b", 4), cuda_device | FORCED | {"LLAMA_TRACE": "1"} | env
        with serve(builds[0], model, tmp_path, *flags, *DRAFTS, *args, env=env) as (_, server):
            talk = Talk(server)
            return conversation(talk), talk.debug_log()

    return hold


@pytest.fixture
def compared(held):
    """The same, once the answers have been found the same as through the host, down to the probabilities."""

    def compare(conversation, env, *args, model=None):
        answers, log = held(conversation, env, *args, model=model)
        assert answers == held(conversation, OFF, *args, model=model)[0]
        return answers, log

    return compare


def rejected_at(log):
    return {int(count) for count in re.findall(r"accepted +(\d+)/ *\d+ draft tokens \(restore", log)}


def one_answer(talk):
    return talk.all(**ASK)


def slips_and_stops(talk):
    whole = talk.all(**ASK | {"n_predict": 500})
    stopped = [talk.all(**ASK, stop=[text_of(whole[:end])], cache_prompt=False) for end in range(60, 64)]
    return whole, stopped


def three_slots(talk):
    options = {key: value for key, value in ASK.items() if key != "prompt"} | {"n_predict": 150}
    return talk.at_once([[500, 501], [600, 601], [700]], **options)


@pytest.mark.parametrize("launch", "01")
def test_rejection_at_each_position_and_stop_strings(compared, launch):
    (_, stopped), log = compared(slips_and_stops, {"LLAMA_SERVER_RUN_AHEAD": launch})
    assert [events[-1]["stop_type"] for events in stopped] == ["word"] * 4
    assert rejected_at(log) == {0, 1, 2} and ON_HOST not in log
    assert log.count("step was foreseen = 1") > 30
    assert (log.count(USED) > 30, log.count(TAKEN_OVER) > 30) == (launch == "1",) * 2


@pytest.mark.parametrize("name", ["nemotron-30b-a3b", "qwen38-flash-next"])
def test_other_kinds_of_state_and_long_drafts(compared, shrunk, name):
    _, log = compared(one_answer, {}, *LONG, model=shrunk(name, 4))
    assert PUT_BACK in log and ON_HOST not in log


@pytest.mark.parametrize(("rooms", "args"), [(3, ()), (1, ()), (2, ("-np", 3))])
def test_slots_that_find_no_room_go_through_the_host(compared, rooms, args):
    _, log = compared(three_slots, {"LLAMA_DEVICE_CHECKPOINTS": str(rooms)}, *args)
    assert PUT_BACK in log and (ON_HOST in log) == (rooms < 3)


def test_a_state_that_is_partly_on_the_host(compared):
    _, log = compared(one_answer, {}, "-ngl", 4)
    assert "CPU RS buffer" in log and "CUDA0 RS buffer" in log
    assert PUT_BACK in log and ON_HOST not in log


def test_drafts_that_are_longer_than_the_snapshots_of_an_mtp_block(compared):
    _, log = compared(one_answer, {}, "--spec-type", "draft-mtp", *LONG)
    assert "called impl draft-mtp" in log and PUT_BACK in log and ON_HOST not in log


def test_a_context_shift(compared, recurrent_model):
    def conversation(talk):
        return talk.all(**ASK | {"n_predict": 700, "n_discard": 30})

    events, log = compared(conversation, {}, "-np", 2, "--context-shift", model=recurrent_model)
    after = log.partition("slot context shift")[2]
    assert events[-1]["truncated"] and USED in after and PUT_BACK in after


def test_a_slot_that_is_saved_over_a_wasted_step_goes_on_as_it_would_have(compared):
    def conversation(talk):
        def slot(action):
            url = f"{talk.url}/slots/0?action={action}"
            httpx.post(url, json={"filename": "slot"}, trust_env=False).raise_for_status()

        steady = in_turn(5) | {"n_probs": 2, "n_predict": 70}
        whole = talk.all(**steady)
        tokens = [*steady["prompt"], *(token for event in whole for token in event["tokens"])]
        answers = []
        for end in range(40, 44):
            talk.all(**steady, stop=[text_of(whole[:end])], cache_prompt=False)
            slot("save")
            talk.all(**ASK | {"prompt": [900], "n_predict": 40})
            slot("restore")
            answers.append(talk.all(**steady | {"prompt": tokens, "n_predict": 20}))
        return answers

    answers, log = compared(conversation, {}, "-np", 1, "--cache-ram", 0)
    assert all(events[-1]["cache_n"] > 35 for events in answers) and USED in log


def test_a_client_that_hangs_up_leaves_its_room_to_the_next(held):
    def conversation(talk):
        before = talk.all(**ASK, id_slot=0, cache_prompt=False)
        events = talk.events(**ASK | {"n_predict": 480}, id_slot=1)
        for _ in range(40):
            next(events)
        events.close()
        while any(talk.busy()):
            time.sleep(0.01)
        return text_of(before), text_of(talk.all(**ASK, id_slot=0, cache_prompt=False))

    (before, after), log = held(conversation, {"LLAMA_DEVICE_CHECKPOINTS": "1"}, "-np", 2)
    assert after == before and ON_HOST not in log


def test_the_log_says_what_is_off_without_it(held):
    said = dict(fast_paths(held(lambda _: None, {"LLAMA_DEVICE_CHECKPOINTS": "0"})[1]))
    assert said["device-checkpoints"] == "off (LLAMA_DEVICE_CHECKPOINTS=0)"
    assert said["draft-ahead"] == "off (a recurrent state needs device-checkpoints)"


@pytest.mark.skipif(bool(GPU_BUILDS), reason="needs a device whose free memory can be set")
@pytest.mark.parametrize(
    ("free", "said"), [(1 << 20, "off (too little of the GPU's memory is free)"), (2 << 20, "on")]
)
def test_checkpoints_take_at_most_a_quarter_of_what_is_free(held, free, said):
    """A state takes 0.4 MiB."""
    _, log = held(lambda _: None, {"LAZY_DEVICE_FREE": str(free)}, "--fit", "off")
    assert dict(fast_paths(log))["device-checkpoints"] == said


def test_no_memory_is_taken_where_snapshots_take_every_draft_back(held):
    assert "device-checkpoints" not in held(lambda _: None, {}, "--spec-type", "draft-mtp")[1]
