"""Conversations through /v1/chat/completions: real prompts, and filler for a server that takes no token ids."""

import math
import random
import secrets
from collections.abc import Callable
from typing import Any

from forkctl.measure.child import CellError
from forkctl.measure.drivers import _background, _common, _completion, _load, _stream
from forkctl.measure.drivers._client import Client, Refused
from forkctl.measure.drivers._load import Turn
from forkctl.measure.job import Job
from forkctl.runs.record import Prompt, Sample

PATH = "/v1/chat/completions"

_CONTINUE = "Continue this text at length:"
_NOTES = "Here are some notes, which you may not need.\n\n{}\n\nThat is the end of the notes.\n\n"
_PROBE_WORDS = 400
_TOKENS_A_WORD = 1.3  # for a server that counts nothing


def measure(job: Job, client: Client, model: str | None = None) -> Sample:
    """`model` is what a running server calls the model. It is None for a server that is started for the job."""
    return _Chat(job, client, model).measure()


def _said(text: str) -> Prompt:
    return Prompt(messages=({"role": "user", "content": text},))


def _after(text: str, prompt: Prompt) -> Prompt:
    first, *rest = prompt.messages
    return prompt.model_copy(
        update={"messages": (first | {"content": text + (first.get("content") or "")}, *rest)}
    )


