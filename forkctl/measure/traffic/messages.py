"""Turns the messages and tools of each API into those of OpenAI's chat. Raises ValueError for what cannot be one.

`unsent` collects the name of whatever is left out.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from forkctl.measure.traffic import Message

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}
_KEPT = ("tool_calls", "tool_call_id", "name", "reasoning_content")
_READ = frozenset(("role", "from", "content", "value", "type", *_KEPT))


def convert(items: Iterable[Any], unsent: set[str]) -> list[Message]:
    found: list[Message] = []
    for item in items:
        kind = item.get("type") if isinstance(item, dict) and "role" not in item else None
        if kind == "function_call":  # the Responses API has an item for each call and each result
            if not found or found[-1]["role"] != "assistant":
                found.append({"role": "assistant", "content": ""})
            call = _call(item["call_id"], item["name"], item["arguments"])
            found[-1]["tool_calls"] = [*found[-1].get("tool_calls", ()), call]
        elif kind == "function_call_output":
            found.append(_result(item["call_id"], item["output"]))
        elif kind == "reasoning":
            unsent.add(kind)
        elif kind:
            raise ValueError(f"a chat request has no place for an item of the type {kind!a:.40}")
        else:
            found += _message(item, unsent)
    return found


def _message(item: Any, unsent: set[str]) -> Iterator[Message]:
    if not isinstance(item, dict) or item.keys().isdisjoint(("content", "value", "tool_calls")):
        raise ValueError("a message needs `role` and `content`, or `from` and `value`")
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if str(role).strip().lower() not in _ROLES:
        raise ValueError(f"the role {role!a:.40} is none of system, user, assistant and tool")
    unsent.update(key for key in item.keys() - _READ if item[key])
    message = {"role": _ROLES[str(role).strip().lower()], "content": ""} | {
        k: item[k] for k in _KEPT if item.get(k)
    }
    if not isinstance(content, list):
        yield message | {"content": text(content)}
        return
    rest, has_results = [], False
    for block in content:  # Anthropic has calls, results and thoughts among the text
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use":
            call = _call(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            message["tool_calls"] = [*message.get("tool_calls", ()), call]
        elif kind == "tool_result":
            has_results = True
            yield _result(block["tool_use_id"], block.get("content"))
        elif kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + text(block["thinking"])
        elif kind == "redacted_thinking":
            unsent.add(kind)
        else:
            rest.append(block)
    if rest or not has_results:
        yield message | {"content": text(rest)}


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> Message:
    return {"role": "tool", "content": text(content), "tool_call_id": call_id}


def text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ValueError("a message holds something other than text, such as an image")


def joined(messages: Iterable[Message]) -> list[Message]:
    """Many templates refuse a speaker who speaks twice in a row, as they do in collections of chats."""
    found: list[Message] = []
    for message in messages:
        if found and found[-1]["role"] == message["role"] and len(found[-1]) == len(message) == 2:
            found[-1] = message | {"content": f"{found[-1]['content']}\n\n{message['content']}"}
        else:
            found.append(message)
    return found


def tools(listed: Any, unsent: set[str]) -> list[dict[str, Any]]:
    """Those that the provider runs itself, such as a web search, have no definition to send."""
    listed = json.loads(listed) if isinstance(listed, str) else listed
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise ValueError("`tools` must be a list of tools")
    found = []
    for tool in listed:
        schema = tool.get("input_schema", tool.get("parameters"))
        if isinstance(tool.get("function"), dict):
            found.append(tool)
        elif schema is not None or tool.get("type") == "function":
            function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
            found.append({"type": "function", "function": function | {"parameters": schema or {}}})
        else:
            unsent.add(f"tools: {tool.get('name') or tool.get('type')}")
    return found


def tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict) or "function" in choice:
        return choice
    if "name" in choice:
        return {"type": "function", "function": {"name": choice["name"]}}
    return "required" if choice["type"] == "any" else choice["type"]
