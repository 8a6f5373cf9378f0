"""Reads the prompts of a workload: a built-in set, or a file in one of the forms that people have."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import ruamel.yaml

from forkctl.errors import InputError, suggest
from forkctl.runs.record import Prompt
from forkctl.typed import resolve_path
from forkctl.userfile import decode

BUILT_IN = ("chat", "code", "agent")
MAX_BYTES = 64 << 20
MAX_PROMPTS = 1000

_FORMS = (
    'A prompts file is plain text (one prompt), or JSON or JSON Lines of {"prompt": ...}, {"messages": [...]} or '
    '{"conversations": [...]}.'
)
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".yaml", ".yml")
_LOOKS_LIKE_JSON = re.compile(
    r'\s*[\[{].{0,2000}?"(prompts?|messages|conversations|role|instruction)"\s*:', re.DOTALL
)
_SPACE = re.compile(r"\s*")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    notes: tuple[str, ...] = ()


def load(name: str, base: Path = Path()) -> PromptSet:
    """`name` is a built-in set, or a path relative to `base`."""
    if name in BUILT_IN:
        records = ruamel.yaml.YAML(typ="safe").load(
            resources.files(__package__).joinpath(f"prompt_sets/{name}.yaml").read_bytes()
        )
        return PromptSet(tuple(prompt for record in records if (prompt := _prompt(record))))
    path = resolve_path(name, base)
    text = _read(path, name)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _LOOKS_LIKE_JSON.match(text):
        return PromptSet((Prompt(messages=({"role": "user", "content": text.strip()},)),))
    found = list(itertools.islice(_prompts_in(text, path), MAX_PROMPTS + 1))
    prompts = tuple(prompt for prompt in found[:MAX_PROMPTS] if prompt)
    if not prompts:
        raise InputError(f"{path} holds no prompt.", _FORMS)
    notes = (
        [f"Only the first {MAX_PROMPTS:,} prompts of {path.name} are used."] if found[MAX_PROMPTS:] else []
    )
    if silent := found[:MAX_PROMPTS].count(None):
        notes.append(
            f"In {silent} of the conversations of {path.name} the user says nothing, so they are left out."
        )
    return PromptSet(prompts, tuple(notes))


def _read(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "Check the path." if path.suffix or "/" in name else suggest(name, BUILT_IN)
        raise InputError(f"Cannot read the prompts in {path}: {error.strerror}.", hint) from None
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path} is over {MAX_BYTES >> 20} MB, the limit for a prompts file.",
            f"Keep its first {MAX_PROMPTS:,} prompts; no more are used.",
        )
    if path.suffix.lower() in _TABLES:
        raise InputError(
            f"{path} would be sent whole, as one prompt.", f"{_FORMS} Convert it, or call it .txt."
        )
    text, _ = decode(content)
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty.", _FORMS)
    return re.sub(r"\r\n?", "\n", text)


def _prompts_in(text: str, path: Path) -> Iterator[Prompt | None]:
    """JSON and JSON Lines are both values that follow one another."""
    decoder, end = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number = 0
        try:
            value, end = decoder.raw_decode(text, start)
            records = value.get("prompts", [value]) if isinstance(value, dict) else value
            for record in records if isinstance(records, list) and not _are_messages(records) else [records]:
                number += 1
                yield _prompt(record)
        except json.JSONDecodeError as error:
            rest = text[error.pos : error.pos + 30].partition("\n")[0]
            place = f"{rest!a} (column {error.colno})" if rest else "the end of the line"
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise InputError(f"{path}:{error.lineno}: not valid JSON: {cause} at {place}.", _FORMS) from None
        except RecursionError:
            raise InputError(f"{path} is nested too deeply.", _FORMS) from None
        except ValueError as error:
            line = text.count("\n", 0, start) + 1
            raise InputError(
                f"{path}:{line}: {f'item {number}: ' if number > 1 else ''}{error}.", _FORMS
            ) from None


def _are_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _prompt(record: Any) -> Prompt | None:
    """A conversation is sent as far as the last thing said to the model. None if nothing was."""
    if not isinstance(record, dict):
        record = {"prompt": record}
    elif isinstance(record.get("body"), dict):  # a line of OpenAI's batch files
        record = record["body"]
    key = next(
        (key for key in ("messages", "conversations", "conversation", "prompt") if key in record), None
    )
    if key is None and "instruction" not in record:
        raise ValueError(f"expected `prompt`, `messages` or `conversations`, and found {list(record)!a:.100}")
    said = record[key] if key else f"{_text(record['instruction'])}\n\n{_text(record.get('input'))}".strip()
    if isinstance(said, str) and key in ("prompt", None):
        if not said.strip():
            raise ValueError("the prompt is empty")
        said = [{"role": "user", "content": said}]
    if not isinstance(said, list):
        raise ValueError(f"`{key}` must be {'text' if key == 'prompt' else 'a list of messages'}")
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    messages = [_message(message) for message in (*system, *said)]
    asking = [i for i, m in enumerate(messages) if m["role"] in ("user", "tool") and m["content"].strip()]
    if not asking:
        return None
    # Templates refuse a conversation that the model begins.
    kept = [m for i, m in enumerate(messages[: asking[-1] + 1]) if i >= asking[0] or m["role"] == "system"]
    tools = record.get("tools")
    prompt = {
        "messages": kept,
        "tools": [t for t in tools if isinstance(t, dict)] if isinstance(tools, list) else [],
    }
    try:
        json.dumps(prompt, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("it holds half of a surrogate pair, or a number that is not finite") from None
    return Prompt.model_validate(prompt)


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not message.keys() & {"content", "value", "tool_calls"}:
        raise ValueError("a message needs `role` and `content`, or `from` and `value`")
    role = message.get("role", message.get("from"))
    if str(role).lower() not in _ROLES:
        raise ValueError(f"the role {role!a:.40} is none of system, user, assistant and tool")
    extras = {key: message[key] for key in ("tool_calls", "tool_call_id", "name") if message.get(key)}
    return {
        "role": _ROLES[str(role).lower()],
        "content": _text(message.get("content", message.get("value"))),
    } | extras


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ValueError("a message holds something other than text, such as an image")
