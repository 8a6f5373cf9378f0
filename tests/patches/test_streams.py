"""Several streams: logits that stay on the device, steps that skip idle slots, and states copied by several threads.

Without a GPU, the first two are forced on for the CPU, and the third gets a device that passes for CUDA.
"""

import os
import re
import subprocess
import sys

import pytest

from forkctl.models import synth
from tests.patches.serving import DRAFTS, GPU_BUILDS, PLACEMENT, Talk, fast_paths, on_gpu, text_of
from tests.patches.test_speed_patches import SAMPLING, THREE_TOKENS
from tests.real import ROOT, serve

pytestmark = pytest.mark.slow

PROMPTS = [[300 + 100 * i, 301] for i in range(5)]


@pytest.fixture
def with_and_without(builds, tmp_path):
    """Holds one conversation with a switch off and on, and returns the answers and the debug log of each."""

    def hold(switch, model, conversation, *args):
        found = []
        for value in "01":
            env = {switch: value, "LLAMA_SERVER_OVERLAP": "1", "LLAMA_SERVER_RUN_AHEAD": "0"}
            with serve(
                builds[0], model, tmp_path, "-c", 2560, "-lv", 5, *PLACEMENT, *args, env=env
            ) as served:
                talk = Talk(served[1])
                found.append((conversation(talk), talk.debug_log()))
        return found

    return hold


def rows_fetched_and_kept(log):
    counts = re.findall(r"fetched (\d+) of (\d+) rows", log)
    return [sum(int(pair[i]) for pair in counts) for i in (0, 1)]


def test_every_sampler_picks_the_same_tokens_from_shortlists(with_and_without, tiny_model):
    def conversation(talk):
        return [talk.at_once(PROMPTS[:3], n_predict=40, **options) for options in SAMPLING]

    (whole, _), (short, log) = with_and_without("LLAMA_DEVICE_SHORTLIST", tiny_model, conversation, "-np", 3)
    assert short == whole and len({text_of(answers[0]) for answers in short}) > 10
    fetched, kept = rows_fetched_and_kept(log)
    assert 20 < fetched < kept / 3


@pytest.mark.parametrize(
    "options", [{}, {"presence_penalty": 1.5, "top_k": 20}, {"temperature": 0, "top_k": 0}]
)
def test_usual_samplers_fetch_no_row(with_and_without, tiny_model, options):
    def conversation(talk):
        return talk.at_once(PROMPTS, n_predict=60, **options)

    (whole, _), (short, log) = with_and_without("LLAMA_DEVICE_SHORTLIST", tiny_model, conversation, "-np", 5)
    fetched, kept = rows_fetched_and_kept(log)
    assert short == whole and kept > 280 and fetched <= 3  # for a tie


@pytest.mark.parametrize("model", ["tiny_model", "recurrent_model"])
def test_drafts_are_verified_from_shortlists(with_and_without, request, model):
    def conversation(talk):
        choices = [{"temperature": 0}, THREE_TOKENS, {"top_k": 2, "n_probs": 2}]
        return [talk.at_once(PROMPTS[:3], n_predict=100, **options) for options in choices]

    model = request.getfixturevalue(model)
    (whole, _), (short, log) = with_and_without("LLAMA_DEVICE_SHORTLIST", model, conversation, *DRAFTS)
    assert (
        short == whole and sum(events[-1].get("draft_n", 0) for answers in short for events in answers) > 50
    )
    assert rows_fetched_and_kept(log)[1] > 100


@pytest.mark.parametrize("model", ["tiny_model", "sliding_model", "recurrent_model"])
def test_steps_stay_whole_when_slots_in_the_middle_stop(with_and_without, request, model):
    def conversation(talk):
        prompts = [
            prompt * (250 if i % 2 else 1) for i, prompt in enumerate(PROMPTS)
        ]  # two soon fill their slots
        answers = talk.at_once(prompts, n_predict=150, temperature=0, presence_penalty=3)
        return [[event["tokens"] for event in events] for events in answers]

    model = request.getfixturevalue(model)
    (split, split_log), (whole, log) = with_and_without("LLAMA_SLOT_GAPS", model, conversation, "-np", 5)
    assert [len(tokens) > 100 for tokens in whole] == [True, False, True, False, True]
    assert GPU_BUILDS or whole == split  # on a GPU, a batch of another size rounds otherwise
    assert log.count("next step prepared = 1") > split_log.count("next step prepared = 1") + 100


