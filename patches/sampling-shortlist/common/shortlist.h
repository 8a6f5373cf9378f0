#pragma once

#include "adjustments.h"

#include <vector>

struct common_sampler;
struct ggml_guess_params;

// says that nobody reads the sampler's candidates, which lets it do without them; a clone does not inherit this
void common_sampler_set_token_only(common_sampler * gsmpl, bool token_only);

// Describes the next common_sampler_sample for llama_prepare_and_guess; returns false if it cannot be guessed.
// `guess` points into the sampler, and holds until that accepts a token.
bool common_sampler_get_guess(common_sampler * gsmpl, const llama_vocab * vocab, ggml_guess_params & guess);

// What a chain will do to the next logits, as far as its samplers are these, in this order.
struct common_chain_plan {
    const common_adjustments                  & adjustments; // until the chain accepts a token
    const std::vector<ggml_sample_adjustment> & adjusted;    // their tokens

    ggml_sample_penalties penalties = { 1.0f, 0.0f, 0.0f };

    int32_t n_adjusting = 0; // the samplers at the start of the chain that these two stand for

    int32_t top_k = 0; // 0 for all tokens
    float   top_p = 1.0f;
    float   min_p = 0.0f;
    float   temp  = 1.0f; // 0 for the likeliest token
    double  draw  = 0.0;

    bool complete = false; // the chain does nothing else

    common_chain_plan(llama_sampler * chain, const common_params_sampling & params, const llama_vocab * vocab, common_adjustments & adjustments);

    uint64_t race_seed() const { return (uint64_t) (draw*0x1p53); }

    // how many of the best tokens matter, or 0 for all
    int32_t n_needed(bool token_only) const { return token_only && complete && temp == 0.0f ? 1 : top_k; }
};

// env: LLAMA_SAMPLING_SHORTLIST, LLAMA_SAMPLING_RACE
bool common_shortlist_enabled();
bool common_race_enabled();

// Collects a few tokens from which the chain picks as it would from all. Returns false if it needs them all.
// With `token_only` the chain picks each token as often as it would, but its other candidates mean nothing.
// The logits are changed meanwhile, and put back.
bool common_shortlist(llama_sampler * chain, const common_chain_plan & plan, bool token_only, float * logits, int32_t n_vocab,
        std::vector<llama_token_data> & out);

// Whether the chain makes the logits of `best` from those of `raw`, and finds no tie among the top_k + 1 best.
// If so, those come first in `best`, in order.
bool common_shortlist_holds(llama_sampler * chain, const common_chain_plan & plan, int32_t top_k, std::vector<llama_token_data> raw,
        std::vector<llama_token_data> & best);
