"""The requests of a workload: a built-in set, a file of prompts, or a log to replay."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from forkctl.runs.record import PromptFile

Message = dict[str, Any]
"""As in OpenAI's chat requests, with text as its content. Requests share them, so none is ever changed."""


@dataclass(frozen=True, slots=True)
class Trace:
    """Stands for a prompt whose text was not recorded. Prompts share a start as far as they share `names`."""

    tokens: int
    block: int
    """The tokens that one name stands for."""
    names: tuple[object, ...]

    def blocks(self, own: str) -> Iterator[tuple[str, int]]:
        """The name and the tokens of each. `own` goes into the names that the trace lacks."""
        for index, start in enumerate(range(0, self.tokens, self.block)):
            name = str(self.names[index]) if index < len(self.names) else f"{own} {index}"
            yield name, min(self.block, self.tokens - start)


@dataclass(frozen=True, slots=True)
class Request:
    messages: tuple[Message, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Its tools, schema and sampler."""
    place: str = "the request"
    """Where a user finds it, such as `log.jsonl:7`."""
    length: int | None = None
    """The most tokens that its answer may have."""
    at: float | None = None
    """When it was sent, in seconds."""
    follows: bool = False
    """Whether its messages go after the request before it, and after the answer that the server gives to that."""
    trace: Trace | None = None
    words: int = 0
    """A tokenizer makes at least about this many tokens of it."""
    size: int = 0
    """In bytes, with its tools."""


Conversation = tuple[Request, ...]


@dataclass(frozen=True)
class Traffic:
    conversations: tuple[Conversation, ...]
    is_log: bool = False
    """Whether these are requests as a client sent them, and not only things to ask."""
    file: PromptFile | None = None
    """None for a built-in set, which is not private."""
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def requests(self) -> list[Request]:
        return [request for conversation in self.conversations for request in conversation]

    @functools.cached_property
    def most_turns(self) -> int:
        return max(map(len, self.conversations))

    @functools.cached_property
    def longest(self) -> Request:
        return max(self.requests, key=lambda request: request.words)

    @functools.cached_property
    def most_bytes(self) -> int:
        return max(request.size for request in self.requests)

    @functools.cached_property
    def most_following(self) -> int:
        """The most turns of one conversation that carry the server's own answers."""
        return max(sum(request.follows for request in own) for own in self.conversations)

    @functools.cached_property
    def field_names(self) -> list[str]:
        return sorted({name for request in self.requests for name in request.fields})

    @functools.cached_property
    def seconds(self) -> float | None:
        """From its first request to its last. None unless each conversation has a time."""
        times = [request.at for request in self.requests if request.at is not None]
        return None if any(own[0].at is None for own in self.conversations) else max(times) - min(times)
