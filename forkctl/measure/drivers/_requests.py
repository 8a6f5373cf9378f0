"""Checks the requests that a run would send to its servers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from forkctl.errors import did_you_mean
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
_READ = {LLAMA: fields.LLAMA, OLLAMA: fields.OLLAMA, VLLM: fields.VLLM}


def check(
    jobs: Sequence[Job],
    product: Callable[[Job], str] = lambda _: LLAMA,
    checks_field: Callable[[Job, str], bool] | None = None,
) -> Iterator[Problem | str]:
    """`product` names a job's server, as far as that is known. `checks_field` asks a running one about a field."""
    for (_, name), job in {(j.settings.build, name): j for j in jobs for name in j.request}.items():
        server = product(job)
        if problem := _ignored(name, server, job.target.is_ik):
            yield problem
        elif name in _READ.get(server, fields.COMMON) or (checks_field and checks_field(job, name)):
            continue
        elif checks_field and len({repr(j.request.get(name)) for j in jobs}) > 1:
            yield Problem(
                f"{job.settings.build} takes nonsense for `{name}`, so nothing shows that it reads the field, "
                "and the cells may all be the same.",
                "Check the field's name in the server's manual.",
            )
        else:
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


def _ignored(name: str, server: str, is_ik: bool) -> Problem | None:
    """For a field that the server is known not to read."""
    fix = None
    if server == OLLAMA and name not in fields.OLLAMA:
        fix = "Set it in the model's Modelfile."
    elif server == VLLM and name in fields.LLAMA - fields.VLLM:
        fix = "Remove it."
    elif server == LLAMA:
        server = "llama-server"
        if name in _LLAMA_NAMES:
            fix = f"Write `{_LLAMA_NAMES[name]}`."
        elif name in _FLAGS_ONLY and not is_ik:
            fix = f"Use the flag {_FLAGS_ONLY[name]}."
        elif name not in fields.LLAMA:
            fix = "Remove it." if name in fields.KNOWN else did_you_mean(name, fields.KNOWN)
    return Problem(f"{server} ignores `{name}` in a request.", fix) if fix else None
