"""Checks the requests that a run would send to its servers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from forkctl.errors import suggest
from forkctl.measure.drivers import Problem
from forkctl.measure.job import Job
from forkctl.measure.traffic import fields

LLAMA, OLLAMA, VLLM = "llama.cpp", "Ollama", "vLLM"

# What people carry over from the command line and from other servers, and llama-server's own name for it.
_LLAMA_NAMES = {"temp": "temperature", "repetition_penalty": "repeat_penalty", "typical": "typical_p"}
# Upstream has taken these out of requests, and reads them only from its flags.
_FLAGS_ONLY = {
    f"speculative.{name}": f"spec-draft-{name.replace('_', '-')}" for name in ("n_max", "n_min", "p_min")
}


def check(jobs: Sequence[Job], product: Callable[[Job], str] = lambda _: LLAMA) -> Iterator[Problem | str]:
    """`product` names a job's server, as far as that is known."""
    for name, server, is_ik in dict.fromkeys(
        (n, product(j), j.target.is_ik) for j in jobs for n in j.request
    ):
        hint = suggest(name, fields.KNOWN)
        if server == OLLAMA and name not in fields.OLLAMA:
            yield Problem(f"Ollama ignores `{name}` in a request.", "Set it in the model's Modelfile.")
        elif server == LLAMA and name in _LLAMA_NAMES:
            yield Problem(f"llama-server ignores `{name}` in a request.", f"Write `{_LLAMA_NAMES[name]}`.")
        elif server == LLAMA and name in _FLAGS_ONLY and not is_ik:
            yield Problem(
                f"llama-server ignores `{name}` in a request.", f"Use the flag {_FLAGS_ONLY[name]}."
            )
        elif (
            server == LLAMA and name not in fields.LLAMA and (name in fields.KNOWN or hint.startswith("Did"))
        ):
            fix = "Remove it." if name in fields.KNOWN else hint
            yield Problem(f"`{name}` is no field of llama-server's requests, so it would be ignored.", fix)
        elif server == VLLM and name in fields.LLAMA - fields.VLLM:
            yield Problem(f"vLLM ignores `{name}` in a request.", "Remove it.")
        elif name not in {LLAMA: fields.LLAMA, OLLAMA: fields.OLLAMA, VLLM: fields.VLLM}.get(
            server, fields.OPENAI
        ):
            yield f"forkctl cannot tell whether this server reads the field `{name}`, or ignores it in silence."
    for job in jobs:
        s, traffic = job.settings, job.traffic
        if traffic and product(job) == OLLAMA:
            for name in sorted(set(traffic.field_names) - fields.OLLAMA):
                yield f"Ollama ignores `{name}`, which requests of {PurePath(s.prompts or '').name} have."
    if any(job.settings.rate for job in jobs):
        yield (
            "With `rate`, generation is the throughput of the whole load, which the arrivals set until the server "
            "falls behind. Compare the time to first token and the time between tokens."
        )
