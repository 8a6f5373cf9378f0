"""Finds the conversations among a log's requests, and stores each message once however often it is sent again."""

import collections
import json
import math
from dataclasses import replace
from typing import Any, NamedTuple

from forkctl.measure.traffic import Conversation, Message, Request
from forkctl.measure.traffic.items import Item

_BYTES_A_TOKEN = 2  # as a context is sized from a prompt's bytes


class _Stored(NamedTuple):
    value: dict[str, Any]
    words: int
    size: int


class Store:
    def __init__(self) -> None:
        self._messages: dict[object, _Stored] = {}
        self._fields: dict[str, _Stored] = {}
        self._last_fields = _Stored({}, 0, 0)

    def requests(self, item: Item, place: str) -> Conversation:
        """Raises ValueError for what JSON cannot carry."""
        if item.fields != self._last_fields.value:  # a client sends the same tools again and again
            text = json.dumps(item.fields)
            self._last_fields = self._fields.get(text) or _Stored(item.fields, 0, _size(item.fields))
            self._fields[text] = self._last_fields
        stored, traced = list(map(self._message, item.messages)), item.trace.tokens if item.trace else 0
        found = [
            Request(
                tuple(message.value for message in stored),
                self._last_fields.value,
                place,
                item.length,
                item.at,
                trace=item.trace,
                words=sum(message.words for message in stored) + traced,
                size=sum(m.size for m in stored) + self._last_fields.size + _BYTES_A_TOKEN * traced,
            )
        ]
        for text in item.later:
            last, (message, words, size) = found[-1], self._message({"role": "user", "content": text})
            found.append(
                replace(
                    last,
                    messages=(message,),
                    follows=True,
                    at=None,
                    words=last.words + words,
                    size=last.size + size,
                )
            )
        return tuple(found)

    def _message(self, message: Message) -> _Stored:
        extras = [value for key, value in message.items() if key != "content"]
        key = (message["content"], repr(extras))
        if key not in self._messages:
            self._messages[key] = _Stored(message, len(message["content"].split()), _size(message))
        return self._messages[key]


def _size(value: dict[str, Any]) -> int:
    try:
        return len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("it holds half of a surrogate pair, or a number that is not finite") from None


def group(items: list[tuple[str | None, Conversation]]) -> tuple[Conversation, ...]:
    """Each item comes with the name of its session, if the file gives one.

    Otherwise a request belongs to the conversation whose last request it extends. Failing that, it is an edit of
    the conversation with which it shares the longest start. System messages do not count, since they may hold the
    time, and only a conversation that has grown can be edited, since examples before a question are shared too.
    """
    if all(requests[0].at is not None for _, requests in items):  # a log is written as the answers end
        items = sorted(items, key=lambda item: item[1][0].at or -math.inf)
    found: list[list[Request]] = []
    named: dict[str, int] = {}
    starts: dict[
        tuple[int, int], int
    ] = {}  # a number for each list of messages, by its start and last message
    ending_at: dict[int, dict[int, None]] = collections.defaultdict(dict)
    end_of: dict[int, int] = {}
    grown_through: dict[int, int] = {}
    for session, requests in items:
        path = [0]
        for message in requests[0].messages if session is None and len(requests) == 1 else ():
            if message["role"] != "system":
                path.append(starts.setdefault((path[-1], id(message)), len(starts) + 1))
        if session is not None:
            number = named.setdefault(session, len(found))
        else:
            shared = path[-2:0:-1]
            extended = (next(iter(ending_at[start])) for start in shared if ending_at.get(start))
            edited = (grown_through[start] for start in path[:0:-1] if shared and start in grown_through)
            number = next(extended, next(edited, len(found)))
        if number == len(found):
            found.append([])
        else:
            ending_at[end_of[number]].pop(number)
            grown_through.update(dict.fromkeys(path[1:], number))
        found[number] += requests
        end_of[number] = path[-1]
        ending_at[path[-1]][number] = None
    return tuple(map(tuple, found))
