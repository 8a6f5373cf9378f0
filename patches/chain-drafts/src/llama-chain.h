#pragma once

// staging API, like llama-ext.h: a round of speculation that is queued on the device as a whole
//
//   draft:   | step | step | step |                | catch-up |      | step | ...
//   target:                       | verification   |
//   host:    draft, verify .. token, catch_up ..   | sample, accept | draft ...
//
// The device picks each drafted token and looks it up. The host waits for the tokens while they are being verified.

#include "llama.h"

struct llama_chain;

// For drafts of up to `n_steps` tokens. Returns null, with the reason in `obstacle`, if these contexts do not allow it.
// An MTP context must read its hidden states from the target's device buffer: see llama_set_ctx_state_src.
LLAMA_API llama_chain * llama_chain_init(llama_context * tgt, llama_context * dft, int32_t n_steps,
                                         const char ** obstacle);

// must come before either context is freed
LLAMA_API void llama_chain_free(llama_chain * chain);

// why llama_chain_verify must not be called, or null
LLAMA_API const char * llama_chain_verify_obstacle(const llama_chain * chain);

// `batch` has the last token of some sequences, and for MTP their hidden states. This queues up to `n_steps` greedy
// steps of the draft context from there, and returns how many.
LLAMA_API int32_t llama_chain_draft(llama_chain * chain, const llama_batch_ext * batch, int32_t n_steps);

// After this there is no last draft.
LLAMA_API void llama_chain_forget(llama_chain * chain);

// The token that the last draft has at this place, or LLAMA_TOKEN_NULL if it has none. Waits for the draft.
LLAMA_API llama_token llama_chain_token(llama_chain * chain, llama_seq_id seq_id, llama_pos pos);

// Like decoding `batch` on the target, but with the last draft's tokens in all places for which it has one.
// The cache notes the placeholders, which matters only to architectures that llama_chain_verify_obstacle bars.
LLAMA_API int32_t llama_chain_verify(llama_chain * chain, const llama_batch_ext * batch);

// Queues `batch`, which has the tokens of the target's last batch but no outputs, on the draft context. For MTP each
// token has a hidden state, which is used only if the token before it is of another sequence.
LLAMA_API bool llama_chain_catch_up(llama_chain * chain, const llama_batch_ext * batch);

// the most tokens that llama_chain_catch_up takes
LLAMA_API int32_t llama_chain_n_rows(const llama_chain * chain);

// For MTP, the target's hidden state of the ith token of the last catch-up. Waits for it.
LLAMA_API const float * llama_chain_state(llama_chain * chain, int32_t i);
