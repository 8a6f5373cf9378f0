"""Reads one item of a prompts file, in any of the forms that people have. Raises ValueError for a broken one."""

import json
import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from forkctl.measure.traffic import Message, Trace, fields, messages

MOST_TOKENS = 1 << 24

_LISTS = ("messages", "conversations", "conversation")
_LENGTHS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "output_length")
_TIMES = ("timestamp", "time", "ts", "start_time", "startTime", "created_at", "created")
_SESSIONS = ("session_id", "conversation_id")
# forkctl sets the first three itself. The rest only label an item or a route.
_NO_CONTENT = frozenset(
    ("model", "stream", "stream_options", "id", "custom_id", "question_id", "method", "url")
)
_TRACE_BLOCK = 512


@dataclass
class Item:
    messages: list[Message] = field(default_factory=list)
    later: list[str] = field(default_factory=list)
    """What the user says after each of the server's answers."""
    fields: dict[str, Any] = field(default_factory=dict)
    length: int | None = None
    at: float | None = None
    session: str | None = None
    trace: Trace | None = None
    is_logged: bool = False


class Reader:
    """Takes each key that it uses out of the record, so that what is left is what is not sent."""

    def __init__(self) -> None:
        self.unsent: set[str] = set()
        self.trimmed = 0
        """Items that lost a message of the model's, before the first question or after the last."""
        self._responses: dict[str, list[Message]] = {}

    def read(self, record: Any) -> Item | None:
        """None if nothing is said to the model."""
        record = _unwrapped(record)
        item, response = Item(is_logged="model" in record), _take(record, "response")
        item.session = None if (session := _take(record, *_SESSIONS)) is None else str(session)
        item.at = _seconds(_take(record, *_TIMES), in_ms="input_length" in record)
        item.length = _length(record, response)
        item.fields = self._fields(record)
        item.is_logged |= bool(item.fields.keys() - {"tools"} or item.length or item.at is not None)
        if "input_length" in record:
            self._trace(record, item)
        else:
            self._talk(record, item, response)
        if response is not None and not isinstance(response, dict):
            self.unsent.add("response")
        self.unsent.update(key for key in record.keys() - _NO_CONTENT if record[key] not in ("", [], {}))
        return item if item.messages or item.trace else None

    def _fields(self, record: dict[str, Any]) -> dict[str, Any]:
        found = {
            key: _typed(key, record.pop(key)) for key in sorted(record.keys() & fields.KNOWN - {"model"})
        }
        if listed := messages.tools(
            found.pop("tools", None) or _take(record, "functions") or [], self.unsent
        ):
            found["tools"] = listed
        if "tool_choice" in found:
            found["tool_choice"] = messages.tool_choice(found["tool_choice"])
        if stops := _take(record, "stop_sequences"):
            found["stop"] = stops
        if isinstance(found.get("reasoning"), dict) and "input" in record:
            found["reasoning_effort"] = found.pop("reasoning").get("effort")
        if isinstance(record.get("text"), dict) and "format" in record["text"]:
            schema = dict(record.pop("text")["format"])
            found["response_format"] = {"type": schema.pop("type")} | (
                {"json_schema": schema} if schema else {}
            )
        return {key: value for key, value in found.items() if value is not None}

    def _trace(self, record: dict[str, Any], item: Item) -> None:
        """Mooncake's form. Its blocks have 512 tokens, and those of other traces fewer."""
        tokens = _count(record.pop("input_length"), "input_length")
        names = record.pop("hash_ids", None) or []
        if not isinstance(names, list):
            raise ValueError("`hash_ids` must be a list")
        size = _TRACE_BLOCK
        while size > 1 and (len(names) - 1) * size >= tokens:
            size //= 2
        item.trace, item.is_logged = Trace(tokens, size, tuple(names)), True

    def _talk(self, record: dict[str, Any], item: Item, response: Any) -> None:
        system = [_take(record, key) for key in ("system", "system_prompt", "instructions")]
        said = messages.convert(self._said(record, item), self.unsent)
        if earlier := _take(record, "previous_response_id"):
            if earlier not in self._responses:
                raise ValueError("it goes on from a `previous_response_id` that no earlier `response` has")
            said = self._responses[earlier] + said
        if isinstance(response, dict) and isinstance(response.get("output"), list):
            self._responses[response["id"]] = said + messages.convert(response["output"], set())
        asking = [i for i, m in enumerate(said) if m["role"] == "tool" or _asks(m)]
        if not asking:
            return
        # Templates refuse a conversation that the model begins, unless a real client got away with it.
        first = 0 if item.is_logged else asking[0]
        kept = [m for i, m in enumerate(said) if first <= i <= asking[-1] or m["role"] == "system"]
        self.trimmed += len(kept) < len(said)
        item.messages = [{"role": "system", "content": messages.text(text)} for text in system if text] + kept
        if not item.is_logged:
            item.messages = messages.joined(item.messages)

    def _said(self, record: dict[str, Any], item: Item) -> list[Any]:
        if (listed := _take(record, *_LISTS)) is not None:
            if not isinstance(listed, list):
                raise ValueError("`messages` must be a list of messages")
            return listed
        if (turns := _take(record, "turns")) is not None:
            if not isinstance(turns, list) or not turns or not all(isinstance(t, str) and t for t in turns):
                raise ValueError("`turns` must be a list of what the user says")
            first, *item.later = turns
            return [{"role": "user", "content": first}]
        if record.keys().isdisjoint(("prompt", "instruction", "input")):
            raise ValueError(
                f"expected `prompt`, `messages`, `input` or `turns`, and found {list(record)!a:.100}"
            )
        for key in ("prompt", "input"):
            if isinstance(record.get(key), list):
                return list(record.pop(key))
        parts = [
            messages.text(record.pop(key, None)) for key in ("instruction", "prompt", "context", "input")
        ]
        if not (asked := "\n\n".join(part for part in parts if part.strip())):
            raise ValueError("the prompt is empty")
        history = [
            turn
            for pair in record.pop("history", None) or []
            for turn in ([pair] if isinstance(pair, dict) else _exchange(*pair))
        ]
        return [*history, {"role": "user", "content": asked}]


