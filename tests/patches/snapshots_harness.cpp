// Verifies drafts of unequal lengths for several sequences of a recurrent model, takes some of each back, and copies
// them.
//
//   snapshots_harness MODEL unified|apart ROUNDS
//
// Each sequence also runs in a context of its own. The harness prints the largest difference between their logits, the
// rollbacks that were refused at once, and those that were refused and granted after a later batch.

#include "llama-cpp.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

constexpr int N_SEQUENCES = 5;
constexpr int N_SNAPSHOTS = 3;
constexpr int N_BATCH     = 128;

static llama_context_ptr context_of(llama_model * model, int n_sequences, bool unified) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx                = 256 * n_sequences;
    params.n_batch = params.n_ubatch = N_BATCH;
    params.n_threads = params.n_threads_batch = 1;
    params.n_seq_max                          = n_sequences;
    params.n_rs_seq                           = N_SNAPSHOTS;
    params.kv_unified                         = unified;

    return llama_context_ptr(llama_init_from_model(model, params));
}

static void add(llama_batch & batch, llama_token token, int position, int sequence) {
    const int j        = batch.n_tokens++;
    batch.token[j]     = token;
    batch.pos[j]       = position;
    batch.n_seq_id[j]  = 1;
    batch.seq_id[j][0] = sequence;
    batch.logits[j]    = true;
}

int main(int, char ** argv) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_load_all();

    const bool unified = strcmp(argv[2], "unified") == 0;

    const llama_model_ptr   model(llama_model_load_from_file(argv[1], llama_model_default_params()));
    const llama_context_ptr shared = context_of(model.get(), N_SEQUENCES, unified);

    std::vector<llama_context_ptr> alone;
    for (int s = 0; s < N_SEQUENCES; ++s) {
        alone.push_back(context_of(model.get(), 1, true));
    }

    std::mt19937 random(7);
    llama_batch  batch = llama_batch_init(N_BATCH, 0, 1);
    llama_batch  own   = llama_batch_init(N_BATCH, 0, 1);

    int positions[N_SEQUENCES] = {};
    int spare[N_SEQUENCES]     = {};  // tokens that its own context can still take back

    const auto keep = [&](int s, int n) {
        const bool granted = llama_memory_seq_rm(llama_get_memory(shared.get()), s, n, -1);
        if (granted) {
            GGML_ASSERT(llama_memory_seq_rm(llama_get_memory(alone[s].get()), 0, n, -1));
            positions[s] = n;
        }
        spare[s] = 0;
        return granted;
    };

    const auto copy = [&](int from, int to) {
        std::vector<uint8_t> state(llama_state_seq_get_size(alone[from].get(), 0));
        llama_state_seq_get_data(alone[from].get(), state.data(), state.size(), 0);
        llama_state_seq_set_data(alone[to].get(), state.data(), state.size(), 0);

        llama_memory_seq_rm(llama_get_memory(shared.get()), to, -1, -1);
        llama_memory_seq_cp(llama_get_memory(shared.get()), from, to, -1, -1);
        positions[to] = positions[from];
        spare[to] = spare[from] = 0;
    };

    const auto keep_only = [&](int kept) {
        llama_memory_seq_keep(llama_get_memory(shared.get()), kept);
        for (int s = 0; s < N_SEQUENCES; ++s) {
            if (s != kept) {
                llama_memory_clear(llama_get_memory(alone[s].get()), false);
                positions[s] = spare[s] = 0;
            }
        }
    };

    float worst   = 0.0f;
    int   refused = 0;
    int   late[2] = {};

    for (int round = 0; round < atoi(argv[3]); ++round) {
        std::vector<int> members(N_SEQUENCES);
        std::iota(members.begin(), members.end(), 0);
        std::shuffle(members.begin(), members.end(), random);
        members.resize(2 + random() % (N_SEQUENCES - 1));

        int lengths[N_SEQUENCES] = {};

        batch.n_tokens = 0;
        for (const int s : members) {
            if (positions[s] > 200 || random() % 16 == 0) {
                keep(s, 0);
            }
            lengths[s] = random() % 5 == 0 ? 12 : N_SNAPSHOTS + 1 - random() % 2;
            for (int i = 0; i < lengths[s]; ++i) {
                add(batch, random() % 128, positions[s]++, s);
            }
        }
        GGML_ASSERT(llama_decode(shared.get(), batch) == 0);

        int first = 0;
        for (const int s : members) {
            own.n_tokens = 0;
            for (int i = 0; i < lengths[s]; ++i) {
                add(own, batch.token[first + i], batch.pos[first + i], 0);
            }
            GGML_ASSERT(llama_decode(alone[s].get(), own) == 0);

            const float * found    = llama_get_logits_ith(shared.get(), first);
            const float * expected = llama_get_logits_ith(alone[s].get(), 0);

            float error = 0.0f;
            float size  = 0.0f;
            for (int i = 0; i < 128; ++i) {
                error += (found[i] - expected[i]) * (found[i] - expected[i]);
                size += expected[i] * expected[i];
            }
            worst = std::max(worst, std::isfinite(error / size) ? error / size : INFINITY);
            first += lengths[s];
            spare[s] = lengths[s] <= N_SNAPSHOTS + 1 ? lengths[s] - 1 : 0;
        }

        for (int s = 0; s < N_SEQUENCES; ++s) {
            if (spare[s] > 0 && random() % 3 > 0) {
                const bool granted = keep(s, positions[s] - 1 - random() % spare[s]);

                lengths[s] > 0 ? refused += !granted : ++late[granted];
            }
        }

        // while those rollbacks are still pending
        if (const int other = random() % (4 * N_SEQUENCES); other < N_SEQUENCES && other != members[0]) {
            copy(members[0], other);
        } else if (other == N_SEQUENCES && unified) {
            keep_only(members[0]);
        }
    }
    printf("%g %d %d %d\n", worst, refused, late[0], late[1]);
}
