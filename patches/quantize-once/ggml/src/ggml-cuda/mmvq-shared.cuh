#pragma once

#include "common.cuh"

#include <unordered_set>

// While it lives, the matrix-vector products of a graph that have the same src1, such as Q, K and V, quantize it once.
// The graph must be evaluated by this thread, on one stream.
struct ggml_cuda_mmvq_shared {
    ggml_cuda_mmvq_shared(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, bool enabled);
    ~ggml_cuda_mmvq_shared();

    // Where to quantize src1 to, and whether it is there already. Null if it is not shared.
    static char * get(const ggml_tensor * src1, bool & ready);

private:
    std::unordered_set<const ggml_tensor *> shared;

    ggml_cuda_pool_alloc<char> buffer;

    const ggml_tensor * in_buffer = nullptr;
};
