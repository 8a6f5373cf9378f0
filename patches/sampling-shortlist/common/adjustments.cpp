#include "adjustments.h"

#include "common.h"

#include "../src/llama-peek.h"

#include <cmath>

void common_adjustments::follow(const llama_sampler * logit_bias, const llama_sampler * penalties, const common_params_sampling & params, const llama_vocab * vocab) {
    if (n_vocab > 0 && logit_bias == this->logit_bias && penalties == this->penalties) {
        return;
    }

    *this = {};

    this->logit_bias = logit_bias;
    this->penalties  = penalties;

    n_vocab = llama_vocab_n_tokens(vocab);

    if (logit_bias) {
        for (const auto & bias : params.logit_bias) {
            add(bias.token, bias.bias, 0);
        }

        int32_t n_suppress = 0;
        const llama_token * suppress = llama_vocab_get_suppress_tokens(vocab, &n_suppress);
        for (int32_t i = 0; i < n_suppress; ++i) {
            add(suppress[i], -INFINITY, 0);
        }
    }

    if (penalties) {
        const auto & counts = llama_sampler_penalties_peek(penalties);

        places.reserve(places.size() + counts.size());
        for (const auto & [id, count] : counts) {
            add(id, 0.0f, count);
        }
    }
}

void common_adjustments::follow_dry(llama_sampler * dry) {
    if (!dry || repeats_hold) {
        return;
    }

    for (const auto & token : repeats) {
        add(token.id, 0.0f, 0, 0.0f);
    }

    repeats      = llama_sampler_dry_peek(dry);
    repeats_hold = true;

    for (const auto & token : repeats) {
        add(token.id, 0.0f, 0, token.logit);
    }
}

void common_adjustments::accept(llama_token id) {
    repeats_hold = false;

    if (penalties) {
        add(id, 0.0f, 1);
        add(llama_sampler_penalties_peek_leaving(penalties), 0.0f, -1);
    }
}

void common_adjustments::add(llama_token id, float bias, int32_t count, std::optional<float> dry) {
    if (id < 0 || id >= n_vocab) {
        return;
    }

    const auto [found, is_new] = places.try_emplace(id, list.size());
    if (is_new) {
        list.push_back({ id, 0.0f, 0, 0.0f });
    }

    ggml_sample_adjustment & token = list[found->second];

    token.bias  += bias;
    token.count += count;
    token.dry    = dry.value_or(token.dry);

    if (token.bias == 0.0f && token.count == 0 && token.dry == 0.0f) {
        token = list.back();
        places[token.id] = found->second;

        places.erase(id);
        list.pop_back();
    }
}
