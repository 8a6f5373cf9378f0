import json

import pytest

from forkctl.errors import InputError
from forkctl.measure.plan import prompts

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
}


@pytest.fixture
def load(tmp_path):
    def load_(content, name="p.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompts.load(name, tmp_path)

    return load_


def said(found):
    return [[(m["role"], m["content"]) for m in prompt.messages] for prompt in found.prompts]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_form_reads_alike_as_json_and_as_lines(load, form, encoding):
    records = [FORMS[form](text) for text in ASKED]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for content, name in ((lines, "p.jsonl"), (json.dumps(records, indent=2), "p.json")):
        assert said(load(content.encode(encoding), name)) == [[("user", text)] for text in ASKED]


def test_plain_text_is_one_prompt(load):
    assert said(load("{x} is a set.\r\n\r\nIs it?\r\n", "p.txt")) == [[("user", "{x} is a set.\n\nIs it?")]]


def test_what_is_left_out_is_said(load):
    silent = json.dumps({"messages": [{"role": "assistant", "content": "Hello"}]})
    found = load(silent + prompts.MAX_PROMPTS * '\n{"prompt": "a"}')
    assert len(found.prompts) == prompts.MAX_PROMPTS - 1
    assert "first 1,000" in found.notes[0] and "In 1 of" in found.notes[1]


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
        ("prompt\nWhy?\n", "p.csv", "sent whole"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_refused_with_its_place(load, content, name, message):
    with pytest.raises(InputError, match=message):
        load(content, name)


@pytest.mark.parametrize("name", prompts.BUILT_IN)
def test_the_built_in_sets_hold_distinct_questions(name):
    found = prompts.load(name).prompts
    assert len({prompt.model_dump_json() for prompt in found}) == len(found) >= 8
    assert all(prompt.messages[-1]["role"] in ("user", "tool") for prompt in found)
