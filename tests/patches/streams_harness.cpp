// Decodes the steps of a server whose slots come and go, each with a cache of its own.
//
//   streams_harness MODEL...
//
// For each model and type of cache that can skip idle sequences, prints its name, how many steps reused their graph,
// and the median and the worst NMSE of a row of logits against upstream's splits. For any other it prints the reason.
// Logits that were left on the device must come back bit for bit, and their shortlists must hold the best of them.

#include "llama-cpp.h"
#include "llama-kv-gaps.h"
#include "llama-shortlists.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <random>
#include <vector>

using rows = std::vector<std::vector<float>>;
using step = std::vector<std::pair<int, int>>;  // each sequence with its number of tokens, in the order of the batch

constexpr int N_SEQS = 7;

static const step APART  = { { 0, 1 }, { 2, 1 }, { 3, 1 }, { 6, 1 } };
static const step DRAFTS = { { 1, 4 }, { 3, 4 }, { 6, 4 } };

static const step STEPS[] = {
    { { 0, 9 }, { 2, 40 }, { 6, 70 } },
    { { 0, 1 }, { 2, 1 }, { 6, 1 }, { 3, 70 } },  // one joins in a gap
    APART,
    APART,
    APART,
    APART,
    { { 0, 1 }, { 2, 1 }, { 3, 1 }, { 6, 1 }, { 1, 5 } },
    { { 1, 1 }, { 2, 1 }, { 3, 1 } },  // neighbours
    { { 2, 1 }, { 1, 1 }, { 3, 1 } },  // the same out of order
    DRAFTS,
    DRAFTS,
    DRAFTS,
    { { 0, 2 }, { 2, 4 }, { 6, 1 }, { 5, 3 } },
    { { 0, 1 }, { 5, 1 } },
    { { 1, 1 }, { 6, 1 } },  // as many, but others
    { { 4, 19 } },           // the products' odd sizes of group
    { { 4, 37 } },
    { { 4, 53 } },
};

static llama_context_ptr context_of(llama_model * model, ggml_type cache) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx                = 256 * N_SEQS;
    params.n_batch = params.n_ubatch = 128;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = cache;
    params.n_seq_max              = N_SEQS;
    params.no_perf                = false;
    params.flash_attn_type        = LLAMA_FLASH_ATTN_TYPE_ENABLED;

    return llama_context_ptr(llama_init_from_model(model, params));
}

static void check(const ggml_shortlist & list, const std::vector<float> & row) {
    std::vector<float> sorted = row;
    std::sort(sorted.begin(), sorted.end(), std::greater<float>());

    GGML_ASSERT(list.n >= std::min<int64_t>(GGML_SHORTLIST_MIN, row.size()));
    for (int i = 0; i < list.n; ++i) {
        GGML_ASSERT(list.tokens[i].logit == sorted[i] && row.at(list.tokens[i].id) == sorted[i]);
    }
}

static rows logits_of(llama_context * ctx, int & n_lists) {
    static llama_batch batch = llama_batch_init(128, 0, 1);

    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));

    std::mt19937 random(7);
    rows         found;

    int positions[N_SEQS] = {};
    for (const step & each : STEPS) {
        batch.n_tokens = 0;
        for (const auto & [sequence, count] : each) {
            for (int i = 0; i < count; ++i) {
                const int j        = batch.n_tokens++;
                batch.token[j]     = random() % std::min(n_vocab, 128);
                batch.pos[j]       = positions[sequence]++;
                batch.n_seq_id[j]  = 1;
                batch.seq_id[j][0] = sequence;
                batch.logits[j]    = count <= 4 || i == count - 1;
            }
        }
        GGML_ASSERT(llama_decode(ctx, batch) == 0);
        llama_synchronize(ctx);

        // the first output is not read, or the next steps would send all
        for (int j = std::find(batch.logits, batch.logits + 128, 1) - batch.logits + 1; j < batch.n_tokens; ++j) {
            if (batch.logits[j] && (j < 4 || j % 2 == 1)) {
                const ggml_shortlist * list = llama_get_shortlist_ith(ctx, j);
                const float *          row  = llama_get_logits_ith(ctx, j);

                found.emplace_back(row, row + n_vocab);
                if (list) {
                    check(*list, found.back());
                    n_lists++;
                }
            }
        }
    }
    return found;
}

static void compare(llama_model * model, ggml_type cache) {
    const auto plain = context_of(model, cache), gaps = context_of(model, cache), kept = context_of(model, cache);

    const char * obstacle = plain ? llama_kv_allow_gaps(gaps.get()) : "no context";
    if (obstacle) {
        printf("%s\n", obstacle);
        return;
    }
    GGML_ASSERT(!llama_kv_allow_gaps(kept.get()) && !llama_shortlists_init(kept.get(), true));

    int        n_lists  = 0;
    const rows expected = logits_of(plain.get(), n_lists), found = logits_of(gaps.get(), n_lists);
    GGML_ASSERT(n_lists == 0);
    GGML_ASSERT(logits_of(kept.get(), n_lists) == found);
    GGML_ASSERT(n_lists == (int) found.size());

    std::vector<double> errors;
    for (size_t i = 0; i < found.size(); ++i) {
        double error = 0.0, size = 0.0;
        for (size_t j = 0; j < found[i].size(); ++j) {
            error += (found[i][j] - expected[i][j]) * (found[i][j] - expected[i][j]);
            size += expected[i][j] * expected[i][j];
        }
        errors.push_back(error / size);
    }
    std::sort(errors.begin(), errors.end());

    printf("%d %g %g\n", llama_perf_context(gaps.get()).n_reused, errors[errors.size() / 2], errors.back());
}

int main(int argc, char ** argv) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_load_all();

    for (int i = 1; i < argc; ++i) {
        llama_model_params params = llama_model_default_params();
        params.use_extra_bufts    = false;

        const llama_model_ptr model(llama_model_load_from_file(argv[i], params));
        const ggml_type       cache = getenv("CACHE_Q8_0") ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;

        printf("%s: ", std::filesystem::path(argv[i]).stem().c_str());
        fflush(stdout);
        compare(model.get(), cache);
    }
}
