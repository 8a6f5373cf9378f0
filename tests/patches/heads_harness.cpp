// Prepares a step of the second of two sequences, each with a cache of its own, and discards it.
//
//   heads_harness MODEL
//
// Prints where each cache searches for free cells, before and after. Compile it with -fno-access-control.

#include "common.h"
#include "llama-ahead.h"
#include "llama-memory-parts.h"

#include <cstdio>

static void print_heads(llama_context * ctx) {
    llama_memory_i * attn = llama_memory_parts(llama_get_memory(ctx)).attn;
    auto *           iswa = dynamic_cast<llama_kv_cache_iswa *>(attn);

    for (const auto * kv : { iswa ? iswa->get_base() : (llama_kv_cache *) attn, iswa ? iswa->get_swa() : nullptr }) {
        for (const uint32_t head : kv ? kv->v_heads : std::vector<uint32_t>()) {
            printf("%u ", head);
        }
    }
    printf("\n");
}

int main(int, char ** argv) {
    ggml_backend_load_all();

    llama_context_params params = llama_context_default_params();
    params.n_ctx                = 1024;
    params.n_seq_max            = 2;
    params.kv_unified           = false;

    llama_context * ctx =
        llama_init_from_model(llama_model_load_from_file(argv[1], llama_model_default_params()), params);

    common_batch batch(ctx);

    const auto tokens = [&](const int sequence, const int begin, const int end) {
        batch.clear();
        for (int position = begin; position < end; ++position) {
            batch.add(300, position, sequence, true);
        }
        return batch.get();
    };
    llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, tokens(0, 0, 9));
    llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, tokens(1, 0, 30));
    llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, tokens(1, 30, 31));

    print_heads(ctx);
    const bool prepared = llama_prepare(ctx, tokens(1, 31, 32));
    llama_prepare_discard(ctx);
    print_heads(ctx);

    return !prepared;
}
