"""Filler through llama-server's /completion, where every count of tokens is exact."""

from collections.abc import Iterator
from typing import Any

from forkctl.measure.child import CellError
from forkctl.measure.drivers import _figures, _load, _stream, _timing
from forkctl.measure.drivers._client import Client
from forkctl.measure.drivers._load import Turn
from forkctl.measure.job import Job
from forkctl.runs.record import Sample


def measure(job: Job, client: Client) -> Sample:
    s = job.settings
    _generate(client, job, client.filler(max(s.prompt, 1), "warm-up"), _load.WARM_UP_TOKENS)
    prompt_rate = None
    if s.prompt:
        timings = _generate(client, job, client.filler(s.prompt, "prompt"), 1).timings
        prompt_rate = 1000 * timings["prompt_n"] / timings["prompt_ms"]
    prompts = [client.filler(max(s.depth, 1), f"stream {number}") for number in range(job.conversations)]

    def converse(number: int, slot: int, _wait: _load.Wait) -> Iterator[Turn]:
        """Each later turn adds its own tokens to all that came before, as an agent's tool results do."""
        prompt, own = prompts[number], {"seed": _load.seed_of(job, number), "id_slot": slot}
        yield (last := _generate(client, job, prompt, s.generate, **own))
        for turn in range(1, s.turns):
            said = last.generation.tokens or client.tokenize("".join(last.generation.pieces))[: s.generate]
            prompt = prompt + said + client.filler(max(s.prompt, 1), f"turn {number} {turn}", start=False)
            yield (last := _generate(client, job, prompt, s.generate, **own, cache_prompt=True))

    return _figures.sample(job, _load.run(job, converse), prompt_rate)


def _generate(client: Client, job: Job, prompt: list[int], count: int, **more: Any) -> Turn:
    body = {"prompt": prompt, "n_predict": count, "ignore_eos": job.ignores_eos, "cache_prompt": False}
    body |= {"seed": _load.seed_of(job, 0), "id_slot": 0} | more | job.request
    sent, chunks = client.stream(body)
    generation = _stream.parse(chunks)
    turn = Turn(len(prompt), sent, generation, _timing.exact(generation))
    generated, processed = (_stream.count_of(turn.timings[key]) for key in ("predicted_n", "prompt_n"))
    if generated != count:
        may_end = not body["ignore_eos"] or "stop" in body
        guess = "does the grammar or the request let the text end" if may_end else "is the context too small"
        raise CellError(f"it generated {generated} of {count} tokens; {guess}?")
    if not body["cache_prompt"] and processed != len(prompt):
        raise CellError(f"it processed {processed} of the prompt's {len(prompt)} tokens")
    if (streamed := max(turn.generation.counts, default=0)) > count:
        raise CellError(f"it counted {streamed} tokens in a stream of {count}")
    if count > 1 and not streamed:
        raise CellError("it streamed no token")
    generation.total, generation.cached = count, max(len(prompt) - processed, 0)
    return turn
