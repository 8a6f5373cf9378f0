#include "device-shortlist.h"

#include <algorithm>
#include <cmath>

// whether the first `n` tokens of the list settle the choice
static bool shortlist_of_first(llama_sampler * chain, const common_chain_plan & plan, int32_t top_k,
                               const ggml_shortlist_token * first, int32_t n, std::vector<llama_token_data> & out) {
    std::vector<llama_token_data> best;
    best.reserve(n);
    out.clear();

    for (const ggml_shortlist_token * token = first; token < first + n; ++token) {
        const ggml_sample_adjustment * adjustment = plan.adjustments.find(token->id);

        const float logit = adjustment ? ggml_sample_adjust(token->logit, *adjustment, plan.penalties) : token->logit;
        if (logit > -INFINITY) {
            best.push_back({ token->id, logit, 0.0f });
            out.push_back({ token->id, token->logit, 0.0f });
        }
    }

    if ((int32_t) best.size() <= top_k || !common_shortlist_holds(chain, plan, top_k, out, best)) {
        return false;
    }

    // The other tokens have at most the last one's logit, and an adjustment makes no more of a lower logit.
    const float ceiling   = first[n - 1].logit;
    const float runner_up = best[top_k].logit;

    const auto stays_out = [&](const ggml_sample_adjustment & adjustment) {
        return ggml_sample_adjust(ceiling, adjustment, plan.penalties) <= runner_up ||
               std::any_of(first, first + n, [&](const auto & token) { return token.id == adjustment.id; });
    };

    return ceiling <= runner_up && std::all_of(plan.adjusted.begin(), plan.adjusted.end(), stays_out);
}

bool common_device_shortlist(llama_sampler * chain, const common_chain_plan & plan, bool token_only,
                             const ggml_shortlist & list, std::vector<llama_token_data> & out) {
    const int32_t top_k = plan.n_needed(token_only);
    if (top_k == 0 || top_k >= list.n || !(plan.penalties.repeat > 0.0f)) {
        return false;
    }

    // the start of the list is enough unless several of its tokens are penalised
    const int32_t n_start = std::min<int32_t>(top_k + 1 + std::min<size_t>(plan.adjusted.size(), 16), list.n);

    return shortlist_of_first(chain, plan, top_k, list.tokens, n_start, out) ||
           (n_start < list.n && shortlist_of_first(chain, plan, top_k, list.tokens, list.n, out));
}
