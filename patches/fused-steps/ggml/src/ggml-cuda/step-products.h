#pragma once

#include "mmv-stream.h"
#include "step-plan.h"

// A job of ggml_cuda_mmv_stream, with tensors for its pointers.
struct step_product {
    mmv_stream_job     job     = {};
    mmv_stream_routing routing = {};

    const ggml_tensor * x      = nullptr;
    const ggml_tensor * w[2]   = {};
    const ggml_tensor * add[2] = {};
    const ggml_tensor * gate   = nullptr;
    const ggml_tensor * dst    = nullptr;

    const ggml_tensor * w_scale[2]   = {};
    const ggml_tensor * logits       = nullptr;
    const ggml_tensor * ids          = nullptr;
    const ggml_tensor * weights      = nullptr;
    const ggml_tensor * score_bias   = nullptr;
    const ggml_tensor * expert_bias  = nullptr;
    const ggml_tensor * expert_scale = nullptr;

    int ncols   = 0;
    int ntokens = 0;
    int skipped[2] = {}; // rows at the start of w and add, where gate and up are halves of one matrix
};

// Fills in matrix i and the input from a product, which may be multiplied by its matrix's scale, if the kernel can take
// them. It is a product of the experts that ids names, or of a plain matrix if that is null.
bool step_match_matrix(const step_graph & graph, const ggml_tensor * node, const ggml_tensor * ids, step_product & product, int i);

// The same for a GLU of two products, or an activation of one.
bool step_match_activation(const step_graph & graph, const ggml_tensor * node, const ggml_tensor * ids, step_product & product);

// The node that computes t, if it has no other reader. Else null.
static inline const ggml_tensor * step_inner(const step_graph & graph, const ggml_tensor * t) {
    return graph.inner(t, graph.plain(t)->op);
}

// The weighted sum of each token's experts that ends in this node, as two products.
bool step_match_experts(const step_graph & graph, const ggml_tensor * node, step_product & in, step_product & out);
