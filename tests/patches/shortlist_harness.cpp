// Holds the shortlist against llama.cpp's samplers on the whole vocabulary, with seeded logits.
// With top-k the token must be the same: prints how many of 600 cases took the shortlist, how many of
// those had a token that DRY changes, the longest list, and how many were settled by a device's shortlist.
// Without, the distribution must: prints the worst deviation, in standard deviations of chi-squared.
#include "common.h"
#include "device-shortlist.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <set>
#include <tuple>

static const llama_vocab * vocab;

static llama_sampler_ptr chain_of(const common_params_sampling & p) {
    llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    const int n = llama_vocab_n_tokens(vocab);
    const char * breaker = "q";
    for (llama_sampler * sampler : {
             llama_sampler_init_logit_bias(n, p.logit_bias.size(), p.logit_bias.data()),
             llama_sampler_init_penalties(n, p.penalty_last_n, p.penalty_repeat, p.penalty_freq, p.penalty_present),
             llama_sampler_init_dry(vocab, p.dry_multiplier, p.dry_base, p.dry_allowed_length, p.dry_penalty_last_n, &breaker, 1),
             llama_sampler_init_top_k(p.top_k), llama_sampler_init_top_p(p.top_p, 0), llama_sampler_init_min_p(p.min_p, 0),
             llama_sampler_init_temp_ext(p.temp, 0, 1), llama_sampler_init_dist(p.seed) }) {
        llama_sampler_chain_add(chain.get(), sampler);
    }
    return chain;
}

static std::vector<llama_token_data> all_of(const std::vector<float> & logits) {
    std::vector<llama_token_data> all;
    for (size_t id = 0; id < logits.size(); ++id) {
        all.push_back({ (llama_token) id, logits[id], 0.0f });
    }
    return all;
}

// Leaves the candidates that survive.
static llama_token pick(llama_sampler * chain, std::vector<llama_token_data> & tokens) {
    llama_token_data_array array = { tokens.data(), tokens.size(), -1, false };
    llama_sampler_apply(chain, &array);
    tokens.resize(array.size);
    return tokens[array.selected].id;
}

static std::vector<float> noise(std::mt19937 & rng, int n_vocab, float spread, float grain) {
    std::normal_distribution<float> normal(0.0f, spread);
    std::vector<float> logits(n_vocab);
    for (float & logit : logits) {
        logit = rng() % 50 ? std::round(normal(rng) * grain) / grain : -INFINITY;
    }
    return logits;
}

static auto listed(const common_adjustments & adjustments) {
    std::multiset<std::tuple<int, float, int, float>> tokens;
    for (const auto & token : adjustments.tokens()) {
        tokens.emplace(token.id, token.bias, token.count, token.dry);
    }
    return tokens;
}

static auto listed_anew(llama_sampler * chain, const common_params_sampling & p) {
    common_adjustments fresh;
    common_chain_plan(chain, p, vocab, fresh);
    return listed(fresh);
}

static ggml_shortlist best_of(std::vector<llama_token_data> all) {
    ggml_shortlist list = { GGML_SHORTLIST_MIN, {} };
    std::partial_sort(all.begin(), all.begin() + list.n, all.end(), [](auto & a, auto & b) { return a.logit > b.logit; });
    for (int i = 0; i < list.n; ++i) {
        list.tokens[i] = { all[i].id, all[i].logit };
    }
    return list;
}

