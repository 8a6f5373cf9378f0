"""A running server as a BUILD, and through it the chat workload."""

import itertools
import json

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.measure.execute import lanes, pauses, resuming, schedule
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment
from forkctl.stats.summary import summarize
from forkctl.stats.verdicts import gate
from forkctl.studies import pages
from tests.measure.chat_server import measured


def timed(server):
    return [body for body in server.requests if body["max_tokens"] == 12]


def test_a_running_server_is_timed_by_the_client(server, create):
    server.tokens_an_event, server.pause, server.version = 3, 0.02, "0.9.1"
    folder = create(build=f"{server.url}/v1/")
    (sample,) = (m.sample for m in measured(folder))

    assert [stream.counts.tolist() for stream in sample.streams] == 2 * [[3, 6, 9, 12]]
    assert sample.clock == "client" and sample.tokens_per_second == pytest.approx(150)
    assert sample.metrics.keys() == {"generation", "cached", "ttft", "token_p99", "request", "stream_speed"}
    assert {body["model"] for body in server.requests} == {"small"}
    (facts,) = folder.manifest.builds.values()
    assert (facts.backend, facts.version) == ("remote", "Ollama 0.9.1")
    assert json.loads(pages.render(summarize(folder.read()), "json"))["cells"][0]["status"] == "ok"


def test_no_request_begins_like_an_earlier_one(server, create):
    measured(create(rounds=2, request={"top_k": [None, 40]}))
    bodies = timed(server)
    assert len({body["messages"][0]["content"][:24] for body in bodies}) == len(bodies) == 8
    assert sorted(body.get("top_k", 0) for body in bodies) == 4 * [0] + 4 * [40]
    asked = [body["messages"][-1]["content"][-40:] for body in bodies]
    assert asked[:2] == asked[2:4] and not set(asked[:4]) & set(asked[4:]), (
        "a round's cells share its prompts"
    )


def test_depth_and_turns_grow_one_conversation(server, create):
    (measurement,) = measured(create(depth=300, turns=3, requests=1, seed=1))  # it picks the prompt
    first, second, third = (body["messages"] for body in timed(server))
    assert second[: len(first)] == first and third[: len(second)] == second
    assert second[len(first)] == {"role": "assistant", "content": "".join(f" w{n}" for n in range(12))}
    assert 300 < len(first[0]["content"].split()) < 450 and 0.5 < measurement.metrics["cached"] < 0.67


def test_with_a_rate_the_wait_for_a_free_stream_counts_as_time_to_first_token(server, create):
    server.pause = 0.02
    (measurement,) = measured(create(rate=1000, requests=8, concurrency=2))
    assert len(measurement.sample.requests) == 8
    assert measurement.metrics["ttft"] > 12 * 20, "half of them waited for a whole answer or more"


def test_a_server_that_takes_only_openais_newest_fields_is_asked_with_them(server, create):
    server.fault = "strict"
    assert measured(create(prompts=None))[0].sample
    assert not any("ignore_eos" in body for body in server.requests)


@pytest.mark.parametrize("fault", [None, "loops"])
def test_looping_output_is_flagged(server, create, fault):
    server.fault, server.pause = fault, 0.0002
    assert measured(create(generate=100))[0].sample.loops == bool(fault)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("html", "no event"),
        ("wrong-shape", "AttributeError"),
        ("cut", "without a `finish_reason`"),
        ("no-stream", "broke off after 0 events"),
        ("silent", "time limit of 0.5 s"),
        ("trickle", "time limit of 0.5 s"),
    ],
)
def test_a_server_that_is_slow_or_answers_junk_fails_its_cell(server, create, fault, cause):
    folder = create(timeout="0.5s" if "limit" in cause else "60s")
    server.fault = fault
    assert cause in measured(folder)[0].failure


def test_a_server_that_goes_down_loses_nothing_that_was_measured(server, create):
    folder = create(rounds=2)
    schedule.measure(folder, [lanes.Lane()], rounds=[0])
    server.stop()
    before, after = measured(folder)
    assert before.sample and "cannot be reached" in after.failure


def test_a_server_that_is_down_is_refused_before_there_is_a_run(server, create, tmp_path):
    server.stop()
    with pytest.raises(ForkctlError, match="cannot be reached"):
        create()
    assert not (tmp_path / "run").exists()


