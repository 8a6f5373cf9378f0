#pragma once

#include "ggml-backend.h"

// note: not in ggml-backend.h, so that builds with and without it share their compiled kernels

#ifdef __cplusplus
extern "C" {
#endif

// Exchanges the compute buffers, with the plan of their use, between two schedulers that were made alike.
// The graph that each has allocated can still be computed, until those buffers have to grow.
GGML_API void ggml_backend_sched_swap_buffers(ggml_backend_sched_t a, ggml_backend_sched_t b);

#ifdef __cplusplus
}
#endif
