"""Checks the requests that a run would send to its servers."""

from collections.abc import Iterator, Sequence

from forkctl.errors import suggest
from forkctl.measure.drivers import Problem
from forkctl.measure.job import Job

# Those of llama-server, of OpenAI's API, and the ones of vLLM that look like them. A server ignores any other.
_FIELDS = """
    adaptive_decay adaptive_target add_generation_prompt backend_sampling cache_prompt chat_template_kwargs
    continue_final_message dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent dynatemp_range echo frequency_penalty grammar grammar_lazy grammar_triggers ignore_eos
    json_schema length_penalty logit_bias logprobs lora min_keep min_p min_tokens mirostat mirostat_eta mirostat_tau
    model n_cache_reuse n_discard n_indent n_keep n_probs parallel_tool_calls post_sampling_probs presence_penalty
    preserved_tokens reasoning_budget_message reasoning_budget_tokens reasoning_control reasoning_effort
    reasoning_format repeat_last_n repeat_penalty repetition_penalty response_format return_progress return_tokens
    samplers seed speculative.n_max speculative.n_min speculative.p_min stop t_max_predict_ms
    temperature thinking_budget_tokens tool_choice tools top_k top_logprobs top_n_sigma top_p typical_p user verbose
    xtc_probability xtc_threshold
"""
# What people carry over from the command line and from other servers, and llama-server's own name for it.
_LLAMA_NAMES = {"temp": "temperature", "repetition_penalty": "repeat_penalty", "typical": "typical_p"}
# Upstream has taken these out of requests, and reads them only from its flags.
_FLAGS_ONLY = {
    f"speculative.{name}": f"spec-draft-{name.replace('_', '-')}" for name in ("n_max", "n_min", "p_min")
}


def check(jobs: Sequence[Job]) -> Iterator[Problem | str]:
    known = _FIELDS.split()
    for name, running in dict.fromkeys((name, job.target.driver) for job in jobs for name in job.request):
        if name in _LLAMA_NAMES and not running:
            yield Problem(f"llama-server ignores `{name}` in a request.", f"Write `{_LLAMA_NAMES[name]}`.")
        elif name not in known and (hint := suggest(name, known)).startswith("Did") and not running:
            yield Problem(f"`{name}` is no field of llama-server's requests, so it would be ignored.", hint)
        elif name not in known:
            yield f"forkctl does not know the field `{name}`. A server that does not either ignores it in silence."
    upstreams = (job for job in jobs if job.request and not job.target.driver and not job.target.is_ik)
    for name in sorted({name for job in upstreams for name in job.request}.intersection(_FLAGS_ONLY)):
        yield Problem(
            f"llama-server ignores `{name}` in a request.", f"Use `flags` with {_FLAGS_ONLY[name]}."
        )
    if any(job.settings.rate for job in jobs):
        yield (
            "With `rate`, generation is the throughput of the whole load, which the arrivals set until the server "
            "falls behind. Compare the time to first token and the time between tokens."
        )
    if any(job.request.get("cache_prompt") for job in jobs):
        yield "With `cache_prompt`, a request may profit from the cache of an earlier one in its measurement."
