"""The untimed pass that shows what a cell generates."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.measure.child import CellError
from forkctl.measure.drivers import _client, bench, server
from forkctl.measure.job import Job
from forkctl.runs.record import Output, Settings

_TOKENS = 64
_LEAST_PROMPT = 224  # so that the decode crosses a padding boundary
_OPENING = "\n\nThe story of how the village built its first bridge begins in the winter, when"
_PROBED = range(130, 194, 2)  # lengths of the bundled text
_LIKELIEST = 20


def context_needed(job: Job) -> int:
    return max(job.settings.depth, _LEAST_PROMPT) + _TOKENS + 1


def settings_for(own: Settings) -> Settings:
    """Only llama-server shows its tokens, so it stands in for the other drivers, with the cell's settings."""
    args = arguments.without(own.args, bench.LEAST_CONTEXT)
    depth = max(own.depth, _LEAST_PROMPT)
    return own.model_copy(
        update={"depth": depth, "generate": _TOKENS, "concurrency": 1, "turns": 1, "args": args}
    )


def decode(cell: str, job: Job, log_file: Path) -> Output:
    job = replace(job, settings=settings_for(job.settings))
    try:
        if reason := server.unsupported(job):
            return Output(cell=cell, unchecked=reason)
        with job.start(server.command(job), log_file) as child, _client.connect(child) as client:
            server.require_gpu(job, child)
            opening = client.tokenize(_OPENING)
            request = {
                "prompt": client.filler(job.settings.depth - len(opening), "output") + opening,
                "n_predict": _TOKENS,
                "temperature": 0,
                "ignore_eos": job.ignores_eos,
                "cache_prompt": False,
                "return_tokens": True,
                "id_slot": 0,
            }
            # Asking for probabilities turns fast paths off, so the tokens come from a request that does not.
            plain = client.post("/completion", request)
            steps = client.post("/completion", request | {"n_probs": 10}).get("completion_probabilities", [])
            candidates = list(map(_likeliest, steps))
            text = client.tokenize(bundled_text()[:2000], start=True)
            first, last = _PROBED[0] - _PROBED.step, _PROBED[-1]
            return Output(
                cell=cell,
                tokens=plain["tokens"],
                text=plain["content"],
                # A token that ends in mid-character has no entry, and the rest would be out of step.
                candidates=tuple(candidates) if len(candidates) == _TOKENS else (),
                probes=_probe(client, text, range(first, last + 1)),
                reprobes=_probe(client, text, [*range(8, first + 1, 8), *_PROBED]),
            )
    except (CellError, InputError) as error:
        return Output(cell=cell, unchecked=error.message)


def _probe(
    client: _client.Client, text: list[int], lengths: Sequence[int]
) -> tuple[dict[int, float | None], ...]:
    """Feeds the text up to each length in turn. The server keeps what came before, so the lengths set the batches.

    Unlike a generation, a given text lets two cells be compared after their likeliest tokens have differed.
    """
    found = []
    for length in lengths:
        request = {
            "prompt": text[:length],
            "cache_prompt": length != lengths[0],
            "n_predict": 1,
            "id_slot": 0,
        }
        answer = client.post(
            "/completion", request | {"temperature": 0, "n_probs": _LIKELIEST if length in _PROBED else 0}
        )
        if length in _PROBED:
            found.append(next(map(_likeliest, answer.get("completion_probabilities") or ()), {}))
    return tuple(found)


def _likeliest(step: dict[str, Any]) -> dict[int, float | None]:
    return {top["id"]: top["logprob"] for top in step["top_logprobs"]}


def bundled_text() -> str:
    return (resources.files(__package__) / "text.txt").read_text(encoding="utf-8")
