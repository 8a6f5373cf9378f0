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

    const ggml_tensor * logits       = nullptr;
    const ggml_tensor * score_bias   = nullptr;
    const ggml_tensor * expert_bias  = nullptr;
    const ggml_tensor * expert_scale = nullptr;

    int ncols   = 0;
    int ntokens = 0;
    int skipped[2] = {}; // rows at the start of w and add, where gate and up are halves of one matrix
};

// Fills in matrix i and the input from a GGML_OP_MUL_MAT or GGML_OP_MUL_MAT_ID, if the kernel can take them.
bool step_match_matrix(const step_graph & graph, const ggml_tensor * node, step_product & product, int i);

// The same for a GGML_OP_GLU of two products: of the experts that ids names, or of plain matrices if it is null.
bool step_match_glu(const step_graph & graph, const ggml_tensor * glu, const ggml_tensor * ids, step_product & product);

// The weighted sum of a token's experts that ends in this node, as two products.
bool step_match_experts(const step_graph & graph, const ggml_tensor * node, step_product & in, step_product & out);