class _Chat:
    def __init__(self, job: Job, client: Client, model: str | None) -> None:
        self._job, self._client, self._model = job, client, model
        self._extended = True
        """Whether the server takes, or at least ignores, the fields that llama-server adds to OpenAI's."""
        self._caveats: list[str] = []
        self._order = random.Random(job.seed).sample(job.prompts, len(job.prompts))
        self._text: Callable[[int, str], str] = _background.notes if job.prompts else _common.filler
        self._tokens_a_word = _TOKENS_A_WORD

    def measure(self) -> Sample:
        job, s = self._job, self._job.settings
        self._warm_up()
        prompt_test = (
            [self._ask(self._tagged(_said(self._sized(s.prompt, "prompt")), -1), 1)] if s.prompt else []
        )
        conversations = [self._script(number) for number in range(job.conversations)]
        load = _load.run(job, lambda number, slot: self._converse(conversations[number], number, slot))
        turns = prompt_test or (load.openings if job.prompts else [])
        prompt_speed = self._prompt_speed(turns, alone=bool(prompt_test))
        if any(turn.timings.get("draft_n") for turn in load.turns):
            self._warn_of_learnt_drafts()
        return _load.sample(job, load, {"prompt": prompt_speed}, self._caveats)

    def _warn_of_learnt_drafts(self) -> None:
        """llama-server's ngram-mod drafts from all that the process has seen, and no request can clear that."""
        job = self._job
        if self._model:
            self._caveats.append(
                "This server drafts. If it learns drafts from earlier answers, its speed may be overstated: "
                "let forkctl start it, which it does anew for each measurement."
            )
        elif 0 < len(job.prompts) < job.conversations * job.settings.turns:
            self._caveats.append(
                "Prompts were used twice in one process, and drafts may have come from their first answers: "
                "give more prompts, or fewer `requests`."
            )

    def _warm_up(self) -> None:
        """It also learns what the server takes, and how long its tokens are. No timed request has its text."""
        s, short = self._job.settings, self._tagged(_said(f"{_CONTINUE} {self._text(40, 'warm-up')}"), -1)
        try:
            first = self._ask(short, _load.WARM_UP_TOKENS, fixed=True)
        except Refused as refusal:
            if not self._model or refusal.status not in (400, 422):
                raise
            self._extended = False
            first = self._ask(short, _load.WARM_UP_TOKENS)
        words = min(_PROBE_WORDS, max(s.depth, s.prompt) // 2)
        if s.clock == "client" and words:
            longer = self._ask(self._tagged(_said(f"{_CONTINUE} {self._text(40 + words, 'probe')}"), -1), 1)
            if longer.start - first.start >= words / 2:
                self._tokens_a_word = (longer.start - first.start) / words

    def _sized(self, tokens: int, seed: str) -> str:
        """Text of that many tokens: exact to a word where the server can be asked, and otherwise estimated."""
        seed = f"{seed} {self._job.round}"
        words = math.ceil(tokens / self._tokens_a_word)
        if self._job.settings.clock == "program":
            for _ in range(3):
                words = math.ceil(words * tokens / len(self._client.tokenize(self._text(words, seed))))
        return self._text(words, seed)

    def _script(self, number: int) -> list[Prompt]:
        """What the user says in each turn of a conversation. A round goes on in the set where the last one ended."""
        job, s = self._job, self._job.settings
        if not job.prompts:
            texts = [
                self._sized(max(s.prompt if t else s.depth, 1), f"turn {number} {t}") for t in range(s.turns)
            ]
            first, *later = (_said(f"{_CONTINUE} {text}") for text in texts)
            return [self._tagged(first, number), *later]
        start = (job.round * job.conversations + number) * s.turns
        first, *later = (self._order[(start + turn) % len(self._order)] for turn in range(s.turns))
        if s.depth:
            first = _after(_NOTES.format(self._sized(s.depth, f"depth {number}")), first)
        is_repeat = number * s.turns >= len(self._order)
        return [self._tagged(first, number) if is_repeat or s.clock == "client" else first, *later]

    def _tagged(self, prompt: Prompt, number: int) -> Prompt:
        """A new beginning keeps a prompt out of any cache. A running server may have seen any seed before.

        The cells that are compared with such a server get a tag too, so that their prompts are as long.
        """
        draw = secrets.SystemRandom() if self._model else random.Random(_load.seed_of(self._job, number))
        return _after(f"[Request {draw.randrange(10**8, 10**9)}]\n", prompt)

    def _converse(self, script: list[Prompt], number: int, slot: int) -> list[Turn]:
        job, prompt, turns = self._job, script[0], list[Turn]()
        # A running server could draft an answer that it has sampled before, for another cell or an earlier run.
        own = {"seed": secrets.randbelow(1 << 31) if self._model else _load.seed_of(job, number)}
        for following in (*script[1:], None):
            turns.append(self._ask(prompt, job.settings.generate, not job.prompts, slot, bool(turns), **own))
            if following:
                answer = {"role": "assistant", "content": "".join(turns[-1].generation.answer)}
                messages = (*prompt.messages, answer, {"role": "user", "content": following.last_text})
                prompt = prompt.model_copy(update={"messages": messages})
        return turns

    def _ask(
        self, prompt: Prompt, most: int, fixed: bool = False, slot: int = 0, cached: bool = False, **more: Any
    ) -> Turn:
        """`fixed` asks for exactly `most` tokens. A real answer is left to end, since a model loops past its end."""
        job = self._job
        body: dict[str, Any] = {
            "messages": prompt.messages,
            "max_tokens": most,
            "seed": _load.seed_of(job, 0),
        }
        body |= {"stream_options": {"include_usage": True}} | more
        if prompt.tools:
            body["tools"] = prompt.tools
        if self._model:
            body["model"] = self._model
        if self._extended:
            body |= {"cache_prompt": cached, "timings_per_token": True}
            if fixed and _completion.ignores_eos(job):
                body["ignore_eos"] = True
        if job.settings.clock == "program":
            body["id_slot"] = slot
        sent, chunks = self._client.stream(body | job.request, PATH)
        generation = _stream.parse_chat(chunks)
        usage, timings = (generation.final.get(key, {}) for key in ("usage", "timings"))
        start = usage.get("prompt_tokens") or timings.get("prompt_n", 0) + timings.get("cache_n", 0)
        turn = Turn(_stream.count_of(start), sent, generation)
        self._judge(turn, prompt, most, cached)
        return turn

    def _judge(self, turn: Turn, prompt: Prompt, most: int, cached: bool) -> None:
        reported = _stream.reported_tokens(turn.generation)
        # A reasoning model's service may count its hidden tokens on top of the limit, but not without bound.
        if (counted := max([reported, *turn.generation.counts[-1:]])) > 4 * most + 4096:
            raise CellError(f"it counted {counted} tokens in an answer of at most {most}")
        if not reported:
            self._caveats.append("The server gives no token counts, so each event was counted as one token.")
        elif reported < most and turn.generation.final["finish_reason"] == "length":
            if not self._model:
                raise CellError(
                    f"the context ended after a prompt of {turn.start} tokens and {reported} of the answer; "
                    "lower `generate`, `depth` or `turns`, or raise -c in `args`"
                )
            self._caveats.append(
                "The server cut answers short, at its own limit or at the end of its context."
            )
        if not cached and 0 < turn.start < prompt.words / 2:
            self._caveats.append(
                "The server counts too few tokens for a prompt: it may have cut it to its context."
            )

    def _prompt_speed(self, turns: list[Turn], alone: bool) -> float | None:
        """On the client's clock a prompt takes until its first token, which holds only with no other request."""
        s = self._job.settings
        if s.clock == "program":
            tokens, ms = (sum(turn.timings[key] for turn in turns) for key in ("prompt_n", "prompt_ms"))
        elif alone or (s.concurrency == 1 and not s.rate):
            tokens = sum(turn.start for turn in turns)
            ms = (
                sum(min([*t.generation.times_ns[:1], t.generation.ended_ns]) - t.sent_ns for t in turns) / 1e6
            )
        else:
            return None
        return 1000 * tokens / ms if tokens else None
