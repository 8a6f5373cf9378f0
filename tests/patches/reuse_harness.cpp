// Decodes single tokens in one slot, and then in one and in two of llama-server's default slots.
//
//   reuse_harness STEPS MODEL...
//
// Prints a line for each model: its name, how many steps built a graph, how many could not be prepared although the
// context has no obstacle, and a hash of the logits.

#include "common.h"
#include "llama-ahead.h"

#include <cstdio>
#include <filesystem>
#include <string_view>

struct tally {
    int    built      = 0;
    int    unprepared = 0;
    size_t hash       = 0;
};

static void decode(llama_model * model, int slots, int busy, int steps, tally & found) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx                = 1024;
    params.n_batch = params.n_ubatch = 32;
    params.n_threads = params.n_threads_batch = 1;
    params.n_seq_max                          = slots;
    params.kv_unified                         = slots > 1;
    params.flash_attn_type                    = LLAMA_FLASH_ATTN_TYPE_ENABLED;

    const llama_context_ptr ctx(llama_init_from_model(model, params));
    GGML_ASSERT(ctx);

    const bool   prepares = !llama_prepare_obstacle(ctx.get());
    const size_t row_size = llama_vocab_n_tokens(llama_model_get_vocab(model)) * sizeof(float);

    common_batch batch(ctx.get());

    const auto at = [&](int position) {
        batch.clear();
        for (int slot = 0; slot < busy; ++slot) {
            batch.add((7 * position + slot) % 100, position, slot, true);
        }
        return batch.get();
    };

    for (int position = 0; position < steps; ++position) {
        GGML_ASSERT(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, at(position)) == 0);
        found.unprepared += prepares && !llama_prepare(ctx.get(), at(position + 1));

        for (int slot = 0; slot < busy; ++slot) {
            const std::string_view row((const char *) llama_get_logits_ith(ctx.get(), slot), row_size);
            found.hash = 31 * found.hash + std::hash<std::string_view>()(row);
        }
    }
    found.built += steps - llama_perf_context(ctx.get()).n_reused;
}

int main(int argc, char ** argv) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_load_all();

    static ggml_backend_dev_t none[] = { nullptr };

    llama_model_params params = llama_model_default_params();
    params.devices            = none;
    params.use_extra_bufts    = false;

    for (int i = 2; i < argc; ++i) {
        const llama_model_ptr model(llama_model_load_from_file(argv[i], params));

        tally found;
        decode(model.get(), 1, 1, atoi(argv[1]), found);
        decode(model.get(), 4, 1, atoi(argv[1]), found);
        decode(model.get(), 4, 2, atoi(argv[1]), found);

        printf("%s %d %d %zx\n", std::filesystem::path(argv[i]).stem().c_str(), found.built, found.unprepared,
               found.hash);
    }
}
