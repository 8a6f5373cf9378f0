#pragma once

#include "ggml-backend.h"

// Hint for GGML_OP_FLASH_ATTN_EXT: the mask may end in thousands of -INF columns. Backends are free to ignore it.
// note: not in ggml.h, so that builds with and without it share their compiled kernels

#define GGML_FATTN_LONG_TAIL_PARAM (GGML_MAX_OP_PARAMS/sizeof(int32_t) - 1)

static inline void ggml_fattn_set_long_tail(struct ggml_tensor * t, bool value) {
    t->op_params[GGML_FATTN_LONG_TAIL_PARAM] = value;
}

static inline bool ggml_fattn_get_long_tail(const struct ggml_tensor * t) {
    return t->op_params[GGML_FATTN_LONG_TAIL_PARAM] != 0;
}

// The backend function "ggml_backend_fattn_skips_tail": whether those columns cost nothing for one query per sequence
typedef bool (*ggml_backend_fattn_skips_tail_t)(ggml_backend_dev_t dev, enum ggml_type type_k, enum ggml_type type_v, int64_t head_k, int64_t head_v);
