"""The speed patches change nothing that a client can see: the fork answers as stock does, event for event.

These run on the CPU, with overlapping and guessing forced on. With TEST_GPU_BUILDS=FORK,STOCK
they run on those CUDA builds.
"""

import functools
import json
import os
import re
import subprocess
import sys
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
AT_UPSTREAMS_PAD["LLAMA_SAMPLING_RACE"] = "0"
FORCED = {"LLAMA_SERVER_OVERLAP": "1", "LLAMA_SERVER_RUN_AHEAD": "1"}
SWITCHES = {
    "sampling-shortlist": "LLAMA_SAMPLING_SHORTLIST",
    "server-overlap": "LLAMA_SERVER_OVERLAP",
    "queue-inputs": "GGML_SCHED_QUEUE_INPUTS",
    "prepare-ahead": "LLAMA_SERVER_PREPARE",
    "run-ahead": "LLAMA_SERVER_RUN_AHEAD",
}
ALL_OFF = dict.fromkeys(SWITCHES.values(), "0")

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
    {"top_k": 0, "temperature": 0, "repeat_penalty": 1.2},
    {"top_k": 5000},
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


def fast_paths(log):
    return re.findall(r"fast path ([\w-]+): (.*)", log)


@pytest.fixture(scope="module")
def compile_harness(builds, tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("harness") / "src", builds[0].program("llama-server").parent
    materialize(source_tree(Fork.load(ROOT)), source)
    flags = ["-std=c++17", "-O1", "-D_GLIBCXX_ASSERTIONS", "-Icommon", "-Isrc", "-Iinclude", "-Iggml/include"]
    flags += [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lllama-common", "-lllama", "-lggml", "-lggml-base"]

    @functools.cache
    def make(name):
        command = [compilers.find_cxx().path, Path(__file__).with_name(f"{name}.cpp"), "-o", name, *flags]
        subprocess.run(command, cwd=source, check=True)
        return source / name

    return make


def test_the_shortlist_samples_as_the_whole_vocabulary_would(compile_harness, tiny_model):
    taken, longest, deviation = subprocess.check_output(
        [compile_harness("shortlist_harness"), tiny_model]
    ).split()
    assert int(taken) > 400 and int(longest) < 600
    assert float(deviation) < 4


@pytest.mark.parametrize(
    ("step", "steps_between", "idle", "launched"),
    [
        (1500, 200, 0, True),
        (1500, 5, 0, False),
        (1500, 5, 9000, True),  # the wasted step is over before anybody waits for it
        (500, 10, 0, True),
        (8000, 40, 0, False),
        (20_000, 5000, 0, False),
    ],
)
def test_steps_run_ahead_only_while_that_pays(compile_harness, step, steps_between, idle, launched):
    command = [compile_harness("balance_harness"), *map(str, (step, steps_between, idle))]
    assert int(subprocess.check_output(command)) == pytest.approx(100 * launched, abs=2)


def mixed_conversation(talk):
    first = talk.all(n_predict=300, temperature=0)
    options = [{}, {"presence_penalty": 1.5, "repeat_last_n": 512}, {"logit_bias": [[4000, 7.0]]}]
    return [first, talk.all(stop=[text_of(first[20:23])], temperature=0), *(talk.all(**o) for o in options)]


@pytest.fixture(scope="module")
def without_host_patches(builds, tmp_path_factory):
    """Holds a conversation with stock. On a GPU the fork's kernels round otherwise, so there it is the fork."""

    @functools.cache
    def hold(model, conversation, *args):
        build, folder = builds[0 if GPU_BUILDS else 1], tmp_path_factory.mktemp("reference")
        with serve(build, model, folder, *PLACEMENT, *args, env=ALL_OFF) as (_, server):
            return conversation(Talk(server))

    return hold


@pytest.mark.parametrize("off", [None, *SWITCHES])
def test_the_defaults_and_each_off_switch(builds, without_host_patches, tiny_model, tmp_path, off):
    env = FORCED | {SWITCHES[off]: "0"} if off else {}
    with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, env=env) as (_, server):
        assert mixed_conversation(Talk(server)) == without_host_patches(
            tiny_model, mixed_conversation, "-c", 512
        )
        said = fast_paths(server.log)
    assert [name for name, _ in said] == list(SWITCHES)
    if GPU_BUILDS and not off:
        assert {state for _, state in said} == {"on"}
    elif not off:
        assert dict(said)["server-overlap"] == "off, there is no GPU"
    elif GPU_BUILDS or off != "queue-inputs":
        assert dict(said)[off] == f"off, {SWITCHES[off]}=0"


@pytest.mark.parametrize(
    ("args", "env", "reason"),
    [
        (("--backend-sampling",), {}, "--backend-sampling is set"),
        (("--embeddings",), {}, "a step puts out more than logits"),
        ((), {"LLAMA_GRAPH_REUSE_DISABLE": "1"}, "graphs are not reused"),
    ],
)
def test_the_log_says_why_steps_are_not_prepared(builds, tiny_model, tmp_path, args, env, reason):
    with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, *args, env=FORCED | env) as (
        _,
        server,
    ):
        said = dict(fast_paths(server.log))
    assert (said["prepare-ahead"], said["run-ahead"]) == (f"off, {reason}", "off, it needs prepare-ahead")


