"""The untimed pass that shows what a cell generates."""

from dataclasses import replace
from pathlib import Path

from forkctl.bench import arguments
from forkctl.bench.child import CellError
from forkctl.bench.drivers import _client, bench, server
from forkctl.bench.job import Job
from forkctl.errors import InputError
from forkctl.runs.record import Output

_TOKENS = 64
_LEAST_PROMPT = 224  # so that the decode crosses a padding boundary
_OPENING = "\n\nThe story of how the village built its first bridge begins in the winter, when"


def decode(cell: str, job: Job, log_file: Path) -> Output:
    """Only llama-server shows its tokens, so it stands in for the other drivers, with the cell's settings."""
    depth = max(job.settings.depth, _LEAST_PROMPT)
    args = arguments.without(job.settings.args, bench.LEAST_CONTEXT)
    update = {"depth": depth, "generate": _TOKENS, "concurrency": 1, "turns": 1, "args": args}
    job = replace(job, settings=job.settings.model_copy(update=update))
    try:
        if reason := server.unsupported(job):
            return Output(cell=cell, unchecked=reason)
        with job.start(server.command(job), log_file) as child, _client.connect(child) as client:
            server.require_gpu(job, child)
            opening = client.tokenize(_OPENING)
            request = {
                "prompt": client.filler(depth - len(opening), "output") + opening,
                "n_predict": _TOKENS,
                "temperature": 0,
                "ignore_eos": server.ignores_eos(job),
                "cache_prompt": False,
                "return_tokens": True,
                "id_slot": 0,
            }
            # Asking for probabilities turns fast paths off, so the tokens come from a request that does not.
            plain = client.post("/completion", request)
            steps = client.post("/completion", request | {"n_probs": 10}).get("completion_probabilities", [])
            candidates = [{top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in steps]
            return Output(
                cell=cell,
                tokens=plain["tokens"],
                text=plain["content"],
                # A token that ends in mid-character has no entry, and the rest would be out of step.
                candidates=tuple(candidates) if len(candidates) == _TOKENS else (),
            )
    except (CellError, InputError) as error:
        return Output(cell=cell, unchecked=error.message)
