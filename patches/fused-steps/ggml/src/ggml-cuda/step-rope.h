#pragma once

#include "fattn-decode.h"
#include "step-graph.h"

// The parameters of a GGML_OP_ROPE, without its pointers.
fattn_rope step_rope_of(const ggml_tensor * node);

// Whether fattn_rope can describe a GGML_OP_ROPE, and its positions may be read early.
static inline bool step_rope_fits(const step_graph & graph, const ggml_tensor * node) {
    const int mode   = ggml_get_op_params_i32(node, 2);
    const int offset = ggml_get_op_params_i32(node, 15);  // of the rotated dimensions

    return offset == 0 && graph.constant(graph.plain(node->src[1])) &&
           (!node->src[2] || graph.constant(node->src[2])) &&
           (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX || mode == GGML_ROPE_TYPE_MROPE ||
            mode == GGML_ROPE_TYPE_IMROPE);
}
