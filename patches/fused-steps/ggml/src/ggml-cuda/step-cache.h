#pragma once

// Planning a graph takes up to 4 ms, and a graph that is not replayed from a capture needs its plan in every step. So
// the latest plans are kept. Nothing here needs CUDA.

#include "step-plan.h"

#include <cstdint>
#include <list>
#include <memory>

class step_cache {
  public:
    struct entry {
        std::unique_ptr<step_plan> plan;  // null until the caller has made it

        const char * scratch = nullptr;  // what the plan is bound to
    };

    // The entry of this graph, which is valid until the next call. A graph that was built anew has the entry of an
    // earlier one if all its tensors are the same and lie at the same addresses.
    entry & find(const ggml_cgraph * cgraph, int device);

  private:
    // of all the graphs together, for which the plans take about 15 MB
    static constexpr int MAX_NODES = 1 << 16;

    static constexpr size_t MAX_SLOTS = 1024;

    struct slot {
        const ggml_cgraph * cgraph;
        int                 device;
        int                 n_nodes;
        uint64_t            uid;
        uint64_t            fingerprint;
        entry               kept;
    };

    std::list<slot> slots;  // the latest first

    int n_nodes = 0;
};
