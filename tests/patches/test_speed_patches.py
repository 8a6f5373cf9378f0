"""The speed patches change nothing that a client can see: the fork answers as stock does, event for event.

These run on the CPU, with overlapping and guessing forced on. With TEST_GPU_BUILDS=FORK,STOCK
they run on those CUDA builds.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.patches.serving import DRAFTS, FORCED, PLACEMENT, Talk, on_gpu, text_of
from tests.real import greedy, serve

pytestmark = pytest.mark.slow

AT_UPSTREAMS_PAD = FORCED | {
    "LLAMA_KV_PAD_MIN": "256",
    "LLAMA_SAMPLING_RACE": "0",
    "LLAMA_SLOT_GAPS": "0",
    "GGML_CUDA_STREAM": "0",
    "GGML_CUDA_BATCH": "0",
}

LOOPING = [[400, 12.0], [401, 11.0]]  # until DRY breaks the loop
SAMPLING = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 128, "top_p": 1, "min_p": 0, "temperature": 2},
    {"top_k": 200},
    {"top_p": 0.2, "min_keep": 9},
    {"dynatemp_range": 0.5},
    {"top_k": 0},
    {"top_k": 0, "temperature": 0, "repeat_penalty": 1.2},
    {"top_k": 5000},
    {"repeat_penalty": 1.5, "frequency_penalty": 0.5},
    {"presence_penalty": -8},
    {"presence_penalty": -8, "repeat_last_n": 512},
    {"logit_bias": [[4000, 7.0], [300, False]]},
    {"logit_bias": [[token, 30.0] for token in range(100, 130)]},  # the logits of bytes are all 0: ties
    {"logit_bias": [[4000, 7.0], [4000, 1.0], [2, 50.0]]},
    {"dry_multiplier": 2, "dry_allowed_length": 1},
    {"logit_bias": LOOPING, "dry_multiplier": 2, "dry_penalty_last_n": 512, "repeat_penalty": 1.1},
    {"top_n_sigma": 1.5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.01},
    {"samplers": ["temperature", "min_p", "top_k"]},
    {"mirostat": 2},
    {"grammar": "root ::= [a-m ]+", "ignore_eos": False},
    {"n_probs": 3},
    {"n_probs": 3, "post_sampling_probs": True},
    {"backend_sampling": True},
]

# At about 70, 20 and 10%, whatever the model prefers.
THREE_TOKENS = {
    "logit_bias": [[400, 5000], [401, 4940], [402, 4900]],
    "temperature": 50,
    "top_p": 1,
    "min_p": 0,
}


@pytest.fixture
def as_stock(builds, tmp_path):
    """Holds one conversation with the fork and with stock, requires the same answers, and returns them."""

    def compare(model, conversation, *args):
        answers = []
        for build in builds:
            with serve(build, model, tmp_path, "-c", 512, *PLACEMENT, *args, env=AT_UPSTREAMS_PAD) as served:
                answers.append(conversation(Talk(served[1])))
        assert answers[0] == answers[1]
        return answers[0]

    return compare


@pytest.fixture
def logged(builds, tiny_model, tmp_path):
    """Sends the fork one request, and returns its events with the server's debug log."""

    def ask(*args, env, **options):
        args = ("-c", 512, "-lv", 5, *PLACEMENT, *args)
        with serve(builds[0], tiny_model, tmp_path, *args, env=env) as (_, server):
            events = Talk(server).all(prompt=[300, 301], **options)
            server.wait_for("stop processing")
            return events, server.log

    return ask


def test_a_context_shift_discards_the_prepared_step(as_stock, tiny_model):
    def conversation(talk):
        return talk.all(prompt=[300, 301], n_predict=540, n_discard=1, n_probs=2, temperature=0)

    assert as_stock(tiny_model, conversation, "-np", 1, "--context-shift")[-1]["truncated"]


def test_every_sampler_picks_stocks_tokens_for_a_seed(as_stock, tiny_model):
    answers = as_stock(tiny_model, lambda talk: [talk.all(n_predict=90, **options) for options in SAMPLING])
    assert len({text_of(events) for events in answers}) > 10


def test_real_weights_give_stocks_text(as_stock, real_model):
    requests = [
        {"temperature": 0, "n_predict": 300},
        {"prompt": "Once upon a time", "n_predict": 300},
        {"repeat_penalty": 1.3},
    ]
    answers = as_stock(real_model, lambda talk: [talk.all(**request) for request in requests])
    assert "three" in text_of(answers[0])


