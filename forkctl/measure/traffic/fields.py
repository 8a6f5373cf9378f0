"""The fields of a chat request, and which servers read them. A server ignores any other in silence."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


OLLAMA = _names("""
    frequency_penalty logprobs model presence_penalty reasoning reasoning_effort response_format seed stop
    temperature tools top_logprobs top_p
""")
"""From ChatCompletionRequest in its openai/openai.go."""

BASIC = _names("model stop temperature top_p")
"""What any server reads that takes OpenAI's requests."""

NESTED = _names("logit_bias response_format tool_choice tools")
"""OpenAI's fields whose values can have parts."""

OPENAI = OLLAMA - {"reasoning"} | NESTED | _names("parallel_tool_calls user")

LLAMA = OPENAI | _names("""
    adaptive_decay adaptive_target add_generation_prompt backend_sampling cache_prompt chat_template_kwargs
    continue_final_message dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent dynatemp_range echo grammar grammar_lazy grammar_triggers ignore_eos json_schema lora
    min_keep min_p mirostat mirostat_eta mirostat_tau n_cache_reuse n_discard n_indent n_keep n_probs
    post_sampling_probs preserved_tokens reasoning_budget_end_tag reasoning_budget_end_tags
    reasoning_budget_message reasoning_budget_start_tag reasoning_budget_tokens reasoning_control
    reasoning_format repeat_last_n repeat_penalty return_progress return_tokens samplers speculative.n_max
    speculative.n_min speculative.p_min t_max_predict_ms thinking_budget_tokens top_k top_n_sigma typical_p verbose
    xtc_probability xtc_threshold
""")

VLLM = OPENAI | _names("""
    add_generation_prompt chat_template_kwargs continue_final_message echo ignore_eos length_penalty min_p
    min_tokens repetition_penalty top_k
""")
"""From ChatCompletionRequest in its chat_completion/protocol.py. It has more, which no other server shares."""

KNOWN = OLLAMA | LLAMA | VLLM