def test_a_run_does_not_go_on_with_another_model(server, create):
    folder = create()
    server.models = ["large"]
    with pytest.raises(InputError, match="another version or model"):
        resuming.reopen(folder.path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "was given no model"),
        ({"model": "smal"}, "Did you mean `small`"),
        ({"model": "small", "args": "-t 2"}, "takes no `args`"),
        ({"model": "small", "driver": "bench"}, "the bench driver cannot measure"),
    ],
)
def test_what_a_running_server_cannot_do_is_refused(server, create, keys, message):
    server.models = ["small", "large"]
    with pytest.raises(InputError, match=message):
        create(**keys)


def test_a_servers_only_model_stands_for_a_file_but_not_for_another_name(server, create, small_gguf):
    with pytest.raises(InputError, match="has no model `llama3`"):
        create(model="llama3")
    assert "`small`, which is taken to be" in " ".join(create(model=str(small_gguf)).manifest.notes)


@pytest.mark.parametrize(
    ("base", "typed", "models"),
    [
        ("/v3", "/v3", ["small"]),
        ("/v3", "/v3/chat/completions", []),
        ("/proxy/v1", "/proxy/", []),
        ("/openai", "/openai", ["small"]),
        ("/openai", "/openai", []),
        ("", "", ["small"]),
    ],
)
def test_any_base_url_is_reached(server, create, base, typed, models):
    server.base, server.models = base, models
    folder = create(build=server.url + typed)
    assert measured(folder)[0].sample and folder.manifest.cells[0].usage.endswith(server.url + base)


def test_a_field_that_the_server_ignores_is_refused(server, create):
    server.version = "0.9.1"
    with pytest.raises(InputError, match="Ollama ignores `top_k`"):
        create(request={"top_k": [1, 40]})


@pytest.mark.parametrize("values", [0.1, [0, 0.1]])
def test_an_unknown_server_must_show_that_it_reads_a_field_that_is_not_openais(server, create, values):
    with pytest.raises(InputError, match="takes nonsense for `min_p`"):
        create(request={"min_p": values})
    assert not [note for note in create(request={"top_k": values}).manifest.notes if "field" in note]


def test_openais_fields_are_trusted_unless_the_server_checks_others_and_not_them(server):
    def plan(**request):
        return Experiment(
            matrix.load(None, {"build": server.url, "request": request}, on_gpu=False), None
        ).plan()

    plan(temperature=[0, 1], top_p=0.9)
    assert not server.requests, "nothing needs to be asked"
    plan(temperature=0, presence_penalty=[0, 1])
    server.reads = {"temperature", "seed"}
    plan(seed=1, response_format='{"type": "json_object"}')
    with pytest.raises(InputError, match="takes nonsense for `presence_penalty`"):
        plan(presence_penalty=1)


def test_a_measurement_that_is_paused_every_time_has_no_figures(server, create, monkeypatch):
    ticks = itertools.count(step=2)
    monkeypatch.setattr(pauses, "_clocks", lambda: (next(ticks), 0))
    (measurement,) = measured(create())
    assert "paused" in measurement.failure and not measurement.sample
    assert len(timed(server)) == 3 * 2


def test_streams_that_take_turns_have_the_speed_of_their_answers_and_not_of_the_load(server, create):
    server.slots, server.pause, server.reading = 1, 0.002, 1.5
    (measurement,) = measured(create(prompts=None, concurrency=2))
    assert measurement.metrics["generation"] == pytest.approx(500)


@pytest.mark.parametrize("context", [500, 980])
def test_a_prompt_that_the_server_cuts_fails_the_cell(server, create, context):
    server.context = context
    assert f"cut the prompt to {context} tokens" in measured(create(prompts=None, depth=1000))[0].failure


def test_answers_that_end_early_give_no_time_of_a_request(server, create):
    server.fault = "ends-early"
    (found,) = measured(create(prompts=None))
    assert "request" not in found.metrics and "ended answers before" in " ".join(found.sample.caveats)


def test_a_buffered_stream_has_no_speed_in_any_format_and_passes_no_gate(server, create):
    server.fault, server.pause = "buffers", 0.004
    folder = create(request={"top_p": [0.9, 1]}, rounds=2, requests=1)
    assert {name for m in measured(folder) for name in m.metrics} == {"ttft", "request", "cached"}
    summary = summarize(folder.read())
    shown = {name: pages.render(summary, name) for name in ("table", "md", "json", "csv", "html")}
    assert "held its tokens back" in " ".join(shown["table"].split())
    assert [cell["tokens_per_second"] for cell in json.loads(shown["json"])["cells"]] == [None, None]
    assert "nothing to judge" in gate(summary, 1)[0]
