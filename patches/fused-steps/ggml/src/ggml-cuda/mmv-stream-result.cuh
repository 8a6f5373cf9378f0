#pragma once

#include "mmv-stream.h"
#include "unary.cuh"

// Whether the job has a gate and an up matrix.
static __host__ __device__ __forceinline__ bool mmv_stream_is_paired(const mmv_stream_job & job) {
    return job.kind == MMV_STREAM_GLU || (job.kind == MMV_STREAM_EXPERTS_IN && !job.unary);
}

static inline bool mmv_stream_has_general_result(const mmv_stream_job & job) {
    return job.unary || job.scale != 1.0f || job.w_scale[0] || job.w_scale[1];
}

// A value of dst, from the products with gate and up, or from two parts of the product with the one matrix.
template <bool general = true>
static __device__ __forceinline__ float mmv_stream_result(const mmv_stream_job & job, const bool paired,
                                                          const int expert, float first, float second, const float add0,
                                                          const float add1) {
    if constexpr (general) {
        const float scale = job.w_scale[0] ? job.scale * job.w_scale[0][expert] : job.scale;

        first *= scale;
        second *= !paired ? scale : job.w_scale[1] ? job.w_scale[1][expert] : 1.0f;
    }

    const float gate = (paired ? first : first + second) + add0;
    if (!paired && !(general && job.unary)) {
        return gate + add1;
    }
    if (general && job.glu_op == GGML_GLU_OP_REGLU) {
        return gate < 0.0f ? 0.0f : gate * gate;
    }
    return ggml_cuda_op_glu_single(job.glu_op, gate, paired || job.add[1] ? (paired ? second : 0.0f) + add1 : 1.0f,
                                   0.0f);
}
