#pragma once

#include "ggml-cpp.h"
#include "llama.h"

#include <list>
#include <memory>

class llm_graph_result;

// staging API, like llama-ext.h

// From now on the context keeps the graphs of its last few small batches. Returns why it cannot, or null.
LLAMA_API const char * llama_keep_graphs(llama_context * ctx);

// The graphs that a context has put aside, each with the scheduler that split it. They all lie in the same compute
// buffers, which belong to whichever scheduler is in use.
struct llama_kept_graphs {
    static constexpr size_t   N_GRAPHS = 8;
    static constexpr uint32_t N_TOKENS = 128;  // the most of a batch that counts as small

    struct graph {
        ggml_backend_sched_ptr            sched;
        std::unique_ptr<llm_graph_result> res;
    };

    std::list<graph> graphs;  // the last used first
    std::list<graph> spares;  // of no use but to build another graph in

    bool   enabled     = false;
    bool   is_small    = false;  // the graph in use, which can also be reused
    size_t buffer_size = 0;      // when the graphs were allocated
};