def test_a_step_with_gaps_has_the_logits_of_its_parts(
    compile_harness, shrunk, sliding_model, recurrent_model
):
    models = [sliding_model, recurrent_model, *map(shrunk, ["qwen3-8b", "qwen35-9b"])]
    for cache in [{}, {"CACHE_Q8_0": "1"}] if GPU_BUILDS else [{}]:
        command = [compile_harness("streams_harness", "-w"), *models]
        lines = subprocess.check_output(command, env=os.environ | cache, text=True).splitlines()
        assert len(lines) == len(models)
        # A recurrent state moves when the sequences change, and drafts on a quantised cache are split as ever.
        for line, attends in zip(lines, [True, False, True, False], strict=True):
            reused, _, worst = line.split(": ")[1].split()
            assert int(reused) >= (3 if cache else 5) + attends and float(worst) < 0.005, line


@on_gpu
def test_steps_of_full_width_repeat_bit_for_bit(compile_harness, tmp_path):
    """The harness decodes them twice. Some races show only while the memory bus is full, and then not always."""
    model = tmp_path / "model.gguf"
    synth.write(model, synth.header_of("gpt-oss-20b:2"))
    lines = subprocess.check_output([compile_harness("streams_harness", "-w"), *[model] * 8], text=True)
    assert len(set(lines.splitlines())) == 1 and len(lines.split()) == 4 * 8


@pytest.mark.parametrize(
    ("args", "env", "path", "state"),
    [
        (("-np", 2), {"LLAMA_SLOT_GAPS": "0"}, "slot-gaps", "off (LLAMA_SLOT_GAPS=0)"),
        (("-np", 2), {"LLAMA_SLOT_GAPS": "1"}, "slot-gaps", "on"),
        ((), {"LLAMA_SLOT_GAPS": "1"}, "slot-gaps", "off (there is only one cache)"),
        (("-np", 2, "-fa", "off"), {"LLAMA_SLOT_GAPS": "1"}, "slot-gaps", "off (it needs flash attention"),
        (
            ("-np", 2),
            {"LLAMA_SLOT_GAPS": "1", "LLAMA_KV_ROWS_DISABLE": "1"},
            "slot-gaps",
            "off (LLAMA_KV_ROWS",
        ),
        ((), {"LLAMA_DEVICE_SHORTLIST": "0"}, "device-shortlist", "off (LLAMA_DEVICE_SHORTLIST=0)"),
        ((), {}, "device-shortlist", "on" if GPU_BUILDS else "off (the output layer is not on a GPU)"),
    ],
)
def test_the_log_says_whether_each_applies(builds, tiny_model, tmp_path, args, env, path, state):
    with serve(builds[0], tiny_model, tmp_path, "-c", 512, *PLACEMENT, *args, env=env) as (_, server):
        assert dict(fast_paths(server.log))[path].startswith(state)


@on_gpu
def test_the_gpu_lists_the_best_tokens(compile_harness):
    rows, empty = map(int, subprocess.check_output([compile_harness("device_shortlist_harness")]).split())
    assert rows == 120 and empty == 12


def test_the_soak_passes_with_a_cache_for_each_slot(builds, tiny_model):
    script = [
        sys.executable,
        ROOT / "scripts/soak_server.py",
        "--slots",
        "6",
        "--seconds",
        "6",
        "--slack",
        "200",
    ]
    script += ["--build", builds[0].program("llama-server").parent, "--model", tiny_model]
    env = os.environ | {"LLAMA_SERVER_OVERLAP": "1", "LLAMA_SLOT_GAPS": "1", "LLAMA_DEVICE_SHORTLIST": "1"}
    output = subprocess.check_output([*script, "--", "-t", "1", *map(str, DRAFTS)], env=env, text=True)
    assert "tokens drafted and accepted" in output


