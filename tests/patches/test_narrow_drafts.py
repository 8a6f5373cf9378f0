"""Drafts from a part of the output matrix: they seldom differ from those of the whole, and change no answer."""

import re

import pytest

from tests.patches import drafting_models
from tests.patches.serving import Talk, fast_paths, text_of
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = {"LLAMA_NARROW_DRAFTS": "0"}
MTP = ("--spec-type", "draft-mtp")
ASK = {"prompt": [40_400, 40_500], "n_predict": 40, "temperature": 0, "cache_prompt": False, "id_slot": 0}
QUESTIONS = {
    "chat": "Explain in detail why the Roman Empire fell.",
    "code": "Write a Python class for an LRU cache, with tests.",
    "French": "Écris en français une histoire sur un chat.",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its shortlists say nothing of later tokens, so a narrow draft is right only by chance or by repetition."""
    path = tmp_path_factory.mktemp("narrow") / "model.gguf"
    return drafting_models.write(path, "qwen35-9b", 2, 40, vocabulary=98_304)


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


def test_the_prompts_tokens_can_be_drafted_and_earlier_requests_leave_no_trace(held, model):
    def conversation(talk):
        first = talk.all(**ASK)
        told = [*(token for event in first for token in event["tokens"]), *ASK["prompt"]]
        told = talk.all(**ASK | {"prompt": told})
        talk.all(**ASK, n_probs=2)  # which pauses the shortlists
        return first, told, talk.all(**ASK)

    (first, told, again), log = held(conversation, {}, model, *MTP)
    whole, _ = held(lambda talk: talk.all(**ASK), OFF, model, *MTP)
    assert uses(log).startswith("1")
    assert again == first and text_of(first) == text_of(whole)
    assert 2 * first[-1]["draft_n_accepted"] < min(
        told[-1]["draft_n_accepted"], whole[-1]["draft_n_accepted"]
    )


def test_the_whole_matrix_serves_more_sequences_than_the_part_has_room_for(held, model):
    def conversation(talk):
        request = {"n_predict": 40, "temperature": 0}
        return [talk.at_once([[40_400 + index] for index in range(count)], **request) for count in (2, 3)]

    answers, log = held(conversation, {}, model, *MTP)
    whole, _ = held(conversation, OFF, model, *MTP)
    assert uses(log).startswith("10")
    assert [list(map(text_of, each)) for each in answers] == [list(map(text_of, each)) for each in whole]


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


@pytest.mark.parametrize("kind", QUESTIONS)
def test_real_weights_seldom_draft_another_token(held, real_model, kind):
    """The model drafts for itself, so only the narrowing, or rounding, can get a draft rejected."""
    prompt = f"<|im_start|>user\n{QUESTIONS[kind]}<|im_end|>\n<|im_start|>assistant\n"
    args = ("--spec-type", "draft-simple", "--spec-draft-model", real_model)
    _, log = held(lambda talk: talk.all(prompt=prompt, n_predict=120, temperature=0), {}, real_model, *args)
    rounds = [
        (int(right), int(of)) for right, of in re.findall(r"accepted (\d+)/(\d+) draft tokens, new", log)
    ]
    same, different = sum(right for right, _ in rounds), sum(right < of for right, of in rounds)
    assert uses(log) == "1" and same / (same + different) > 0.9
