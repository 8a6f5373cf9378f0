// Takes the n best of seeded logits twice, from all of them and from the shortlist. Prints the longest shortlist
// where there are no ties, or the first case in which the two differ.
#include "shortlist.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>
#include <set>

static std::vector<float> best(const std::vector<llama_token_data> & tokens, std::map<llama_token, float> biases, int n) {
    std::vector<float> logits;
    for (const auto & token : tokens) {
        logits.push_back(token.logit + (biases.count(token.id) ? biases[token.id] : 0.0f));
    }
    std::partial_sort(logits.begin(), logits.begin() + n, logits.end(), std::greater<float>());
    logits.resize(n);
    return logits;
}

int main() {
    size_t longest = 0;
    for (int seed = 0; seed < 1000; ++seed) {
        std::mt19937 rng(seed);
        std::normal_distribution<float> normal;

        const int   n_vocab = seed % 100 ? 1 + rng() % 8000 : 150001;
        const int   n       = 1 + rng() % 128;
        const float grain   = seed % 3 ? 1e6f : 2.0f; // a coarse grain makes ties

        std::vector<float>            logits;
        std::vector<llama_token_data> all, few;
        for (int id = 0; id < n_vocab; ++id) {
            logits.push_back(rng() % 50 ? std::round(normal(rng) * grain) : -INFINITY);
            all.push_back({ id, logits.back(), 0.0f });
        }

        // Some are repeated, some are no token, and the very best is often banned.
        std::map<llama_token, float> biases;
        std::vector<llama_token>     adjusted;
        for (int left = rng() % 80; left > 0; --left) {
            const int top = std::max_element(logits.begin(), logits.end()) - logits.begin();
            adjusted.push_back(left % 8 ? (int) (rng() % (n_vocab + 4)) - 2 : top);
            biases[adjusted.back()] = rng() % 4 ? std::round(3 * normal(rng) * grain) : -INFINITY;
        }

        if (!common_shortlist(logits.data(), n_vocab, n, adjusted, few)) {
            if (n_vocab < 4000) {
                continue;
            }
            printf("seed %d is refused\n", seed);
            return 1;
        }

        std::set<llama_token> ids;
        for (const auto & token : few) {
            ids.insert(token.id);
        }
        if (ids.size() != few.size() || best(few, biases, n) != best(all, biases, n)) {
            printf("seed %d differs\n", seed);
            return 1;
        }
        longest = std::max(longest, grain > 2 && n_vocab > 4000 ? few.size() : 0);
    }
    printf("%zu\n", longest);
}
