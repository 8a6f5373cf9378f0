#pragma once

#include "llama.h"

#include "ggml-sample.h"

#include <optional>
#include <unordered_map>
#include <vector>

struct common_params_sampling;

// The tokens whose logits a chain changes before it discards any, each once.
// They are listed at the first use and then kept up to date, since a long window takes half a step to list.
// Start with a new one whenever the chain is reset or overwritten.
class common_adjustments {
public:
    // either sampler may be null
    void follow(const llama_sampler * logit_bias, const llama_sampler * penalties, const common_params_sampling & params, const llama_vocab * vocab);

    // call after follow; the sampler may be null
    void follow_dry(llama_sampler * dry);

    // call before the chain accepts the token
    void accept(llama_token id);

    const std::vector<ggml_sample_adjustment> & tokens() const { return list; }

    // null if the token is not listed
    const ggml_sample_adjustment * find(llama_token id) const {
        const auto found = places.find(id);
        return found == places.end() ? nullptr : &list[found->second];
    }

private:
    const llama_sampler * logit_bias = nullptr;
    const llama_sampler * penalties  = nullptr;

    int32_t n_vocab = 0;

    std::vector<ggml_sample_adjustment>     list;
    std::unordered_map<llama_token, size_t> places;

    std::vector<llama_token_data> repeats; // what DRY adds, as listed
    bool repeats_hold = false;

    void add(llama_token id, float bias, int32_t count, std::optional<float> dry = {});
};
