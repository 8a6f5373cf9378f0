"""The speed patches change nothing that a client can see: the fork answers as stock does, event for event.

These run on the CPU, with overlapping and guessing forced on. With TEST_GPU_BUILDS=FORK,STOCK
they run on those CUDA builds.
"""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from forkctl.bench.drivers._client import LISTENING
from forkctl.build import builder, compilers
from forkctl.fork import Fork
from forkctl.series.source import materialize, source_tree
from tests.real import ROOT, greedy, serve

pytestmark = pytest.mark.slow

GPU_BUILDS = os.environ.get("TEST_GPU_BUILDS")
on_gpu = pytest.mark.skipif(not GPU_BUILDS, reason="needs a GPU and TEST_GPU_BUILDS=FORK,STOCK")
PLACEMENT = ("--device", "CUDA0", "-ngl", 99) if GPU_BUILDS else ()
AT_UPSTREAMS_PAD = {"LLAMA_KV_PAD_MIN": "256", "LLAMA_SERVER_OVERLAP": "1", "LLAMA_SERVER_RUN_AHEAD": "1"}

STORY = "Once upon a time, one two three, one two three, one two"
SAMPLING = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 128, "top_p": 1, "min_p": 0, "temperature": 2},
    {"top_k": 200},
    {"top_p": 0.2, "min_keep": 9},
    {"dynatemp_range": 0.5},
    {"top_k": 0},
    {"repeat_penalty": 1.5, "frequency_penalty": 0.5},
    {"presence_penalty": -8},
    {"presence_penalty": -8, "repeat_last_n": 512},
    {"logit_bias": [[4000, 7.0], [300, False]]},
    {"logit_bias": [[token, 30.0] for token in range(100, 130)]},  # the logits of bytes are all 0: ties
    {"logit_bias": [[4000, 7.0], [4000, 1.0], [2, 50.0]]},
    {"dry_multiplier": 2, "dry_allowed_length": 1},
    {"top_n_sigma": 1.5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.01},
    {"samplers": ["temperature", "min_p", "top_k"]},
    {"mirostat": 2},
    {"grammar": "root ::= [a-m ]+", "ignore_eos": False},
    {"n_probs": 3},
    {"n_probs": 3, "post_sampling_probs": True},
    {"backend_sampling": True},
]


@pytest.fixture(scope="module")
def builds(request):
    if GPU_BUILDS:
        return [builder.obtain(Fork.load(ROOT), name) for name in GPU_BUILDS.split(",")]
    return [request.getfixturevalue(name) for name in ("cpu_build", "stock_build")]


class Talk:
    def __init__(self, process):
        self.url = f"http://127.0.0.1:{process.wait_for(LISTENING)[1]}"

    def events(self, **request):
        """Each event as it arrives, without what depends on the clock or the build."""
        body = {"prompt": STORY, "n_predict": 24, "seed": 7, "ignore_eos": True, "stream": True} | request
        with httpx.stream("POST", f"{self.url}/completion", json=body, trust_env=False, timeout=120) as reply:
            for line in reply.raise_for_status().iter_lines():
                # Upstream opens each prompt but the first with a null.
                if line.startswith("data: ") and (event := json.loads(line[6:])):
                    counts = {key: n for key, n in event.pop("timings", {}).items() if "_n" in key}
                    yield event | counts

    def all(self, **request):
        return list(self.events(**request))

    def at_once(self, prompts, **request):
        """One request, so that the slots start together and the batches do not depend on the clock."""
        events = self.all(prompt=prompts, **request)
        return [[event for event in events if event["index"] == index] for index in range(len(prompts))]

    def busy(self):
        return [slot["is_processing"] for slot in httpx.get(f"{self.url}/slots", trust_env=False).json()]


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


def text_of(events):
    return "".join(event["content"] for event in events)


