import itertools
import json
import random

import pytest

from forkctl.errors import InputError
from forkctl.measure.traffic import files as prompts

ASKED = ["Why is the sky blue?", "Übersetze: 猫"]
FORMS = {
    "prompt": lambda text: {"prompt": text},
    "string": lambda text: text,
    "messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "parts": lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
    "sharegpt": lambda text: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "."}]
    },
    "batch": lambda text: {"custom_id": "1", "body": {"messages": [{"role": "user", "content": text}]}},
    "alpaca": lambda text: {"instruction": text, "input": "", "output": "."},
    "responses": lambda text: {"model": "m", "input": text},
    "mt-bench": lambda text: {"question_id": 1, "turns": [text]},
    "proxy": lambda text: {"request": json.dumps({"messages": [{"role": "user", "content": text}]})},
}


@pytest.fixture
def load(tmp_path):
    def load_(content, name="p.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompts.load(name, tmp_path)

    return load_


def said(found):
    return [[(m["role"], m["content"]) for m in prompt.messages] for prompt in found.requests]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_form_reads_alike_as_json_and_as_lines(load, form, encoding):
    records = [FORMS[form](text) for text in ASKED]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for content, name in ((lines, "p.jsonl"), (json.dumps(records, indent=2), "p.json")):
        assert said(load(content.encode(encoding), name)) == [[("user", text)] for text in ASKED]


def test_plain_text_is_one_prompt(load):
    assert said(load("{x} is a set.\r\n\r\nIs it?\r\n", "p.txt")) == [[("user", "{x} is a set.\n\nIs it?")]]


def test_text_that_quotes_json_is_text(load):
    for text in (
        '[INST] Explain {"role": "admin"} [/INST]',
        '{"prompt": "a"} is what I sent. Why?',
        "[1] Why?",
    ):
        assert said(load(text, "p.txt")) == [[("user", text)]]
    assert said(load('{"prompt": "a"}\n{"prompt": "b"}', "p.log")) == [[("user", "a")], [("user", "b")]]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def chat(*texts, **more):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)], **more}


def test_what_is_left_out_is_said(load):
    silent = {"messages": [{"role": "assistant", "content": "Hello"}]}
    found = load(lines(silent, chat("a", "b"), chat("c", api_key="k", n=2)))
    assert [request.fields for request in found.requests] == [{}, {}]
    nothing, trimmed, unsent = found.notes
    assert "In 1 of" in nothing and "In 1 of" in trimmed and "`api_key`, `n`" in unsent


def test_every_text_of_a_data_set_is_sent(load):
    record = {
        "instruction": "Sum up.",
        "context": "Text.",
        "system_prompt": "Be brief.",
        "history": [["q", "a"]],
    }
    assert said(load(lines(record))) == [
        [("system", "Be brief."), ("user", "q"), ("assistant", "a"), ("user", "Sum up.\n\nText.")]
    ]
    assert said(load(lines({"system": "s", "prompts": ["a"]}))) == [[("system", "s"), ("user", "a")]]
    twice = {"conversations": [{"from": "human", "value": text} for text in "ab"]}
    assert said(load(lines(twice))) == [[("user", "a\n\nb")]]


def test_one_request_reads_alike_from_each_api(load):
    schema, asked = {"type": "object"}, {"role": "user", "content": "List it."}
    call = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": '{"dir": "."}'}}
    openai = {
        "messages": [
            {"role": "system", "content": "Help."},
            asked,
            {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
            {"role": "tool", "content": "a.py", "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": {"name": "ls", "parameters": schema}}],
        "tool_choice": "required",
        "max_completion_tokens": 9,
    }
    use = {"type": "tool_use", "id": "c1", "name": "ls", "input": {"dir": "."}}
    anthropic = {
        "system": [{"type": "text", "text": "Help."}],
        "messages": [
            asked,
            {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "a.py"}]},
        ],
        "tools": [{"name": "ls", "input_schema": schema}],
        "tool_choice": {"type": "any"},
        "max_tokens": 9,
    }
    responses = {
        "instructions": "Help.",
        "input": [
            asked,
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Looking."}],
            },
            {"type": "function_call", "call_id": "c1", **call["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "a.py"},
        ],
        "tools": [{"type": "function", "name": "ls", "parameters": schema}],
        "tool_choice": "required",
        "max_output_tokens": 9,
    }
    for record in (openai, anthropic, responses):
        found = load(lines(record | {"temperature": 0}))
        (request,) = found.requests
        assert (list(request.messages), request.length, found.notes) == (openai["messages"], 9, ())
        assert request.fields == {"tools": openai["tools"], "tool_choice": "required", "temperature": 0}


def test_a_response_goes_on_from_the_one_that_it_names(load):
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]}]
    first = {
        "request": {"input": "a"},
        "response": {"id": "r1", "output": output, "usage": {"output_tokens": 7}},
    }
    found = load(lines(first, {"input": "c", "previous_response_id": "r1"}))
    assert said(found)[1] == [("user", "a"), ("assistant", "b"), ("user", "c")]
    assert [[request.length for request in own] for own in found.conversations] == [[7, None]]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (["a", "b", "a1c", "b1c", "a1c2d"], [[1, 3, 5], [2, 4]]),
        (["a", "a", "a1b", "a2b"], [[1, 3], [2, 4]]),  # two users who begin alike
        (["a", "a1b", "a1b2c", "a1X2c3d", "a1X2c3d4e"], [[1, 2, 3, 4, 5]]),  # an edit
        (["a1b", "a1c", "a1d"], [[1], [2], [3]]),  # an example before each question
    ],
)
def test_the_conversations_of_a_log_are_found(load, log, expected):
    found = load(lines(*(chat(*texts, system=f"It is {n}.") for n, texts in enumerate(log))))
    assert [[int(r.place.split(":")[1]) for r in own] for own in found.conversations] == expected


