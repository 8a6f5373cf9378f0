#pragma once

// staging API, like llama-ext.h: reading the state of a sampler without changing it

#include "llama.h"

#include <unordered_map>
#include <vector>

// the number that a dist sampler will draw next
LLAMA_API double llama_sampler_dist_peek(const struct llama_sampler * smpl);

// how often each token occurs in the window of a penalties sampler
LLAMA_API const std::unordered_map<llama_token, int> & llama_sampler_penalties_peek(const struct llama_sampler * smpl);

// the token that will leave that window when the next is accepted, or LLAMA_TOKEN_NULL
LLAMA_API llama_token llama_sampler_penalties_peek_leaving(const struct llama_sampler * smpl);

// the tokens that a DRY sampler may change next, each with what it will add to the logit
LLAMA_API std::vector<llama_token_data> llama_sampler_dry_peek(struct llama_sampler * smpl);
