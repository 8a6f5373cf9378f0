"""Rounds of speculation that are queued as a whole, on kept graphs: they give what upstream's rounds give."""

import re
import time

import httpx
import pytest

from tests.patches import drafting_models
from tests.patches.serving import DRAFTS, Talk, accepted, chat_prompt, fast_paths, text_of
from tests.real import REAL_WEIGHTS, real_weights, serve

pytestmark = pytest.mark.slow

OFF = {"LLAMA_CHAIN_DRAFTS": "0", "LLAMA_KEEP_GRAPHS": "0"}
QUEUED = "the verification is queued behind the drafts"
BUILT = "building a graph"
ASK = {"prompt": [400, 500, 600], "n_predict": 60, "n_probs": 2, "temperature": 0.3}


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """For each way of drafting, the target and its flags."""
    folder = tmp_path_factory.mktemp("drafting")

    def model(name, layers, loudness):
        return drafting_models.write(folder / f"{name}-{layers}.gguf", name, layers, loudness)

    hybrid, dense = model("qwen35-9b", 2, 10), model("qwen3-8b", 2, 10)
    simple = ("--spec-type", "draft-simple", "--spec-draft-model")
    return {
        "mtp": (hybrid, "--spec-type", "draft-mtp"),
        "mtp with experts": (model("qwen36-35b-a3b", 2, 10), "--spec-type", "draft-mtp"),
        "a draft model": (dense, *simple, model("qwen3-8b", 1, 14)),
        "a recurrent draft model": (hybrid, *simple, model("qwen35-9b", 3, 14)),
    }


@pytest.fixture
def held(builds, drafters, cuda_device, tmp_path):
    """Holds a conversation with a drafter, or a model and its flags. Returns the answers and the debug log."""

    def hold(conversation, env, drafter, *args):
        model, *flags = drafters.get(drafter, drafter)
        flags += ["-c", 1024, "-lv", 5, "--device", "CUDA0", "-ngl", 99, "--slot-save-path", tmp_path, *args]
        with serve(builds[0], model, tmp_path, *flags, env=cuda_device | env) as (_, server):
            talk = Talk(server)
            return conversation(talk), talk.debug_log()

    return hold


@pytest.fixture
def compared(held):
    """The same, once the answers have been found the same as upstream's rounds give, down to the counts of drafts."""

    def compare(conversation, drafter, *args):
        answers, log = held(conversation, {}, drafter, *args)
        assert answers == held(conversation, OFF, drafter, *args)[0]
        return answers, log

    return compare


def one_answer(talk):
    return talk.all(**ASK)


def stops_a_grammar_and_several_slots(talk):
    whole = talk.all(**ASK | {"n_predict": 150})
    return {
        "whole": whole,
        "stopped": [
            talk.all(**ASK, stop=[text_of(whole[:end])], cache_prompt=False) for end in range(20, 24)
        ],
        "continued": talk.all(
            **ASK | {"prompt": [*ASK["prompt"], *(event["tokens"][0] for event in whole[:30])]}
        ),
        "greedy": talk.all(**ASK | {"temperature": 0}),
        "grammar": talk.all(**ASK, grammar="root ::= [ a-m]+", ignore_eos=False),
        "several": talk.at_once([[700], [800, 801], [900] * 40], **{"n_predict": 50, "n_probs": 2}),
    }


@pytest.mark.parametrize(
    ("drafter", "args"),
    [
        ("mtp", ()),
        ("mtp", ("-np", 3, "--spec-draft-n-max", 7)),
        ("mtp with experts", ("-np", 2)),
        ("a draft model", ()),
        ("a recurrent draft model", ()),
    ],
    ids=["mtp", "a cache each and long drafts", "experts", "a draft model", "a recurrent draft model"],
)
def test_the_answers_are_the_same_down_to_the_probabilities(compared, drafter, args):
    answers, log = compared(stops_a_grammar_and_several_slots, drafter, *args)
    assert {0, 1, 2, 3} <= set(accepted(log))
    assert [events[-1]["stop_type"] for events in answers["stopped"]] == ["word"] * 4
    assert re.fullmatch("[ a-m]+", text_of(answers["grammar"]))
    assert log.count(QUEUED) > 80


