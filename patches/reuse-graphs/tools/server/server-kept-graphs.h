#pragma once

#include "../../src/llama-kept-graphs.h"
#include "server-fast-paths.h"

// With speculation, batches of a few shapes take turns. `ctx_dft` may be null.
inline void server_keep_graphs(llama_context * ctx_tgt, llama_context * ctx_dft) {
    const char * obstacle = "LLAMA_KEEP_GRAPHS=0";

    if (server_fast_paths::setting("LLAMA_KEEP_GRAPHS") != 0) {
        const char * of_draft  = ctx_dft ? llama_keep_graphs(ctx_dft) : nullptr;
        const char * of_target = llama_keep_graphs(ctx_tgt);

        obstacle = of_target ? of_target : of_draft;
    }

    server_fast_paths::log("keep-graphs", obstacle);
}
