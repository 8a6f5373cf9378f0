"""What each conversation of a measurement says: filler, or its part of the workload's prompts."""

import functools
import math
import random
import secrets
from collections.abc import Callable
from dataclasses import replace

from forkctl.measure.drivers import _background, _common
from forkctl.measure.job import Job
from forkctl.measure.traffic import Conversation, Message, Request

_CONTINUE = "Continue this text at length:"
_NOTES = "Here are some notes, which you may not need.\n\n{}\n\nThat is the end of the notes.\n\n"
_TOKENS_A_WORD = 1.3  # for a server that counts nothing
_HEAD = 64


class Script:
    def __init__(self, job: Job, count: Callable[[str], int] | None) -> None:
        """`count` gives the tokens of a text, if the server can be asked."""
        self._job, self._count = job, count
        self.tokens_a_word = _TOKENS_A_WORD
        self.is_trace = bool(job.traffic and job.traffic.longest.trace)
        self._text = _background.notes if job.traffic and not self.is_trace else _common.filler
        # A running server may have seen any seed before.
        self._salt = secrets.token_hex() if job.target.driver else f"{job.seed} {job.round}"
        self._block = functools.lru_cache(4096)(self._words_for)

    def untimed(self, words: int, name: str) -> Request:
        """No timed request begins like it."""
        return self._filler(f"{_CONTINUE} {self._text(words, name)}", name)

    def prompt_test(self) -> Request:
        return self._filler(self._sized(self._job.settings.prompt, "prompt"), "prompt")

    def conversation(self, number: int) -> Conversation:
        job, s = self._job, self._job.settings
        if not job.traffic:
            sizes = [max(s.prompt if turn else s.depth, 1) for turn in range(s.turns)]
            first, *later = (
                f"{_CONTINUE} {self._sized(n, f'turn {number} {t}')}" for t, n in enumerate(sizes)
            )
            return (
                self._filler(first, f"stream {number}"),
                *(replace(_said(t), follows=True) for t in later),
            )
        requests, repeat = job.conversation(number)
        notes = _NOTES.format(self._sized(s.depth, f"depth {number}")) if s.depth else ""
        # The cells that are compared with a running server get tags too, so that their prompts are as long.
        tag = f"pass {repeat}" if repeat or s.clock == "client" else None
        return tuple(own if own.follows else self._begun(self._spelt(own), notes, tag) for own in requests)

    def _filler(self, text: str, tag: str) -> Request:
        return self._begun(_said(text), "", tag)

    def _sized(self, tokens: int, seed: str) -> str:
        """Text of that many tokens: exact to a word where the server can be asked, and otherwise estimated."""
        seed = f"{seed} {self._job.round}"
        words = math.ceil(tokens / self.tokens_a_word)
        for _ in range(3):
            if self._count:
                words = math.ceil(words * tokens / self._count(self._text(words, seed)))
        return self._text(words, seed)

    def _spelt(self, request: Request) -> Request:
        if not request.trace:
            return request
        return replace(
            request,
            messages=_said(
                " ".join(self._block(*block) for block in request.trace.blocks(request.place))
            ).messages,
        )

    def _words_for(self, name: str, tokens: int) -> str:
        return _common.filler(max(round(tokens / self.tokens_a_word), 1), f"block {name}")

    def _begun(self, request: Request, notes: str, tag: str | None) -> Request:
        """A tag keeps a prompt out of the cache of an earlier pass or round. Prompts that begin alike get the same
        one, so that they still share their start. A template may put the tools first, so they get one too."""
        first, *rest = request.messages
        fields, content = request.fields, notes + first["content"]
        if tag:
            content = self._tag(tag, content[:_HEAD]) + content
            if fields.get("tools"):
                tool, *others = fields["tools"]
                text = self._tag(tag, tool["function"].get("name")) + (
                    tool["function"].get("description") or ""
                )
                fields = {
                    **fields,
                    "tools": [tool | {"function": tool["function"] | {"description": text}}, *others],
                }
        return replace(request, messages=(first | {"content": content}, *rest), fields=fields)

    def _tag(self, *parts: object) -> str:
        return f"[Request {random.Random(f'{self._salt} {parts}').randrange(10**8, 10**9)}]\n"


def starts_of(request: Request) -> set[str]:
    """A request can share a cached start only with one that has one of the same."""
    tools = request.fields.get("tools")
    return {request.messages[0]["content"][:_HEAD], *([repr(tools[0])] if tools else [])}


def after(earlier: Request, answer: str, request: Request) -> Request:
    """A request that follows, with all that came before it."""
    said: Message = {"role": "assistant", "content": answer}
    return replace(request, messages=(*earlier.messages, said, *request.messages), fields=earlier.fields)


def _said(text: str) -> Request:
    return Request(({"role": "user", "content": text},))
