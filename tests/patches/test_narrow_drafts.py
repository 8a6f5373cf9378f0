"""Drafts from a part of the output matrix: they seldom differ from those of the whole, and change no answer."""

import re

import pytest

from tests.patches import drafting_models
from tests.patches.serving import GPU_BUILDS, Talk, accepted, chat_prompt, fast_paths, text_of
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = {"LLAMA_NARROW_DRAFTS": "0"}
MTP = ("--spec-type", "draft-mtp")
ASK = {"prompt": [40_400, 40_501], "n_predict": 40, "temperature": 0, "cache_prompt": False, "id_slot": 0}
QUESTIONS = (
    "Explain in detail why the Roman Empire fell.",
    "Write a Python class for an LRU cache, with tests.",
    "Écris en français une histoire sur un chat.",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its shortlists say nothing of later tokens, so a narrow draft is right only by chance or by repetition."""
    path = tmp_path_factory.mktemp("narrow") / "model.gguf"
    return drafting_models.write(path, "qwen35-9b", 2, 1000, vocabulary=98_304)


@pytest.fixture
def held(builds, cuda_device, tmp_path):
    def hold(conversation, env, model, *args):
        args = ("-c", 2048, "-lv", 5, "--device", "CUDA0", "-ngl", 99, *args)
        with serve(builds[0], model, tmp_path, *args, env=cuda_device | env) as (_, server):
            talk = Talk(server)
            return conversation(talk), talk.debug_log()

    return hold


def uses(log):
    return "".join(re.findall(r"llama_narrow_head: in use = (\d)", log))


def told(prompt, events):
    """The prompt after the answer that it got, so that it holds every token that is to be drafted."""
    return [*(token for event in events for token in event["tokens"]), *prompt]


def test_the_whole_matrix_takes_over_while_the_rows_keep_missing(held, model):
    ask = ASK | {"n_predict": 160}

    def conversation(talk):
        first = talk.all(**ask)
        talk.all(**ASK, n_probs=2)  # which pauses the shortlists
        return first, talk.all(**ask)

    (first, again), log = held(conversation, {}, model, *MTP)
    whole, _ = held(lambda talk: talk.all(**ask), OFF, model, *MTP)
    assert uses(log) == "10" * 3
    assert again == first and text_of(first) == text_of(whole)
    assert first[-1]["draft_n_accepted"] > 0.9 * whole[-1]["draft_n_accepted"]


def test_the_rows_return_once_they_have_learnt_the_text(held, model):
    few = {
        "logit_bias": [[50_000 + index, 1000] for index in range(4)],
        "temperature": 100,
        "n_predict": 200,
    }
    _, log = held(lambda talk: talk.all(**ASK | few), {}, model, *MTP)
    assert uses(log) == "101"


def test_a_round_in_which_every_place_misses_counts_once(held, model):
    """The prompt lacks only the first token to be drafted, so the rest of that round follows a wrong one."""
    prompt = told(ASK["prompt"], held(lambda talk: talk.all(**ASK), OFF, model, *MTP)[0])
    del prompt[1]
    _, log = held(lambda talk: talk.all(**ASK | {"prompt": prompt}), {}, model, *MTP)
    assert accepted(log)[0] == 0 and uses(log) == "1"


def test_forced_acceptance_keeps_the_rows_and_pays_for_refilling_them(held, model):
    forced = ("--spec-draft-n-max", 3, "--spec-synth-len", 3)
    _, log = held(lambda talk: talk.all(**ASK | {"n_predict": 240}), {}, model, *MTP, *forced)
    assert uses(log) == "1" and 3 <= log.count("llama_narrow_head: refilled") <= 5


@pytest.mark.parametrize(("sequences", "used"), [(1, "1"), (2, "1"), (3, "")])
def test_the_prompts_tokens_are_drafted_for_as_many_sequences_as_have_room(held, model, sequences, used):
    request = {"n_predict": 40, "temperature": 0, "cache_prompt": False}

    def conversation(talk):
        starts = [[40_400 + index] * 2 for index in range(sequences)]
        prompts = list(map(told, starts, talk.at_once(starts, **request)))
        return prompts, talk.at_once(prompts, **request)

    (prompts, whole), _ = held(conversation, OFF, model, *MTP)
    answers, log = held(lambda talk: talk.at_once(prompts, **request), {}, model, *MTP)
    assert uses(log) == used and list(map(text_of, answers)) == list(map(text_of, whole))
    assert all(events[-1]["draft_n_accepted"] > 15 for events in answers)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (OFF, "LLAMA_NARROW_DRAFTS=0"),
        ({"LLAMA_CHAIN_DRAFTS": "0"}, "it needs chain-drafts"),
        ({"LLAMA_DEVICE_SHORTLIST": "0"}, "it needs device-shortlist"),
    ],
)
def test_the_log_says_why_it_is_off(held, model, env, reason):
    _, log = held(lambda talk: talk.all(**ASK | {"n_predict": 5}), env, model, *MTP)
    assert ("narrow-drafts", f"off ({reason})") in fast_paths(log) and not uses(log)


@pytest.mark.parametrize("ids", ["as they are", "reversed"])
def test_real_weights_seldom_draft_another_token(held, real_model, tmp_path, ids):
    """The model drafts for itself, so only the narrowing, or rounding, can get a draft rejected."""
    model = real_model
    if ids == "reversed":
        drafting_models.reverse_ids(real_model, model := tmp_path / "reversed.gguf")

    def conversation(talk):
        return [talk.all(prompt=chat_prompt(each), n_predict=80, temperature=0) for each in QUESTIONS]

    _, log = held(conversation, {}, model, "--spec-type", "draft-simple", "--spec-draft-model", model)
    rounds = [
        (int(right), int(of)) for right, of in re.findall(r"accepted (\d+)/(\d+) draft tokens, new", log)
    ]
    same, different = sum(right for right, _ in rounds), sum(right < of for right, of in rounds)
    assert uses(log) in ("1", "10", "101")
    assert same / (same + different) > (0.9 if GPU_BUILDS else 0.94)
