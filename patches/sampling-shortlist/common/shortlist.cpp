#include "shortlist.h"

#include "common.h"
#include "race.h"

#include "../src/llama-peek.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <string_view>

static bool is_not_off(const char * name) {
    const char * value = getenv(name);
    return value == nullptr || atoi(value) != 0;
}

bool common_shortlist_enabled() {
    static const bool enabled = is_not_off("LLAMA_SAMPLING_SHORTLIST");
    return enabled;
}

bool common_race_enabled() {
    static const bool enabled = common_shortlist_enabled() && is_not_off("LLAMA_SAMPLING_RACE");
    return enabled;
}

common_chain_plan::common_chain_plan(llama_sampler * chain, const common_params_sampling & params, const llama_vocab * vocab,
        common_adjustments & adjustments) : adjustments(adjustments), adjusted(adjustments.tokens()) {
    // the logit bias sampler searches the whole shortlist for each of its tokens
    if (params.logit_bias.size() > 2048) {
        return;
    }

    const int32_t n_vocab = llama_vocab_n_tokens(vocab);

    int32_t n_seen = 0;

    // a disabled sampler is named "?name", and one that was offered to a backend "+name" or "-name"
    const auto next = [&](std::string_view wanted) -> llama_sampler * {
        for (; n_seen < llama_sampler_chain_n(chain); ++n_seen) {
            llama_sampler * smpl = llama_sampler_chain_get(chain, n_seen);
            const std::string_view name = llama_sampler_name(smpl);
            if (name.substr(0, 1) != "?") {
                n_seen += name == wanted;
                return name == wanted ? smpl : nullptr;
            }
        }
        return nullptr;
    };

    const llama_sampler * biasing    = next("logit-bias");
    const llama_sampler * penalizing = next("penalties");

    adjustments.follow(biasing, penalizing, params, vocab);
    adjustments.follow_dry(next("dry"));

    penalties   = { params.penalty_repeat, params.penalty_freq, params.penalty_present };
    n_adjusting = n_seen;

    if (next("top-k") && params.top_k < n_vocab) {
        top_k = params.top_k;
    }
    if (next("top-p")) {
        top_p = params.top_p;
    }
    if (next("min-p")) {
        min_p = params.min_p;
    }
    if (next("temp-ext")) {
        temp = std::max(params.temp, 0.0f);
    }

    if (const llama_sampler * dist = next("dist")) {
        draw = llama_sampler_dist_peek(dist);
    } else if (next("greedy")) {
        temp = 0.0f;
    } else {
        return;
    }

    complete = params.min_keep <= 1 && params.dynatemp_range <= 0.0f;
}

// collects a few tokens that include the n best; returns false if the vocabulary is too small for that to save anything
static bool collect_best(const float * logits, int32_t n_vocab, int32_t n, std::vector<llama_token_data> & out) {
    if ((int64_t) n*COMMON_LANES > n_vocab) {
        return false;
    }

    const int32_t block = COMMON_LANES*std::max<int32_t>(1, n_vocab/(8*(int64_t) n*COMMON_LANES));

    std::vector<float> maxima(n_vocab/block);
    for (size_t b = 0; b < maxima.size(); ++b) {
        maxima[b] = common_logits_max(logits + b*block, block);
    }

    // if n blocks reach some value, then n tokens do
    std::vector<float> ranked = maxima;
    std::nth_element(ranked.begin(), ranked.begin() + (n - 1), ranked.end(), std::greater<float>());
    const float floor = ranked[n - 1];

    const auto collect = [&](llama_token begin, llama_token end) {
        for (llama_token id = begin; id < end; ++id) {
            if (logits[id] >= floor) {
                out.push_back({ id, logits[id], 0.0f });
            }
        }
    };

    for (int32_t b = 0; b < (int32_t) maxima.size(); ++b) {
        for (llama_token id = b*block; maxima[b] >= floor && id < (b + 1)*block; id += COMMON_LANES) {
            if (common_logits_max(logits + id, COMMON_LANES) >= floor) {
                collect(id, id + COMMON_LANES);
            }
        }
    }
    collect(n_vocab - n_vocab % block, n_vocab);

    return out.size() >= (size_t) n && floor > -INFINITY;
}

// top-k puts equals in an order that depends on every token that it is given
static bool has_tie(std::vector<llama_token_data> & tokens, int32_t n) {
    const auto above = [](const llama_token_data & a, const llama_token_data & b) { return a.logit > b.logit; };
    if (!std::is_sorted(tokens.begin(), tokens.end(), above)) {
        std::partial_sort(tokens.begin(), tokens.begin() + n, tokens.end(), above);
    }

    return std::adjacent_find(tokens.begin(), tokens.begin() + n, std::not_fn(above)) != tokens.begin() + n;
}

bool common_shortlist(llama_sampler * chain, const common_chain_plan & plan, bool token_only, float * logits, int32_t n_vocab,
        std::vector<llama_token_data> & out) {
    const int32_t top_k = plan.n_needed(token_only);

    if (top_k == 0 && !(token_only && plan.complete && common_race_enabled())) {
        return false;
    }

    std::vector<float> original(plan.adjusted.size());
    for (size_t i = 0; i < original.size(); ++i) {
        float & logit = logits[plan.adjusted[i].id];

        original[i] = logit;
        logit       = ggml_sample_adjust(logit, plan.adjusted[i], plan.penalties);
    }

    std::vector<llama_token_data> best;

    bool found = false;
    if (top_k > 0) {
        found = collect_best(logits, n_vocab, top_k + 1, best);
    } else if (const llama_token id = common_race(logits, n_vocab, plan.top_p, plan.min_p, plan.temp, plan.race_seed()); id >= 0) {
        best.push_back({ id, logits[id], 0.0f });
        found = true;
    }

    for (size_t i = 0; i < original.size(); ++i) {
        logits[plan.adjusted[i].id] = original[i];
    }

    if (!found) {
        return false;
    }

    out = best;
    for (auto & token : out) {
        token.logit = logits[token.id];
    }

    return top_k == 0 || common_shortlist_holds(chain, plan, top_k, out, best);
}

bool common_shortlist_holds(llama_sampler * chain, const common_chain_plan & plan, int32_t top_k, std::vector<llama_token_data> raw,
        std::vector<llama_token_data> & best) {
    // The samplers have the last word: on a shortlist, for one, only the first bias of a token applies.
    llama_token_data_array raw_p = { raw.data(), raw.size(), -1, false };
    for (int32_t i = 0; i < plan.n_adjusting; ++i) {
        llama_sampler_apply(llama_sampler_chain_get(chain, i), &raw_p);
    }

    const auto same = [](const llama_token_data & a, const llama_token_data & b) { return a.logit == b.logit; };

    return std::equal(best.begin(), best.end(), raw.begin(), same) && !has_tie(best, top_k + 1);
}