@pytest.fixture
def real_pair(real_model):
    if not REAL_WEIGHTS.startswith("hf:"):
        pytest.skip("TEST_REAL_WEIGHTS names no larger model to draft for")
    target = real_weights("hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    return target, "--spec-type", "draft-simple", "--spec-draft-model", real_model


@pytest.mark.parametrize("drafter", ["mtp", "a draft model", "SmolLM2"])
def test_greedy_text_is_that_without_drafts_until_two_tokens_all_but_tie(held, drafters, request, drafter):
    ask = {"prompt": ASK["prompt"], "n_predict": 150, "temperature": 0}
    if drafter == "SmolLM2":
        ask |= {"prompt": chat_prompt("Explain why the sky is blue."), "n_predict": 60}
    flags = drafters.get(drafter) or request.getfixturevalue("real_pair")

    plain, _ = held(lambda talk: talk.all(**ask, n_probs=2), {}, flags[:1])
    drafted, log = held(lambda talk: talk.all(**ask), {}, flags)
    assert QUEUED in log and {0, 1, 2, 3} <= set(accepted(log))
    for ours, theirs in zip(drafted, plain, strict=True):
        if ours["tokens"] != theirs["tokens"]:
            best, second = theirs["completion_probabilities"][0]["top_logprobs"]
            assert ours["tokens"] == [second["id"]] and best["logprob"] - second["logprob"] < 0.3
            break


def test_more_slots_than_one_launch_picks_tokens_for(compared):
    def conversation(talk):
        return talk.at_once([[700 + index] for index in range(10)], n_predict=20, n_probs=2)

    assert QUEUED in compared(conversation, "mtp", "-np", 10)[1]


def test_a_catch_up_has_room_for_the_inputs_that_it_does_not_read(compared):
    """The second has no more tokens than the first, but a list of cells for each of three sequences."""

    def conversation(talk):
        talk.all(prompt=[400] * 12, n_predict=1)
        return talk.at_once([[700] * 4, [800] * 4, [900] * 4], n_predict=8)

    compared(conversation, "mtp", "--ctx-checkpoints", 0)


def test_n_grams_draft_where_they_can_and_the_model_elsewhere(compared):
    def conversation(talk):
        return [talk.all(**ASK | {"temperature": 0}, cache_prompt=False) for _ in range(2)]

    _, log = compared(conversation, "mtp", *DRAFTS)
    assert "called impl ngram-mod" in log and "called impl draft-mtp" in log


def test_a_sampler_on_the_device_makes_the_verification_wait_for_the_tokens(compared):
    def conversation(talk):
        return talk.all(**ASK | {"n_probs": 0}), talk.all(**ASK | {"n_probs": 0}, backend_sampling=True)

    (_, sampled), log = compared(conversation, "mtp", "-np", 1)
    assert sampled[-1]["draft_n_accepted"] > 0
    assert 0 < log.count(QUEUED) < len(accepted(log))


def test_a_context_shift(compared):
    def conversation(talk):
        return talk.all(**ASK | {"n_predict": 400, "n_discard": 30})

    events, log = compared(conversation, "a draft model", "-np", 4, "--context-shift")
    assert events[-1]["truncated"] and QUEUED in log.partition("slot context shift")[2]


@pytest.mark.parametrize("drafter", ["mtp", "a draft model"])
def test_a_restored_slot_goes_on_as_it_would_have(compared, drafter):
    def conversation(talk):
        def slot(action):
            url = f"{talk.url}/slots/0?action={action}"
            httpx.post(url, json={"filename": "slot"}, trust_env=False).raise_for_status()

        first = talk.all(**ASK, id_slot=0)
        more = ASK | {
            "prompt": [*ASK["prompt"], *(token for event in first for token in event["tokens"]), 700]
        }
        slot("save")
        direct = talk.all(**more, id_slot=0)
        talk.all(**ASK | {"prompt": [900]}, id_slot=0)
        slot("restore")
        return direct, talk.all(**more, id_slot=0)

    (direct, restored), _ = compared(conversation, drafter, "-np", 1, "--cache-ram", 0)
    assert restored == direct and direct[-1]["cache_n"] > 50


@pytest.mark.parametrize("drafter", ["mtp", "a draft model"])
def test_a_client_that_hangs_up_leaves_no_trace(held, drafter):
    def conversation(talk):
        before = talk.all(**ASK, cache_prompt=False)
        events = talk.events(**ASK | {"prompt": [900], "n_predict": 900})
        for _ in range(10):
            next(events)
        events.close()
        while any(talk.busy()):
            time.sleep(0.01)
        return text_of(before), text_of(talk.all(**ASK, cache_prompt=False))

    (before, after), _ = held(conversation, {}, drafter, "-np", 1)
    assert after == before


@pytest.mark.parametrize("args", [(), ("--spec-draft-p-min", 0.3)], ids=["chained", "drafts of any length"])
def test_a_round_builds_no_graph_once_each_shape_has_come_up(compared, args):
    _, log = compared(lambda talk: talk.all(**ASK | {"n_predict": 900}), "mtp", *args)
    assert len(accepted(log)) > 150
    assert 0 < log.count(BUILT) <= 14


@pytest.mark.parametrize(
    ("env", "args", "path", "reason"),
    [
        (OFF, (), "chain-drafts", "LLAMA_CHAIN_DRAFTS=0"),
        (OFF, (), "keep-graphs", "LLAMA_KEEP_GRAPHS=0"),
        ({}, ("--spec-draft-p-min", 0.3), "chain-drafts", "--spec-draft-p-min is set"),
        ({}, ("--spec-draft-sampling", "probabilistic"), "chain-drafts", "drafts are sampled"),
        ({}, ("--device", "none"), "chain-drafts", "the model does not run on a CUDA device"),
        ({}, ("-ngl", 3), "chain-verification", "the host does more for a step than look up the token"),
    ],
)
def test_what_does_not_fit_is_declined_with_its_reason(held, env, args, path, reason):
    events, log = held(one_answer, env, "mtp", *args)
    assert (path, f"off ({reason})") in fast_paths(log)
    assert events[-1]["draft_n_accepted"] > 0 and QUEUED not in log