def test_named_sessions_and_times_decide_the_order(load):
    found = load(lines(*(chat(t, session_id=1, timestamp=at) for t, at in (("b", 9), ("a", 4)))))
    assert len(found.conversations) == 1 and said(found) == [[("user", "a")], [("user", "b")]]


@pytest.mark.parametrize(
    "times",
    [(0, 1.5), ("2026-01-31T09:30:00Z", "2026-01-31 10:30:01.5+01:00"), (1.8e12, 1.8e12 + 1500)],
)
def test_times_are_read_as_logs_write_them(load, times):
    assert load(lines(*(chat("a", timestamp=at) for at in times))).seconds == pytest.approx(1.5)


def test_a_trace_has_blocks_and_milliseconds(load):
    trace = [
        {"timestamp": at, "input_length": 600, "output_length": 5, "hash_ids": [7, at]} for at in (0, 250)
    ]
    second = load(lines(*trace)).requests[1]
    assert (list(second.trace.blocks("")), second.at, second.length) == ([("7", 512), ("250", 88)], 0.25, 5)


def test_a_log_holds_each_message_once(load):
    first, second = load(lines(chat("a"), chat("a", "b", "c"))).requests
    assert first.messages[0] is second.messages[0]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "p.txt", "is empty"),
        ("[]", "p.json", "holds no prompt"),
        (
            '{"prompt": "a"}\n{"prompt": "b',
            "p.jsonl",
            r"p.jsonl:2: not valid JSON: Unterminated string at '.b'",
        ),
        ('[{"prompt": "a"},\n // {"prompt": "b"}\n]', "p.json", r":2: not valid JSON.* at '// .*column 2"),
        ('{"prompt": "a"}\n{"question": "b"}', "p.jsonl", r":2: expected `prompt`.*question"),
        ('[{"prompt": "a"}, {"prompt": " "}]', "p.json", "item 2: the prompt is empty"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "p.json", "an image"),
        ('{"prompt": "\\ud800"}', "p.json", "surrogate"),
        (100_000 * "[", "p.json", "nested too deeply"),
        (b"GGUF\3\0\0\0\xff", "p.txt", "not UTF-8"),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "p.jsonl", ":2: .*never closed"),
        ('\n{"prompt": "a", "max_tokens": "many"}', "p.jsonl", ":2: `max_tokens` must be"),
        ('{"prompt": "a", "timestamp": "01/02/2026"}', "p.jsonl", ":1: the time"),
        ('{"input": [{"type": "function_call_output"}]}', "p.jsonl", ":1: .*lacks `call_id`"),
        ('{"input": "a", "previous_response_id": "r1"}', "p.jsonl", ":1: .*previous_response_id"),
        ("prompt\nWhy?\n", "p.csv", "sent whole"),
    ],
    ids=range(16),
)
def test_a_broken_file_is_refused_with_its_place(load, content, name, message):
    with pytest.raises(InputError, match=message):
        load(content, name)


@pytest.mark.parametrize("name", prompts.BUILT_IN)
def test_the_built_in_sets_hold_distinct_questions(name):
    found = prompts.load(name)
    assert len({repr(request.messages) for request in found.requests}) == len(found.requests) >= 16
    assert all(request.messages[-1]["role"] in ("user", "tool") for request in found.requests)
    assert not found.notes


def test_the_agent_set_grows_with_tools_and_is_edited_once():
    for session in prompts.load("agent").conversations:
        extends = [b.messages[: len(a.messages)] == a.messages for a, b in itertools.pairwise(session)]
        assert len(session) == 8 and extends.count(False) == 1 and session[0].fields["tools"]


def test_numbers_in_quotes_are_numbers(load):
    (request,) = load(lines(chat("a", temperature="0.5", max_tokens="7", stop="1"))).requests
    assert (request.fields, request.length) == ({"temperature": 0.5, "stop": "1"}, 7)


def test_any_value_in_any_place_is_read_or_refused_with_its_line(load):
    keys = "messages input turns prompt history system tools tool_choice text reasoning usage response body timestamp"
    keys += (
        " role content type name output input_length hash_ids max_tokens previous_response_id format function"
    )
    draw, leaves = (
        random.Random(0),
        [None, "", "user", "tool_use", "function_call", "{", 3, -2.5, True, 10**400],
    )

    def value(depth):
        kind = draw.random() if depth else 0
        if kind < 0.4:
            return draw.choice(leaves)
        inner = [value(depth - 1) for _ in range(draw.randrange(4))]
        return inner if kind < 0.6 else {draw.choice(keys.split()): each for each in inner}

    refusals = []
    for _ in range(1500):
        try:
            load("\n" + lines(chat("a") | {draw.choice(keys.split()): value(3)}))
        except InputError as error:
            refusals.append(error.message)
    assert 0 < len(refusals) < 1500 and all(":2: " in text or "holds no prompt" in text for text in refusals)
