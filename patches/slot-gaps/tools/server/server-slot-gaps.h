#pragma once

#include "../../src/llama-kv-gaps.h"
#include "server-fast-paths.h"

// Lets busy slots share a step although idle ones lie between them. `draft` may be null.
// LLAMA_SLOT_GAPS=0 turns that off, and 1 forces it even on a CPU.
inline void server_slot_gaps_init(llama_context * ctx, llama_context * draft) {
    const int  mode    = server_fast_paths::setting("LLAMA_SLOT_GAPS");
    const bool has_gpu = llama_model_n_devices(llama_get_model(ctx)) > 0;

    const char * obstacle = mode == 0            ? "LLAMA_SLOT_GAPS=0" :
                            mode < 0 && !has_gpu ? "there is no GPU" :
                                                   llama_kv_allow_gaps(ctx);

    if (server_fast_paths::log("slot-gaps", obstacle) && draft) {
        server_fast_paths::log("slot-gaps in drafts", llama_kv_allow_gaps(draft));
    }
}