def compile_harness(name, tmp_path, *more):
    materialize(source_tree(Fork.load(ROOT)), tmp_path / "src")
    flags = ["-std=c++17", "-O1", "-D_GLIBCXX_ASSERTIONS", "-Icommon", "-Isrc", "-Iinclude", "-Iggml/include"]
    command = [compilers.find_cxx().path, Path(__file__).with_name(name), *flags, *more]
    subprocess.run(command, cwd=tmp_path / "src", check=True)
    return tmp_path / "src/a.out"


def test_the_shortlist_selects_what_the_whole_vocabulary_would(tmp_path):
    harness = compile_harness("shortlist_harness.cpp", tmp_path, "common/shortlist.cpp")
    assert 0 < int(subprocess.check_output([harness])) < 600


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
        ("tiny_model", ("--spec-type", "ngram-simple"), 0),
        ("sliding_model", (), 0),
        ("recurrent_model", (), 0),
    ],
)
def test_steps_are_prepared_only_where_the_cache_can_take_them_back(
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
        ({"temperature": 0, "repeat_penalty": 1.1}, {}, (0, 0)),
        ({"temperature": 0, "grammar": 'root ::= "a"{999}', "ignore_eos": False}, {}, (0, 4)),  # 1 step in 65
        pytest.param({}, {}, (197, 0), marks=on_gpu),
        pytest.param({"top_k": 128, "top_p": 1, "min_p": 0, "temperature": 2}, {}, (197, 0), marks=on_gpu),
    ],
)
def test_guesses_are_right_or_else_rare(builds, tiny_model, tmp_path, options, env, guesses):
    args = ("-c", 512, "-lv", 5, *PLACEMENT)
    with serve(builds[0], tiny_model, tmp_path, *args, env=AT_UPSTREAMS_PAD | env) as (_, server):
        Talk(server).all(prompt=[300, 301], n_predict=200, **options)
        server.wait_for("stop processing")
        assert tuple(server.log.count(f"guess_is_right: {word}") for word in ("yes", "no")) == guesses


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


@on_gpu
def test_the_gpu_guesses_what_the_samplers_pick(builds, tmp_path):
    folder = builds[0].program("llama-server").parent
    libraries = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lllama", "-lggml", "-lggml-base"]
    harness = compile_harness("guess_harness.cpp", tmp_path, *libraries)
    guesses, wrong = map(int, subprocess.check_output([harness, folder]).split())
    assert guesses > 500 and wrong <= 1


@on_gpu
@pytest.mark.parametrize(
    ("args", "env", "step"),
    [
        ((), {}, 4096),
        (("-fa", "off"), {}, 256),
        (("-nkvo",), {}, 256),
        ((), {"GGML_CUDA_FA_DECODE": "0"}, 256),
        (("-fa", "off"), {"LLAMA_KV_PAD_MIN": "4096"}, 4096),
    ],
)
def test_the_pad_is_wide_only_where_it_is_free(builds, tiny_model, tmp_path, args, env, step):
    with serve(builds[0], tiny_model, tmp_path, "-c", 8192, *PLACEMENT, *args, env=env) as (_, server):
        assert f"LLAMA_KV_PAD_MIN = {step} " in server.log


@on_gpu
@pytest.mark.parametrize("args", [(), ("-np", 1)])
def test_the_decode_kernel_agrees_with_stock_and_ignores_the_pad(builds, tiny_model, tmp_path, args):
    def run(build, **env):
        with serve(build, tiny_model, tmp_path, "-c", 8192, *PLACEMENT, *args, env=env) as (client, _):
            request = {"prompt": client.filler(2500, "deep"), "n_predict": 2, "n_probs": 3, "temperature": 0}
            prompt, step = client.post("/completion", request)["completion_probabilities"]
            likeliest = {top["id"]: top["logprob"] for top in step["top_logprobs"]}
            return likeliest, greedy(client, STORY, 600), prompt

    wide, stock = run(builds[0]), run(builds[1])
    assert wide == run(builds[0], LLAMA_KV_PAD_MIN="256", GGML_CUDA_FA_DECODE="1")
    assert wide[0] == pytest.approx(stock[0], abs=0.05) and wide[0] != stock[0]
    assert wide[2] == stock[2], "a prompt is padded as upstream pads it"
