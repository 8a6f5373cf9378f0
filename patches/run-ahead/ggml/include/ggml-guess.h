#pragma once

#include "ggml-backend.h"
#include "ggml-sample.h"

// Guessing on the device which token the host will sample, so that the next step need not wait for the host.
// note: not in ggml-backend.h, so that builds with and without it share their compiled kernels

#define GGML_GUESS_MAX_ROWS    64
#define GGML_GUESS_MAX_TOP_K  128
#define GGML_GUESS_MAX_BANNED  16

// the samplers of one row of logits, in the order in which they apply
struct ggml_guess_params {
    int32_t n_banned; // saves the launch that adjusts; only with top-k
    int32_t banned[GGML_GUESS_MAX_BANNED];
    int32_t top_k;    // 0 for a race among all tokens
    float   top_p;
    float   min_p;
    float   temp;     // positive
    float   draw;     // in [0, 1]; with top-k

    uint64_t race_seed;

    // these come before all of the above; each token once
    int32_t                               n_adjusted;
    const struct ggml_sample_adjustment * adjusted;
    struct ggml_sample_penalties          penalties;
};

// The backend function "ggml_backend_guess". For each row of `logits`, it queues the choice of a token for `ids`, and
// the lookup of that token in `table` for `embd`, which may overlap `logits`. It may change the logits.
// `ids` is in a host buffer of the device. `table` and `adjusted` are there or on the device, and no kernel in flight
// writes them. The type of `table` must pass ggml_guess_supports_type.
typedef void (*ggml_backend_guess_t)(ggml_backend_t backend, const struct ggml_tensor * logits, const struct ggml_guess_params * params,
        const struct ggml_tensor * table, int32_t * ids, struct ggml_tensor * embd);

struct ggml_copy {
    void       * dst;
    const void * src;
    size_t       size;
};

// The backend function "ggml_backend_copy". It queues copies to the device, from the device or from its host buffers,
// as one launch. None may write what another reads.
typedef void (*ggml_backend_copy_t)(ggml_backend_t backend, const struct ggml_copy * copies, size_t n);

// the products that dequantize these types are exact in F32, so every backend looks up the same bits
static inline bool ggml_guess_supports_type(enum ggml_type type) {
    switch (type) {
        case GGML_TYPE_F32:  case GGML_TYPE_F16:  case GGML_TYPE_BF16:
        case GGML_TYPE_Q4_0: case GGML_TYPE_Q4_1: case GGML_TYPE_Q5_0: case GGML_TYPE_Q5_1: case GGML_TYPE_Q8_0:
        case GGML_TYPE_Q2_K: case GGML_TYPE_Q3_K: case GGML_TYPE_Q4_K: case GGML_TYPE_Q5_K: case GGML_TYPE_Q6_K:
        case GGML_TYPE_IQ3_S: case GGML_TYPE_IQ4_XS:
            return true;
        default:
            return false;
    }
}