def test_a_race_gives_a_seed_the_same_tokens_however_the_steps_run(builds, tiny_model, tmp_path):
    def texts(env):
        with serve(builds[0], tiny_model, tmp_path, *PLACEMENT, "-c", 512, env=env) as (_, server):
            options = [
                {"seed": 1},
                {"seed": 2},
                {"top_p": 1, "min_p": 0.01},
                {"min_p": 0, "repeat_penalty": 1.2},
            ]
            return [text_of(Talk(server).all(top_k=0, n_predict=80, **more)) for more in options]

    raced = texts(FORCED)
    assert raced == texts({"LLAMA_SERVER_OVERLAP": "0"})
    assert len({*raced, *texts({"LLAMA_SAMPLING_RACE": "0"})}) == 8


def stops_and_wrong_guesses(talk):
    """Goes around a window's ring of 256 cells, wastes a step there at a stop, and goes on with wrong guesses."""
    options = {"temperature": 0, "n_predict": 330, "n_probs": 2, "repeat_penalty": 9, "repeat_last_n": 512}
    whole = talk.all(prompt=[300, 301], **options)
    first = talk.all(prompt=[300, 301], stop=[text_of(whole[300:304])], cache_prompt=False, **options)
    tokens = [token for event in first for token in event["tokens"]]
    options |= {"n_predict": 80, "grammar": "root ::= [a-m ]{999}", "ignore_eos": False}
    return [whole, first, talk.all(prompt=[300, 301, *tokens, 302], **options)]


@pytest.mark.parametrize(
    "name", ["gemma3-4b", "gpt-oss-20b", "gemma4-26b-a4b", "qwen35-9b", "qwen36-35b-a3b"]
)
def test_windows_and_states_take_a_step_back(builds, without_host_patches, shrunk, tmp_path, name):
    model, args = shrunk(name), ("-c", 1024, "-ub", 32, "-np", 1)
    with serve(builds[0], model, tmp_path, *PLACEMENT, *args, "-lv", 5, env=FORCED) as (_, server):
        _, first, second = answers = stops_and_wrong_guesses(Talk(server))
        right, wrong = (server.log.count(f"guess_is_right: {word}") for word in ("yes", "no"))
    assert answers == without_host_patches(model, stops_and_wrong_guesses, *args)
    assert first[-1]["stop_type"] == "word" and second[-1]["cache_n"] > 290
    assert right > 600 and wrong > 0


def test_a_context_shift_discards_the_prepared_step(as_stock, tiny_model):
    def conversation(talk):
        return talk.all(prompt=[300, 301], n_predict=540, n_discard=1, n_probs=2, temperature=0)

    assert as_stock(tiny_model, conversation, "-np", 1, "--context-shift")[-1]["truncated"]


def test_the_soak_passes_with_every_step_run_ahead(builds, tiny_model):
    script = [
        sys.executable,
        ROOT / "scripts/soak_server.py",
        "--build",
        builds[0].program("llama-server").parent,
    ]
    script += ["--model", tiny_model, "--seconds", "6", "--slack", "200", "--", "-t", "1"]
    assert "stopped by limit" in subprocess.check_output(script, env=os.environ | FORCED, text=True)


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
        ({"temperature": 0, "dry_multiplier": 2}, {}, (0, 0)),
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
def test_the_gpu_guesses_what_the_samplers_pick(builds, compile_harness):
    harness, folder = compile_harness("guess_harness"), builds[0].program("llama-server").parent
    guesses, wrong = map(int, subprocess.check_output([harness, folder]).split())
    assert guesses > 500 and wrong <= 3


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
