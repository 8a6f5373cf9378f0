#pragma once

#include "ggml-backend.h"

// Choosing on the device the few tokens of a row of logits that a sampler is likely to need.
// note: not in ggml-backend.h, so that builds with and without it share their compiled kernels

#define GGML_SHORTLIST_MIN 192
#define GGML_SHORTLIST_MAX 511

struct alignas(8) ggml_shortlist_token {
    int32_t id;
    float   logit;
};

// The best tokens of a row, best first. No other has a higher logit than the last, and none is NaN.
// As a rule there are at least GGML_SHORTLIST_MIN. There may be none, if too many tokens tie.
struct ggml_shortlist {
    int64_t                     n;
    struct ggml_shortlist_token tokens[GGML_SHORTLIST_MAX];
};

// The backend function "ggml_backend_shortlist". For each row of `logits`, it queues a shortlist for `lists`, which is
// in a host buffer of the device, and a copy of the row for `copy`, which is on the device like `logits`.
typedef void (*ggml_backend_shortlist_t)(ggml_backend_t backend, const float * logits, int32_t n_vocab, int32_t n_rows,
                                         float * copy, struct ggml_shortlist * lists);
