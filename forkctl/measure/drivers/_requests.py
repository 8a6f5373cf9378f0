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
_PROGRAMS = {LLAMA: "llama-server"}
READ = {LLAMA: fields.LLAMA, OLLAMA: fields.OLLAMA, VLLM: fields.VLLM}


def check(
    jobs: Sequence[Job],
    product: Callable[[Job], str] = lambda _: LLAMA,
    checks_field: Callable[[Job, str], bool] | None = None,
) -> Iterator[Problem | str]:
    """`product` names a job's server, as far as that is known. `checks_field` asks a running one about a field."""
    for (_, name), job in {(j.settings.build, name): j for j in jobs for name in j.request}.items():
        if name not in fields.BASIC and (problem := _unread(job, name, product(job), checks_field)):
            yield problem
    for job in jobs:
        s, traffic = job.settings, job.traffic
        unread = set(traffic.field_names) - fields.OLLAMA if traffic else set()
        if unread and product(job) == OLLAMA:
            for name in sorted(unread):
                yield f"Ollama ignores `{name}`, which requests of {PurePath(s.prompts or '').name} have."
    if any(job.settings.rate for job in jobs):
        yield (
            "With `rate`, generation is the throughput of the whole load, which the arrivals set until the server "
            "falls behind. Compare the time to first token and the time between tokens."
        )


def _unread(
    job: Job, name: str, server: str, checks_field: Callable[[Job, str], bool] | None
) -> Problem | None:
    """A figure would bear the field's name whether or not cells differ in it, so the server must read it."""
    if fix := _ignored(name, server, job.target.is_ik):
        return Problem(f"{_PROGRAMS.get(server, server)} ignores `{name}` in a request.", fix)
    if name in READ.get(server, ()):
        return None
    fix = (
        did_you_mean(name, fields.KNOWN - {name})
        or "Check the field's name in the server's manual, or remove it."
    )
    if not checks_field:
        is_its_own = job.target.mentions("llama-server", name)
        return None if is_its_own else Problem(f"llama-server ignores `{name}` in a request.", fix)
    # A server that checks no value at all, or leaves those that have parts for later, is taken at OpenAI's word.
    is_promised = name in fields.OPENAI and server not in READ
    if (is_promised and name in fields.NESTED) or checks_field(job, name):
        return None
    if is_promised and not checks_field(job, "temperature"):
        return None
    cause = f"{job.settings.build} takes nonsense for `{name}`, so nothing shows that it reads the field."
    return Problem(cause, fix)


def _ignored(name: str, server: str, is_ik: bool) -> str | None:
    """The fix, for a field that the server is known not to read."""
    if server == OLLAMA and name not in fields.OLLAMA:
        return "Set it in the model's Modelfile."
    if server == VLLM and name in fields.LLAMA - fields.VLLM:
        return "Remove it."
    if server != LLAMA:
        return None
    if name in _LLAMA_NAMES:
        return f"Write `{_LLAMA_NAMES[name]}`."
    if name.startswith("speculative.") and not is_ik:
        return (
            f"Use the flag {_FLAGS_ONLY[name]}." if name in _FLAGS_ONLY else "Use one of its --spec-* flags."
        )
    return "Remove it." if name in fields.KNOWN - fields.LLAMA else None
