#pragma once

#include "llama-guess.h"

#include <array>
#include <cstdint>
#include <vector>

class llm_graph_result;
struct llama_ubatch;

// Queues a graph behind work that is still to compute some of its inputs, without waiting for the device.
//
// The host sets the inputs as ever, with placeholders. They are put aside in pinned memory, so that the next graph can
// be set up at once, and a kernel copies them from there. Rows that lie on the device replace the placeholders.
class llama_feed {
  public:
    // Where a token's inputs will lie on the device. Null for what the batch gives.
    struct row {
        const void * embd  = nullptr;
        const void * state = nullptr;
    };

    ggml_backend_t backend = nullptr;

    // Takes a graph that has just been split. Returns why such graphs cannot be fed, or null.
    const char * init(ggml_backend_sched_t sched, const llm_graph_result & res, const ggml_tensor * token_table);

    // `rows` has an entry for each token of the whole batch. Those are read only after `ready`, unless it is null.
    // Returns false, and has queued nothing, if this graph cannot be fed.
    bool upload(ggml_backend_sched_t sched, const llm_graph_result & res, const llama_ubatch & ubatch,
                const std::vector<row> & rows, ggml_backend_event_t ready);

    // queues the graph whose inputs have been uploaded
    ggml_status launch(ggml_backend_sched_t sched);

    void copy(const std::vector<ggml_copy> & copies) const;

  private:
    struct stage {
        ggml_backend_buffer_ptr buffer;
        ggml_backend_event_ptr  done;
    };

    const ggml_tensor * table       = nullptr;
    ggml_backend_copy_t copy_kernel = nullptr;

    // as many graphs may be queued before the host has to wait
    std::array<stage, 4> stages;
    size_t               n_launched = 0;
    size_t               too_large  = SIZE_MAX;  // to pin

    const char * obstacle(ggml_backend_sched_t sched, const llm_graph_result & res) const;

    char * next_stage(size_t size);
};
