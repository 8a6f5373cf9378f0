#pragma once

#include "../../src/llama-checkpoints.h"
#include "server-fast-paths.h"
#include "speculative.h"

#include <vector>

// Takes memory only if drafts can be longer than the context can take back by itself. `spec` may be null.
inline void server_checkpoints_init(llama_context * ctx, common_speculative * spec, common_context_seq_rm_type type) {
    if (spec && type != COMMON_CONTEXT_SEQ_RM_TYPE_PART &&
        common_speculative_n_max(spec) > (int32_t) llama_n_rs_seq(ctx)) {
        const int n = server_fast_paths::setting("LLAMA_DEVICE_CHECKPOINTS");

        server_fast_paths::log("device-checkpoints",
                               n == 0 ? "LLAMA_DEVICE_CHECKPOINTS=0" : llama_checkpoints_init(ctx, n));
    }
}

// Returns false if the slot needs a checkpoint on the host. Slot is the server's own type, which no header declares.
template <typename Slot>
bool server_checkpoint_save(llama_context * ctx, const std::vector<Slot> & slots, const Slot & slot) {
    for (const Slot & other : slots) {
        if (other.spec_draft.empty()) {
            llama_checkpoint_drop(ctx, other.id);
        }
    }

    return llama_checkpoint_save(ctx, slot.id);
}