@pytest.fixture(scope="module")
def cuda(compile_harness):
    """The environment in which a program finds a CUDA0."""
    flags = ("-shared", "-fPIC", "-Iggml/src", "-lggml-cpu")
    return {} if GPU_BUILDS else {"GGML_BACKEND_PATH": str(compile_harness("lazy_device", *flags))}


@pytest.mark.parametrize(("threads", "taken"), [("0", "00000"), *((n, "11100") for n in ("1", "3", "99"))])
def test_threads_copy_every_byte_of_a_large_state(compile_harness, cuda, threads, taken):
    env = os.environ | cuda | {"LLAMA_STATE_COPY_THREADS": threads}
    assert (
        subprocess.check_output([compile_harness("state_copy_harness")], env=env, text=True).strip() == taken
    )


def test_a_long_prompt_comes_back_from_the_prompt_cache(builds, cuda, tiny_model, tmp_path):
    prompt = [300 + i * i % 3001 for i in range(4500)]  # its state is over 4 MiB
    args = ("-c", 5120, "-np", 1, "-lv", 5, "--device", "CUDA0", "-ngl", 99)
    with serve(builds[0], tiny_model, tmp_path, *args, env=cuda) as (_, server):
        talk = Talk(server)
        talk.all(prompt=prompt)
        kept = talk.all(prompt=prompt, n_probs=2)
        talk.all(prompt=[500] * 600)
        assert talk.all(prompt=prompt, n_probs=2) == kept and kept[-1]["cache_n"] == 4499
        assert re.search(r"total state size = 4\.\d+ MiB", talk.debug_log())


def test_many_streams_run_ahead(builds, cuda, tiny_model, tmp_path):
    answers = []
    for value in "01":
        env = cuda | {"LLAMA_SERVER_OVERLAP": "1", "LLAMA_SERVER_RUN_AHEAD": value}
        args = ("-c", 19 * 256, "-np", 19, "-lv", 5, "--device", "CUDA0", "-ngl", 99)
        with serve(builds[0], tiny_model, tmp_path, *args, env=env) as (_, server):
            talk = Talk(server)
            prompts = [[300 + 100 * i, 301] for i in range(19)]
            answers.append(talk.at_once(prompts, n_predict=40, temperature=0))
            log = talk.debug_log()
        assert (log.count("guess_is_right: yes") > 30) == (value == "1")
        assert rows_fetched_and_kept(log)[1] > 19 * 30
    assert answers[0] == answers[1]


def test_idle_slots_that_overflow_the_prompt_cache_are_saved_once(builds, tiny_model, tmp_path):
    args = ("-c", 5120, "-np", 5, "--cache-ram", 1, "-lv", 5, *PLACEMENT)
    with serve(builds[0], tiny_model, tmp_path, *args) as (_, server):
        talk = Talk(server)
        for slot in range(4):  # two of these fill the cache
            talk.all(prompt=[300 + slot] * 400, n_predict=1, id_slot=slot)
        for _ in range(5):
            talk.all(prompt=[500, 501], n_predict=1, id_slot=4)
        assert talk.debug_log().count("prompt cache save took") == 4
        assert talk.all(prompt=[300] * 400, n_predict=1)[-1]["cache_n"] == 399


def test_an_idle_slot_is_saved_again_after_another_has_taken_its_copy(builds, tiny_model, tmp_path):
    args = ("-c", 2048, "-np", 4, "-lv", 5, *PLACEMENT)
    with serve(builds[0], tiny_model, tmp_path, *args) as (_, server):
        talk, shared = Talk(server), [300] * 200
        talk.all(prompt=[*shared, 400], n_predict=1, id_slot=0)
        talk.all(prompt=[500], n_predict=1, id_slot=1)
        assert talk.all(prompt=[*shared, 401], n_predict=1, id_slot=1)[-1]["cache_n"] == 200
        assert len(re.findall(r"id +0 .*prompt cache save took", talk.debug_log())) == 2
