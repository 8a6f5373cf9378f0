#pragma once

#include "common.cuh"
#include "step-news.h"

class step_plan;

// Runs the fused steps of a graph among the nodes that the back end still computes, on one stream.
class ggml_cuda_steps {
public:
    ggml_cuda_steps(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, bool enabled);
    ~ggml_cuda_steps();

    // Whether there are steps, and nothing is left to do for node i.
    bool passes_over(int i) const;

    // Whether a step does the work of this node of the graph.
    bool replaces(const ggml_tensor * node) const;

    // Whether anything is due before node i.
    bool acts_before(int i) const;

    // Launches what is due before node i. Returns whether the node is done with.
    bool run_before(int i);

    // The graph as far as the nodes from i on may be fused with each other.
    ggml_cgraph * fusable_from(int i);

private:
    ggml_backend_cuda_context & ctx;

    const step_plan * plan = nullptr;

    ggml_cuda_pool_alloc<char> scratch;

    std::unique_ptr<ggml_cgraph> part;

    bool started = false;
};
