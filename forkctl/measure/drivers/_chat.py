"""Conversations through chat completions: real prompts, and filler for a server that takes no token ids."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import httpx

from forkctl.measure import privacy
from forkctl.measure.child import CellError
from forkctl.measure.drivers import _figures, _load, _script, _stream, _timing
from forkctl.measure.drivers._client import Client, Refused
from forkctl.measure.drivers._load import Failed, Turn
from forkctl.measure.job import Job
from forkctl.measure.traffic import Request
from forkctl.runs.record import Sample

PATH = "/v1/chat/completions"

_SHORT_WORDS, _PROBE_WORDS = 40, 400
_LEAST_CUT_BYTES = 2000  # no server's context is smaller
_MORE = " and so on" * 4
_TRIALS = 3
_LEARNT_TOKENS = 128  # ngram-mod makes no short drafts
_DRAFT_TRIALS = 4
# A sampled answer parts from its repeat as soon as a draft's batch rounds otherwise.
_GREEDY = {"temperature": 0}


@dataclass(frozen=True)
class Running:
    """A server that was running already."""

    model: str
    url: str
    is_llama: bool


def measure(job: Job, client: Client, running: Running | None = None) -> Sample:
    return _Chat(job, client, running).measure()


class _Chat:
    def __init__(self, job: Job, client: Client, running: Running | None) -> None:
        self._job, self._client, self._running = job, client, running
        exact = job.settings.clock == "program"
        self._script = _script.Script(job, (lambda text: len(client.tokenize(text))) if exact else None)
        self._dialects = list(_dialects())[: None if running else 1]
        """The first is the one that the server has not refused."""
        self._holds_back = self._counts_prompts = False
        self._starts: set[str] = set()
        self._longest: tuple[int, Request, Turn] | None = None

    def measure(self) -> Sample:
        job, s = self._job, self._job.settings
        self._warm_up()
        prompt_test = [self._ask(self._script.prompt_test(), 1)] if s.prompt else []
        # A trace's text is made only when it is needed, since all of it could fill the memory.
        ready = (
            {}
            if self._script.is_trace
            else {n: self._script.conversation(n) for n in range(job.conversations)}
        )

        def converse(number: int, slot: int, wait: _load.Wait) -> Iterator[Turn | Failed]:
            return self._converse(ready.get(number) or self._script.conversation(number), number, slot, wait)

        load = _load.run(job, converse)
        self._refuse_cut_prompt()
        self._refuse_learnt_drafts(load)
        alone = s.concurrency == 1 and not s.rate
        reading = prompt_test or (load.turns if job.traffic and (alone or s.clock == "program") else [])
        return _figures.sample(job, load, _figures.prompt_speed(reading, s.clock))

    def _refuse_learnt_drafts(self, load: _load.Load) -> None:
        """llama-server's ngram-mod drafts from all that the process has seen, and no request can clear that."""
        job = self._job
        if not any(turn.timings.get("draft_n") for turn in load.turns):
            return
        if self._running:
            if self._learns_drafts():
                raise CellError(
                    "it drafts from its earlier answers, so let forkctl start it anew for each measurement"
                )
            return
        learns = any("ngram-mod" in word or word == "--spec-default" for word in job.settings.args)
        if learns and job.traffic and job.conversation(job.conversations - 1)[1]:
            raise CellError(
                "prompts were used twice, and ngram-mod drafts from their first answers; "
                "give more prompts, or fewer `requests`"
            )

    def _learns_drafts(self) -> bool:
        """Whether an answer's repeat is drafted much better. Rounding or a loop may hide that in one trial."""
        for trial in range(_DRAFT_TRIALS):
            request = self._script.untimed(_SHORT_WORDS, f"drafts {trial}")
            twice = [self._ask(request, _LEARNT_TOKENS, fixed=True, fields=_GREEDY) for _ in range(2)]
            first, again = (turn.timings.get("draft_n_accepted", 0) for turn in twice)
            if again - first > _LEARNT_TOKENS / 3:
                return True
            if again == first > _LEARNT_TOKENS / 3:  # as a draft model does it
                break
        return False

    def _warm_up(self) -> None:
        """It also learns what the server takes, whether it streams, and how long its tokens are."""
        s, script = self._job.settings, self._script
        while True:
            try:
                first = self._ask(script.untimed(_SHORT_WORDS, "warm-up"), _load.WARM_UP_TOKENS, fixed=True)
                break
            except Refused as refusal:
                if refusal.status not in (400, 422) or len(self._dialects) == 1:
                    raise
                del self._dialects[0]
        counted = first.generation.prompt_tokens
        self._counts_prompts = counted >= _SHORT_WORDS
        if self._running and not self._running.is_llama:
            self._holds_back = all(self._is_held_back(first, trial) for trial in range(_TRIALS))
        words = _PROBE_WORDS if script.is_trace else min(_PROBE_WORDS, max(s.depth, s.prompt) // 2)
        if s.depth and not self._counts_prompts:
            raise CellError("it does not count a prompt's tokens, so it cannot be given a `depth`")
        if words and (s.clock == "client" or script.is_trace):
            longer = self._ask(script.untimed(_SHORT_WORDS + words, "probe"), 1)
            if longer.start - counted >= words / 2:
                script.tokens_a_word = (longer.start - counted) / words

    def _is_held_back(self, first: Turn, trial: int) -> bool:
        """Whether an answer begins much later than one of a single token ends. A stall may look so once."""
        if trial:
            first = self._ask(
                self._script.untimed(_SHORT_WORDS, f"trial {trial}"), _load.WARM_UP_TOKENS, fixed=True
            )
        if first.generation.hidden:
            return False
        single = self._ask(self._script.untimed(_SHORT_WORDS, f"single {trial}"), 1)
        wait, rest = first.first_ns - first.sent_ns, first.generation.ended_ns - first.first_ns
        return wait - (single.generation.ended_ns - single.sent_ns) > 0.1 * rest + 2e6

    def _converse(
        self, requests: tuple[Request, ...], number: int, slot: int, wait: _load.Wait
    ) -> Iterator[Turn | Failed]:
        job, last = self._job, None
        # A running server could draft an answer that it has sampled before, for another cell or an earlier run.
        own: dict[str, Any] = {
            "seed": secrets.randbelow(1 << 31) if self._running else _load.seed_of(job, number)
        }
        if job.settings.clock == "program" and not job.traffic:
            own["id_slot"] = slot
        for request in requests:
            if request.follows:
                if not last:
                    yield Failed(wait(None), f"{request.place}: the turn before it failed")
                    continue
                request = _script.after(*last, request)
            most, due = min(request.length or job.settings.generate, job.settings.generate), wait(request.at)
            starts = _script.starts_of(request)
            fresh = self._starts.isdisjoint(starts)
            self._starts |= starts
            try:
                turn = self._ask(request, most, fixed=not job.traffic or bool(request.trace), **own)
            except (CellError, httpx.RemoteProtocolError) as error:
                if not (self._running or (job.traffic and isinstance(error, CellError))):
                    raise
                cause = _stream.error_message(error) if isinstance(error, httpx.HTTPError) else error.message
                if job.traffic and job.traffic.file:
                    cause = privacy.without_quotes([request.messages, request.fields], cause)
                last = None
                yield Failed(due, f"{request.place}: {cause}")
                continue
            last = request, "".join(turn.generation.answer)
            size = sum(len(message["content"]) for message in request.messages)
            if not self._longest or size > self._longest[0]:
                self._longest = size, request, turn
            yield replace(turn, fresh=fresh)

    def _ask(
        self,
        request: Request,
        most: int,
        fixed: bool = False,
        fields: dict[str, Any] | None = None,
        **more: Any,
    ) -> Turn:
        """`fixed` asks for exactly `most` tokens. A real answer is left to end, since a model loops past its end.

        `fields` take the place of the cell's `request`.
        """
        job, running, (limit, extras, extended) = self._job, self._running, self._dialects[0]
        body = {"messages": request.messages, limit: most, "seed": _load.seed_of(job, 0), **extras, **more}
        if running:
            body["model"] = running.model
        if extended and fixed and job.ignores_eos:
            body["ignore_eos"] = True
        if extended and not job.traffic:
            body["cache_prompt"] = request.follows
        sent, chunks = self._client.stream(
            body | dict(request.fields) | (fields or job.request), running.url if running else PATH
        )
        generation = _stream.parse_chat(chunks, most)
        # A reasoning model's service may count its hidden tokens on top of the limit, but not without bound.
        if (counted := max([generation.total, *generation.counts[-1:]])) - generation.hidden > 2 * most + 64:
            raise CellError(f"it counted {counted} tokens in an answer of at most {most}")
        start = generation.prompt_tokens if self._counts_prompts else 0
        if 0 < start < 0.9 * len(request.messages[-1]["content"].split()):
            raise CellError(_cut(start))
        is_short = generation.total < most and (fixed or generation.final["finish_reason"] == "length")
        if is_short and not running and generation.final["finish_reason"] == "length":
            raise CellError(
                f"the context ended after a prompt of {start} tokens and {generation.total} of the answer; "
                "lower `generate`, `depth` or `turns`, or raise -c in `args`"
            )
        pace = _timing.pace(generation, sent, self._holds_back) if running else _timing.exact(generation)
        return Turn(start, sent, generation, pace, is_short=is_short and 0 < generation.total < 0.98 * most)

    def _refuse_cut_prompt(self) -> None:
        """Ollama cuts a prompt to its context, or drops its oldest messages. More words there then add no tokens."""
        if not self._running or self._running.is_llama or not self._longest:
            return
        size, request, turn = self._longest
        if size < _LEAST_CUT_BYTES or not turn.start:
            return
        messages = list(request.messages)
        oldest = next(index for index, message in enumerate(messages) if message["role"] != "system")
        messages[oldest] = messages[oldest] | {"content": messages[oldest]["content"] + _MORE}
        try:
            longer = self._ask(replace(request, messages=tuple(messages)), 1)
        except CellError:  # a server that refuses a long prompt does not cut it
            return
        if longer.start <= turn.start:
            raise CellError(f"{request.place}: {_cut(turn.start)}")


def _cut(tokens: int) -> str:
    return f"the server cut the prompt to {tokens:,} tokens; raise its context, or lower `depth`"


def _dialects() -> Iterator[tuple[str, dict[str, Any], bool]]:
    """The name of the limit, the fields that ask for counts, and whether more than OpenAI's fields may be sent."""
    usage = {"include_usage": True}
    running = {"stream_options": usage | {"continuous_usage_stats": True}}
    yield "max_tokens", running | {"timings_per_token": True}, True
    for extras in (running, {"stream_options": usage}, {}):
        for limit in ("max_tokens", "max_completion_tokens"):
            yield limit, extras, False
