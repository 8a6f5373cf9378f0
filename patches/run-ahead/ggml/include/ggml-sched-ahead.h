#pragma once

#include "ggml-backend.h"

// Uploading the inputs of the next run of a graph while it is still running.
// note: not in ggml-backend.h, so that builds with and without it share their compiled kernels

#ifdef  __cplusplus
extern "C" {
#endif

    // why no backend has its inputs queued, or NULL
    GGML_API const char * ggml_backend_sched_queue_obstacle(ggml_backend_sched_t sched);

    // why the inputs of the graph that was split last cannot be set while it runs and be uploaded ahead, or NULL
    GGML_API const char * ggml_backend_sched_upload_ahead_obstacle(ggml_backend_sched_t sched);

    // queues the upload of every input but `late` behind the work in flight
    GGML_API void ggml_backend_sched_upload_ahead(ggml_backend_sched_t sched, const struct ggml_tensor * late);

    // makes the next run rely on those uploads; `late` alone may have been set since
    GGML_API void ggml_backend_sched_use_uploads(ggml_backend_sched_t sched, const struct ggml_tensor * late);

    struct ggml_backend_sched_input {
        struct ggml_tensor * input;
        struct ggml_tensor * copy;  // in the split
        bool                 early; // whether it can be uploaded ahead
    };

    // counts the inputs that the last split needs, and lists them unless `inputs` is NULL
    GGML_API int ggml_backend_sched_get_last_inputs(ggml_backend_sched_t sched, const struct ggml_tensor * late, struct ggml_backend_sched_input * inputs);

    // computes every split but the last; these must be on the host
    GGML_API enum ggml_status ggml_backend_sched_compute_first_splits(ggml_backend_sched_t sched);

    // queues the last split alone, on the inputs that it has by then
    GGML_API enum ggml_status ggml_backend_sched_compute_last_split(ggml_backend_sched_t sched);

#ifdef  __cplusplus
}
#endif
