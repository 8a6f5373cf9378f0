// Takes a delta net through a seeded mix of verifications, rollbacks, prompts, forks, saves and restores.
//
//   folds_harness MODEL SNAPSHOTS SEQUENCES ROUNDS [watch]
//
// prints a line for each with a hash of what came out, and at the end how many steps left a state folded. With `watch`,
// an evaluation callback reads the states during some steps.

#include "llama-cpp.h"
#include "llama-memory-parts.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string_view>

static void print_hash(const void * data, size_t size) {
    printf(" %zx", std::hash<std::string_view>()({ (const char *) data, size }));
}

class session {
  public:
    session(llama_model * model, int snapshots, int sequences, bool watched) :
        snapshots(snapshots), n_vocab(llama_vocab_n_tokens(llama_model_get_vocab(model))), positions(sequences) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx                = 256 * sequences;
        params.n_batch = params.n_ubatch = N_BATCH;
        params.n_threads = params.n_threads_batch = 1;
        params.n_seq_max                          = sequences;
        params.n_rs_seq                           = snapshots;
        params.kv_unified                         = true;
        params.flash_attn_type                    = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        params.cb_eval                            = watched ? watch : nullptr;
        params.cb_eval_user_data                  = this;

        ctx.reset(llama_init_from_model(model, params));
        GGML_ASSERT(ctx);
        memory = llama_get_memory(ctx.get());
    }

    int n_folded = 0;

    // Mostly the same batch as before, so that graphs are replayed.
    void round() {
        if (members.empty() || draw(3) == 0) {
            const int lengths[] = { 1, 1 + draw(8), 1 + draw(8), snapshots + 1, snapshots + 1 };

            n_tokens = lengths[draw(5)];
            members.resize(positions.size());
            std::iota(members.begin(), members.end(), 0);
            std::shuffle(members.begin(), members.end(), random);
            members.resize(1 + draw(members.size()));
        }
        step(members, n_tokens);

        const int one   = members[draw(members.size())];
        const int other = draw(positions.size());
        switch (draw(14)) {
            case 0:
                return save(other);
            case 1:
                return restore(one, other);
            case 2:
                return save_and_restore_all();
            case 3:
                return fork(one, other);
            case 4:
                return forget(other);
            case 5:
                return checkpoint(one, 0);
            case 6:
                return checkpoint(one, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE);
            case 7:
                return step(members, 9 + draw(32));
        }
    }

  private:
    static constexpr int N_BATCH = 256;

    const int snapshots;
    const int n_vocab;

    llama_context_ptr ctx;
    llama_memory_t    memory;
    llama_batch       batch = llama_batch_init(N_BATCH, 0, 1);

    std::mt19937     random{ 7 };
    std::vector<int> positions;
    std::vector<int> members;

    int     n_tokens = 0;
    ggml_op watching = GGML_OP_NONE;

    int draw(int n) { return random() % n; }

    // Of the cache itself, only the first slot is sure to be in use.
    static bool watch(ggml_tensor * t, bool ask, void * data) {
        const auto &        self = *(const session *) data;
        const ggml_tensor * root = t->src[0] && t->src[0]->view_src ? t->src[0]->view_src : t->src[0];

        if (ask) {
            return t->op == self.watching && root && strncmp(root->name, "cache_s_", 8) == 0;
        }
        std::vector<char> bytes(t->nb[1] * std::min<size_t>(t->ne[1], self.positions.size()));
        ggml_backend_tensor_get(t, bytes.data(), 0, bytes.size());
        printf(" seen");
        print_hash(bytes.data(), bytes.size());
        return true;
    }

    // What lies in this slot of the last step's cells, in the first layer.
    std::vector<float> stored(int slot, size_t n_sequences) const {
        const llama_memory_recurrent * states = llama_memory_parts(memory).recr;

        const ggml_tensor * cache = *std::find_if(states->s_l.begin(), states->s_l.end(), [](auto * t) { return t; });

        std::vector<float> rows(n_sequences * cache->ne[0]);
        ggml_backend_tensor_get(cache, rows.data(), (slot * states->size + states->head) * cache->nb[1],
                                n_sequences * cache->nb[1]);
        return rows;
    }

    // Decodes, and takes any number of tokens back that it may.
    void step(const std::vector<int> & sequences, int n) {
        const ggml_op watches[] = { GGML_OP_NONE, GGML_OP_NONE, GGML_OP_NONE, GGML_OP_RESHAPE, GGML_OP_GET_ROWS };

        watching       = watches[draw(5)];
        batch.n_tokens = 0;
        for (const int sequence : sequences) {
            if (positions[sequence] > 150) {
                forget(sequence);
            }
            for (int i = 0; i < n; ++i) {
                const int j        = batch.n_tokens++;
                batch.token[j]     = draw(128);
                batch.pos[j]       = positions[sequence]++;
                batch.n_seq_id[j]  = 1;
                batch.seq_id[j][0] = sequence;
                batch.logits[j]    = n <= 8 || i == n - 1;
            }
        }

        printf("step %d of %zu:", n, sequences.size());
        GGML_ASSERT(llama_decode(ctx.get(), batch) == 0);

        // while the step may still run
        if (const int query = draw(16); query < 2) {
            printf(" size%zu",
                   query ? llama_state_get_size(ctx.get()) : llama_state_seq_get_size(ctx.get(), sequences[0]));
        }

        const float * logits   = llama_get_logits(ctx.get());
        const size_t  n_logits = sequences.size() * (n <= 8 ? n : 1) * n_vocab;
        GGML_ASSERT(std::all_of(logits, logits + n_logits, [](float x) { return std::isfinite(x); }));
        print_hash(logits, n_logits * sizeof(float));

        // Logits hide a small error in a state. The oldest snapshot is never folded, nor is what a prompt leaves.
        if (n <= snapshots + 1 || n > 8) {
            const std::vector<float> rows = stored(n <= snapshots + 1 ? n - 1 : 0, sequences.size());
            print_hash(rows.data(), rows.size() * sizeof(float));
        }
        n_folded += std::isnan(stored(0, 1)[0]);

        for (const int sequence : sequences) {
            const int back = n <= snapshots + 1 ? draw(n) : 0;

            positions[sequence] -= back;
            GGML_ASSERT(llama_memory_seq_rm(memory, sequence, positions[sequence], -1));
            printf(" back%d", back);
        }
        puts("");
    }

    std::vector<uint8_t> state_of(int sequence, llama_state_seq_flags flags) {
        std::vector<uint8_t> state(llama_state_seq_get_size_ext(ctx.get(), sequence, flags));
        GGML_ASSERT(llama_state_seq_get_data_ext(ctx.get(), state.data(), state.size(), sequence, flags));
        return state;
    }

    void save(int sequence) {
        const std::vector<uint8_t> state = state_of(sequence, 0);

        printf("save:");
        print_hash(state.data(), state.size());
        puts("");
    }

    void restore(int from, int to) {
        const std::vector<uint8_t> state = state_of(from, 0);

        GGML_ASSERT(llama_state_seq_set_data(ctx.get(), state.data(), state.size(), to));
        positions[to] = positions[from];
        puts("restore");
    }

    // As llama-server does for a draft that is longer than its snapshots.
    void checkpoint(int sequence, llama_state_seq_flags flags) {
        const int position = positions[sequence];
        if (position > 150) {
            return;
        }
        flags |= LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

        const std::vector<uint8_t> state = state_of(sequence, flags);

        step({ sequence }, snapshots + 2);
        GGML_ASSERT(llama_state_seq_set_data_ext(ctx.get(), state.data(), state.size(), sequence, flags));
        GGML_ASSERT(llama_memory_seq_rm(memory, sequence, position, -1));
        positions[sequence] = position;
        puts("checkpoint");
    }

    void save_and_restore_all() {
        std::vector<uint8_t> state(llama_state_get_size(ctx.get()));

        GGML_ASSERT(llama_state_get_data(ctx.get(), state.data(), state.size()));
        GGML_ASSERT(llama_state_set_data(ctx.get(), state.data(), state.size()));
        printf("all:");
        print_hash(state.data(), state.size());
        puts("");
    }

    // The original goes on at once, from a snapshot in the cell that it leaves to the copy.
    void fork(int from, int to) {
        if (from != to) {
            forget(to);
            llama_memory_seq_cp(memory, from, to, -1, -1);
            positions[to] = positions[from];
            puts("fork");
            step({ from }, 1 + draw(snapshots + 1));
        }
    }

    void forget(int sequence) {
        GGML_ASSERT(llama_memory_seq_rm(memory, sequence, -1, -1));
        positions[sequence] = 0;
    }
};

int main(int argc, char ** argv) {
    llama_log_set([](ggml_log_level level, const char * text,
                     void *) { fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); },
                  nullptr);
    ggml_backend_load_all();

    const llama_model_ptr model(llama_model_load_from_file(argv[1], llama_model_default_params()));

    session s(model.get(), atoi(argv[2]), atoi(argv[3]), argc > 5);
    for (int i = 0; i < atoi(argv[4]); ++i) {
        s.round();
    }
    printf("folded %d\n", s.n_folded);
}
