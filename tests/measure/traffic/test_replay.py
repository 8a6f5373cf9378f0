"""A log is sent as it was."""

import json

import numpy as np
import pytest

from forkctl.errors import InputError
from forkctl.runs import outcome
from forkctl.stats.summary import summarize
from tests.measure.chat_server import measured
from tests.measure.traffic.test_files import chat, lines

TOOLS = [{"type": "function", "function": {"name": "ls", "description": 30 * "Lists. ", "parameters": {}}}]


@pytest.fixture
def replay(server, create, tmp_path):
    """The folder, and the requests that the server got after the warm-up."""

    def replay_(*records, **keys):
        (tmp_path / "log.jsonl").write_text(lines(*records))
        folder = create(**{"prompts": str(tmp_path / "log.jsonl"), "requests": None, "generate": None} | keys)
        measured(folder)
        return folder, [body for body in server.requests if body["max_tokens"] not in (1, 32)]

    return replay_


def test_each_request_keeps_its_order_fields_and_length(replay):
    own = {"temperature": 0, "response_format": {"type": "json_object"}, "seed": 5}
    log = [chat(*texts, max_tokens=5 + len(texts), **own) for texts in ("a", "b", "a1c", "b1d", "a1c2e")]
    folder, sent = replay(*log, request={"seed": 6})
    assert [(b["messages"][-1]["content"][-1], b["max_tokens"]) for b in sent] == [
        *(("a", 6), ("c", 8), ("e", 10)),
        *(("b", 6), ("d", 8)),
    ]
    assert all(body.items() >= (own | {"seed": 6}).items() and "cache_prompt" not in body for body in sent)
    assert folder.manifest.cells[0].settings.generate == 10


def test_generate_caps_the_lengths_and_says_so(replay):
    folder, sent = replay(chat("a", max_tokens=4), chat("b", max_tokens=5000), generate=8)
    assert [body["max_tokens"] for body in sent] == [4, 8]
    assert "holds 1 requests of log.jsonl to 8" in " ".join(folder.manifest.notes)


def test_a_conversation_uses_the_cache_and_no_round_that_of_another(replay):
    log = [chat(*texts, tools=TOOLS, max_tokens=4) for texts in ("a", "a1b", "a1b2c", "d")]
    folder, sent = replay(*log, rounds=2)
    assert len({json.dumps(body["tools"]) for body in sent}) == 2
    first, second = (m.metrics["cached"] for m in folder.read().measurements)
    assert 0.6 < first < 0.75 and second == pytest.approx(first, abs=0.06)


def test_later_turns_carry_the_servers_answer(replay):
    _, (first, second) = replay({"turns": ["Write.", "Again."]}, generate=2)
    later = [{"role": "assistant", "content": " w0 w1"}, {"role": "user", "content": "Again."}]
    assert second["messages"] == first["messages"] + later


def test_recorded_times_are_kept_with_conversations_side_by_side(server, replay):
    server.pause = 0.01
    times = {"a": 100, "b": 100.05, "a1c": 100.8}
    log = (chat(*texts, timestamp=at, max_tokens=40) for texts, at in times.items())
    folder, sent = replay(*log, rate="recorded", rounds=4)
    began = [[m.sample.window.began] for m in folder.read().measurements]
    late = np.reshape([body["at"] for body in sent], (4, 3)) - began - [0, 0.05, 0.8]
    assert late.min() >= 0 and late.min(axis=0).max() < 0.2, "a busy machine delays only some rounds"


def test_recorded_times_must_be_there(replay):
    with pytest.raises(InputError, match="needs the time of each request"):
        replay(chat("a", timestamp=1), chat("b"), rate="recorded")


def test_a_trace_shares_the_blocks_that_it_names(replay):
    trace = [{"input_length": 1000, "output_length": 4, "hash_ids": [1, last]} for last in (2, 3)]
    folder, sent = replay(*trace)
    assert [len(body["messages"][0]["content"].split()) for body in sent] == pytest.approx(
        [1000, 1000], abs=5
    )
    assert folder.read().measurements[0].metrics["cached"] == pytest.approx(0.256, abs=0.01)


def test_failed_requests_are_named_and_counted_and_spoil_the_percentile(replay):
    log = [chat("unwelcome" if n in (3, 7) else f"q{n}", max_tokens=3) for n in range(1, 21)]
    folder, sent = replay(*log, rounds=3, limits=["ttft=10s"])
    (cell,) = summarize(folder.read()).cells
    assert len(sent) == 60 and len(cell.failures) == 3 and outcome.failures(folder.read())
    assert cell.failures[0].failure.startswith("2 of 20 requests failed: log.jsonl:3: ")
    assert "ttft" in cell.metrics and "ttft_p95" not in cell.metrics
    window = cell.measurements[0].sample.window
    assert cell.metrics["goodput"].samples[0] == pytest.approx(18 / (window.ended - window.began))