def _asks(message: Message) -> bool:
    return message["role"] == "user" and bool(message["content"]) and not message["content"].isspace()


def _exchange(asked: str, answered: str) -> list[Message]:
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]


def _unwrapped(given: Any) -> dict[str, Any]:
    """A batch file or a proxy's log has the request inside its line. A null is as good as no key."""
    if not isinstance(given, dict):
        return {"prompt": given}
    record = {key: value for key, value in given.items() if value is not None}
    for key in ("request", "body", "params", "request_body"):
        inner = record.get(key)
        if isinstance(inner, str) and inner.startswith("{"):
            inner = json.loads(inner)
        if isinstance(inner, dict):
            del record[key]
            return _unwrapped(record | inner)
    return record


def _take(record: dict[str, Any], *keys: str) -> Any:
    return next((record.pop(key) for key in keys if key in record), None)


def _typed(key: str, value: Any) -> Any:
    """An export may have put a sampler's numbers in quotes, and a server tells 0.5 from "0.5"."""
    is_number = isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d{0,18})(\.\d+)?", value)
    return json.loads(value) if is_number and key not in ("stop", "user") else value


def _length(record: dict[str, Any], response: Any) -> int | None:
    """The length that the answer had, where the log tells it, and otherwise the request's limit."""
    usage = _take(record, "usage") or (response.get("usage") if isinstance(response, dict) else None) or {}
    given = [(key, usage.get(key)) for key in ("completion_tokens", "output_tokens")]
    given += [(key, record.pop(key, None)) for key in _LENGTHS]
    return next((_count(value, key) for key, value in given if value not in (None, 0, -1)), None)


def _count(value: Any, key: str) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) not in (int, float) or not 1 <= value <= MOST_TOKENS or value % 1:
        raise ValueError(f"`{key}` must be a number of tokens from 1 to {MOST_TOKENS:,}, not {value!a:.40}")
    return int(value)


def _seconds(value: Any, in_ms: bool) -> float | None:
    """A number that is too large to be seconds since 1970 is in a thousandth, millionth or billionth of them."""
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        try:
            moment = datetime.fromisoformat(value.strip())
        except (AttributeError, ValueError):
            raise ValueError(
                f"the time {value!a:.40} is neither a number nor like 2026-01-31T09:30:00Z"
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= number < math.inf:
        raise ValueError(f"{value!a:.40} is no time")
    if in_ms and number < 1e11:
        return number / 1000
    while number >= 1e11:
        number /= 1000
    return number