def test_every_way_to_stop(as_stock, tiny_model):
    def conversation(talk):
        word = text_of(talk.all()[10:13])
        return [
            talk.all(stop=[word]),
            talk.all(ignore_eos=False, n_predict=400, logit_bias=[[2, 5.5]]),
            talk.all(n_predict=1),
            talk.all(n_predict=2),
            talk.all(n_predict=-1),
        ]

    answers = as_stock(tiny_model, conversation)
    assert [events[-1]["stop_type"] for events in answers] == ["word", "eos", "limit", "limit", "limit"]
    assert len(answers[1]) > 3 and answers[-1][-1]["truncated"]


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("tiny_model", ("-np", 1)),
        ("tiny_model", ("-np", 1, "--context-shift")),
        ("tiny_model", ("--spec-type", "ngram-simple")),
        ("tiny_model", ("-fa", "off")),
        ("sliding_model", ()),
        ("recurrent_model", ()),
        ("recurrent_model", ("--spec-type", "ngram-simple")),
    ],
)
def test_turns_on_a_cached_prompt(as_stock, request, model, args):
    def conversation(talk):
        first = talk.all(prompt=[300, 301], n_predict=200, temperature=0)
        tokens = [token for event in first for token in event["tokens"]]
        return [first, talk.all(prompt=[300, 301, *tokens, 302], n_predict=400, temperature=0)]

    first, second = as_stock(request.getfixturevalue(model), conversation, *args)
    assert len(first) == 201 and second[-1]["cache_n"] > 190


@pytest.mark.parametrize("args", [(), ("-np", 1)])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_step_run_past_a_stop_leaves_no_trace(as_stock, tiny_model, args, temperature):
    def conversation(talk):
        options = {"temperature": temperature, "n_predict": 60, "n_probs": 2}
        word = text_of(talk.all(prompt=[300, 301], **options)[20:23])
        first = talk.all(prompt=[300, 301], stop=[word], cache_prompt=False, **options)
        tokens = [token for event in first for token in event["tokens"]]
        return [first, talk.all(prompt=[300, 301, *tokens[:-1], 302, 303], **options)]

    first, second = as_stock(tiny_model, conversation, *args)
    assert first[-1]["stop_type"] == "word" and second[-1]["cache_n"] >= len(first) - 1 > 3


@pytest.mark.parametrize("args", [(), ("-np", 3)])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_slots_that_stop_at_different_times(as_stock, tiny_model, args, temperature):
    def conversation(talk):
        prompts, options = (
            [[300, 301], [400, 401], [500, 501]],
            {"temperature": temperature, "n_predict": 100},
        )
        whole = talk.at_once(prompts, **options)
        words = [text_of(whole[0][20:23]), text_of(whole[1][50:53])]
        answers = [*whole, *talk.at_once(prompts, stop=words, cache_prompt=False, **options)]
        return [[(event["tokens"], event["content"]) for event in events] for events in answers]

    lengths = list(map(len, as_stock(tiny_model, conversation, *args)))
    assert lengths[:3] == [101] * 3 and len(set(lengths[3:])) > 1


@pytest.mark.parametrize("model", ["tiny_model", "sliding_model", "recurrent_model"])
def test_drafts_that_are_accepted_rejected_and_cut_short(as_stock, request, model):
    def conversation(talk):
        options = {"n_predict": 200} | THREE_TOKENS
        whole = talk.all(prompt=[300, 301], **options)
        words = [text_of(whole[end - 12 : end]) for end in range(150, 154)]
        stopped = [talk.all(prompt=[300, 301], stop=[word], cache_prompt=False, **options) for word in words]
        together = talk.at_once([[500, 501], [600, 601]], **options | {"n_predict": 100})
        return whole, stopped, [[event["tokens"] for event in events] for events in together]

    whole, stopped, together = as_stock(request.getfixturevalue(model), conversation, *DRAFTS)
    assert 10 < whole[-1]["draft_n_accepted"] < whole[-1]["draft_n"] - 10
    assert [events[-1]["stop_type"] for events in stopped] == ["word"] * 4
    assert list(map(len, together)) == [101, 101]


@pytest.mark.parametrize(("overlap", "waking"), [("1", False), ("0", True)])
def test_drafts_of_one_size_wake_no_thread_between_steps(logged, overlap, waking):
    env = FORCED | {"LLAMA_SERVER_OVERLAP": overlap}
    events, log = logged(*DRAFTS, env=env, n_predict=400, logit_bias=[[400, 100.0]])
    steps, yields = log.count("accepted 3/3 draft"), log.count("done yielding to queue")
    assert len(events) == 401 and steps > 80
    assert yields > steps if waking else yields < 10


