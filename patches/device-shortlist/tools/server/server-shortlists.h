#pragma once

#include "../../src/llama-shortlists.h"
#include "server-fast-paths.h"
#include "shortlist.h"

// Leaves the logits on the device. LLAMA_DEVICE_SHORTLIST=0 turns that off, and 1 forces it even on a CPU.
inline bool server_shortlists_init(llama_context * ctx, const common_params & params) {
    const int mode = server_fast_paths::setting("LLAMA_DEVICE_SHORTLIST");

    return server_fast_paths::log("device-shortlist",
                                  mode == 0                        ? "LLAMA_DEVICE_SHORTLIST=0" :
                                  !common_shortlist_enabled()      ? "it needs sampling-shortlist" :
                                  params.sampling.backend_sampling ? "--backend-sampling is set" :
                                                                     llama_shortlists_init(ctx, mode > 0));
}