static void same_tokens() {
    size_t n_taken = 0, n_dry = 0, longest = 0, n_settled = 0;
    for (int seed = 0; seed < 600; ++seed) {
        std::mt19937 rng(seed);
        const int n_known = llama_vocab_n_tokens(vocab);
        const auto logits = noise(rng, seed % 100 ? n_known + rng() % 4000 : 150001, 2.0f, seed % 5 ? 1e6f : 8.0f);
        const int top = std::max_element(logits.begin(), logits.begin() + n_known) - logits.begin();

        common_params_sampling p;
        p.seed  = seed;
        p.top_k = 1 + rng() % 128;
        p.temp  = seed % 7 ? 1.5f : 0.0f;
        for (int left = rng() % 20; left > 0; --left) {  // some are repeated, and the very best is often banned
            p.logit_bias.push_back({ left % 8 ? (int) (rng() % n_known) : top, rng() % 4 ? rng() % 900 / 97.0f - 3 : -INFINITY });
        }
        p.penalty_last_n  = std::vector{ 0, 1, 64, 3000 }[rng() % 4];
        p.penalty_repeat  = 1.3f;
        p.penalty_freq    = 0.1f;
        p.penalty_present = seed % 2 ? 1.5f : -1.5f;

        p.dry_multiplier     = std::vector{ 0.0f, 0.8f, -0.3f }[rng() % 3];
        p.dry_allowed_length = 1 + rng() % 2;
        p.dry_penalty_last_n = rng() % 2 ? 64 : 3000;
        p.dry_base           = rng() % 2 ? 1.0f : 1.1f;

        if (seed % 4 == 1) {  // then the chain has neither of those samplers
            p.logit_bias     = {};
            p.penalty_last_n = 0;
        }

        const auto chain = chain_of(p);
        common_adjustments adjustments;
        for (int i = 0; i < 4000; ++i) {
            if (i == seed * 6 || i > 3990) {  // from here on the list is kept up to date
                common_chain_plan(chain.get(), p, vocab, adjustments);
            }
            const llama_token id = i % 100 == 0 ? top : i > 3940 ? (top + rng() % 3) % n_known : rng() % n_known;  // then repeats
            adjustments.accept(id);
            llama_sampler_accept(chain.get(), id);
        }
        common_chain_plan(chain.get(), p, vocab, adjustments);
        GGML_ASSERT(listed(adjustments) == listed_anew(chain.get(), p));
        const llama_sampler_ptr twin(llama_sampler_clone(chain.get())), triplet(llama_sampler_clone(chain.get()));

        auto scratch = logits;
        std::vector<llama_token_data> all = all_of(logits), few;
        const bool taken = common_shortlist(chain.get(), { chain.get(), p, vocab, adjustments }, seed % 3, scratch.data(), scratch.size(), few);
        const auto & list = adjustments.tokens();
        n_taken += taken;
        n_dry   += taken && std::any_of(list.begin(), list.end(), [](const auto & token) { return token.dry != 0; });
        longest = std::max(longest, taken ? few.size() : 0);

        std::vector<llama_token_data> sent;
        const bool settled = common_device_shortlist(chain.get(), { chain.get(), p, vocab, adjustments }, seed % 3, best_of(all), sent);
        n_settled += settled;

        const llama_token expected = pick(twin.get(), all);
        if (settled && (pick(triplet.get(), sent) != expected || (p.temp > 0 && sent.size() != all.size()))) {
            GGML_ABORT("seed %d differs on a device", seed);
        }
        if (scratch != logits || (taken && pick(chain.get(), few) != expected)) {
            GGML_ABORT("seed %d differs", seed);
        }
    }
    printf("%zu %zu %zu %zu\n", n_taken, n_dry, longest, n_settled);
}

static double deviation(int seed, float spread, float top_p, float min_p, float temp, bool only_dry = false) {
    std::mt19937 rng(seed);
    auto logits = noise(rng, llama_vocab_n_tokens(vocab) + 77, spread, 1e6f);
    logits.back() = 3 * spread;  // in the last block, which is not whole

    common_params_sampling p;
    p.seed  = seed;
    p.top_k = 0;
    p.top_p = top_p;
    p.min_p = min_p;
    p.temp  = temp;
    p.logit_bias      = { { 5, 3 * spread }, { 6, -INFINITY } };
    p.penalty_present = 1.0f;
    p.dry_multiplier  = 1.0f;
    if (only_dry) {
        logits[5]         = 5 * spread;
        p.logit_bias      = {};
        p.penalty_present = 0.0f;
    }

    const auto chain = chain_of(p);
    common_adjustments adjustments;
    for (int i = 0; i < 69; ++i) {  // it ends where token 5 would go on with a repeat
        llama_sampler_accept(chain.get(), i % 32);
    }

    auto kept = all_of(logits);
    pick(chain.get(), kept);
    std::sort(kept.begin(), kept.end(), [](auto & a, auto & b) { return a.p > b.p; });

    constexpr int n_draws = 20000;
    std::vector<int> counts(logits.size());
    for (int i = 0; i < n_draws; ++i) {
        std::vector<llama_token_data> one;
        GGML_ASSERT(common_shortlist(chain.get(), { chain.get(), p, vocab, adjustments }, true, logits.data(), logits.size(), one));
        counts[pick(chain.get(), one)]++;
    }

    // Unlikely tokens are counted together. Rounding may move top-p's cut by a token.
    double chi2 = 0, expected = 0, seen = 0;
    int n_groups = 0, n_inside = 0;
    for (const auto & token : kept) {
        expected += token.p * n_draws;
        seen     += counts[token.id];
        n_inside += counts[token.id];
        if (expected >= 200) {
            chi2 += (seen - expected) * (seen - expected) / expected;
            n_groups++;
            expected = seen = 0;
        }
    }
    GGML_ASSERT(n_inside >= n_draws - (kept.size() > 500 ? 8 : 0));
    return (chi2 - n_groups) / std::sqrt(2.0 * n_groups);
}

int main(int, char ** argv) {
    auto params = llama_model_default_params();
    params.vocab_only = true;
    const llama_model_ptr model(llama_model_load_from_file(argv[1], params));
    vocab = llama_model_get_vocab(model.get());

    same_tokens();

    double worst = -INFINITY;
    int seed = 0;
    for (const float spread : { 1.0f, 4.0f }) {
        seed++;
        worst = std::max({ worst, deviation(seed, spread, 1.0f, 0.0f, 1.0f), deviation(seed + 10, spread, 1.0f, 0.01f, 0.8f),
                           deviation(seed + 20, spread, 0.95f, 0.0f, 0.6f), deviation(seed + 30, spread, 0.6f, 0.02f, 3.0f),
                           deviation(seed + 40, spread, 1.0f, 0.0f, 1.0f, true) });
    }
    printf("%.2f\n", worst);
}