def test_no_single_token_is_prepared_during_a_draft_or_the_step_after_it(logged):
    marks = {"generate_draft": "D", "slot decode token": "T", "next step prepared": "p"}
    _, log = logged(*DRAFTS, env=FORCED, n_predict=200, **THREE_TOKENS)
    steps = "".join(marks[line] for line in re.findall("|".join(marks), log))
    assert "DTTp" in steps and "Dp" not in steps and "DTp" not in steps


def test_a_client_that_leaves_frees_its_slot(as_stock, tiny_model):
    def conversation(talk):
        endless = talk.events(n_predict=-1)
        seen = [next(endless) for _ in range(20)]
        assert talk.busy() == [True]
        endless.close()
        while any(talk.busy()):
            time.sleep(0.05)
        return [seen, talk.all(cache_prompt=False)]

    seen, after = as_stock(tiny_model, conversation, "-np", 1, "--context-shift")
    assert after[:20] == seen


def test_several_slots_each_get_every_token_in_order(builds, tiny_model, tmp_path):
    lengths = [300, 40, 170, 2, 90, 250]
    with serve(builds[0], tiny_model, tmp_path, "-c", 4096, *PLACEMENT, env=AT_UPSTREAMS_PAD) as (_, process):
        talk = Talk(process)
        with ThreadPoolExecutor(len(lengths)) as pool:
            answers = list(pool.map(lambda count: talk.all(n_predict=count), lengths))
    for count, events in zip(lengths, answers, strict=True):
        assert [event["tokens_predicted"] for event in events] == [*range(1, count + 1), count]
        assert [event["stop"] for event in events] == [False] * count + [True]


@pytest.mark.parametrize(
    ("model", "args", "prepared"),
    [
        ("tiny_model", (), 296),  # all steps but the first, and the one whose successor changes shape
        ("tiny_model", ("-np", 1), 296),
        ("tiny_model", ("--spec-type", "ngram-mod"), 296),  # with nothing to draft
        ("tiny_model", ("--backend-sampling",), 0),
        ("sliding_model", (), 296),
        ("recurrent_model", (), 296),
    ],
)
def test_steps_are_prepared_wherever_the_graph_stays_the_same(
    builds, request, tmp_path, model, args, prepared
):
    path, args = request.getfixturevalue(model), ("-c", 512, "-lv", 5, *PLACEMENT, *args)
    with serve(builds[0], path, tmp_path, *args, env=AT_UPSTREAMS_PAD) as (client, server):
        greedy(client, [300], 299)
        server.wait_for("stop processing")
        assert server.log.count("next step prepared = 1") == prepared


@pytest.mark.parametrize(
    ("options", "env", "guesses"),
    [
        ({"temperature": 0}, {}, (197, 0)),  # all steps but the first two
        ({"temperature": 0}, {"LLAMA_SERVER_RUN_AHEAD": "0"}, (0, 0)),
        ({"temperature": 0, "repeat_penalty": 1.1, "repeat_last_n": 512}, {}, (197, 0)),
        ({"temperature": 0, "logit_bias": [[4000, 3.0]]}, {}, (197, 0)),
        ({"temperature": 0, "logit_bias": LOOPING, "dry_multiplier": 2, "repeat_penalty": 1.1}, {}, (197, 0)),
        ({"temperature": 0, "top_n_sigma": 1.5}, {}, (0, 0)),
        ({"temperature": 0, "grammar": 'root ::= "a"{999}', "ignore_eos": False}, {}, (0, 4)),  # 1 step in 65
        pytest.param({}, {}, (197, 0), marks=on_gpu),
        pytest.param({"top_k": 128, "top_p": 1, "min_p": 0, "temperature": 2}, {}, (197, 0), marks=on_gpu),
    ],
)
def test_guesses_are_right_or_else_rare(logged, options, env, guesses):
    _, log = logged(env=AT_UPSTREAMS_PAD | env, n_predict=200, **options)
    assert tuple(log.count(f"guess_is_right: {word}") for word in ("yes", "no")) == guesses


def test_polling_wastes_no_guess(builds, tiny_model, tmp_path):
    args = ("-c", 4096, "-lv", 5, *PLACEMENT)
    with serve(builds[0], tiny_model, tmp_path, *args, env=AT_UPSTREAMS_PAD) as (_, server):
        talk, polls = Talk(server), 0
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(talk.all, prompt=[300, 301], n_predict=3000, temperature=0)
            while not answer.done():
                polls += any(talk.busy())
        server.wait_for("stop processing")
        # Only the last step is prepared and not guessed.
        guesses = server.log.count("guess_is_right: yes")
        assert polls > 0 and server.log.count("next step prepared = 1") - guesses <= 1
