#pragma once

#include "../src/llama-chain.h"
#include "speculative.h"

// From now on the draft model's steps are queued on the device together. common_speculative_draft then returns at once,
// with placeholders for that model's tokens, and common_speculative_process need not wait for the target.
// The chain belongs to `spec`. If there can be none, this returns null with the reason in `obstacle`.
llama_chain * common_speculative_chain(common_speculative * spec, const common_params_speculative & params,
                                       const char ** obstacle);
