#include "batch-heads.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-reader.cuh"
#include "fattn-qkv.cuh"
#include "step-rope.h"

constexpr int BATCH_HEADS_THREADS = 256;

struct batch_heads_args {
    batch_operand x;
    fattn_rope    rope;
    const float * gain;  // optional, with the norm
    float         eps;
    int           size;
    int           count;
    int           stride;
    float *       dst;
};

// A CUDA block has a token. A thread has the same four pairs of every head that it visits, and so needs four angles.
static __global__ void __launch_bounds__(BATCH_HEADS_THREADS, 4)
    batch_finish_heads(const GGML_CUDA_GRID_CONSTANT batch_heads_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    const int  token   = blockIdx.x;
    const int  lanes   = args.size / 8;  // of a head
    const int  pair    = 4 * (threadIdx.x & (lanes - 1));
    const bool rotates = 2 * pair < args.rope.n_dims;
    const bool apart   = rotates && args.rope.mode != GGML_ROPE_TYPE_NORMAL;
    const int  own[2]  = { apart ? pair : 2 * pair, apart ? pair + args.rope.n_dims / 2 : 2 * pair + 4 };

    batch_reader reader(args.x, token);

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    float2 angles[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        angles[i] = rotates ? fattn_rope_angle(args.rope, pair + i, token, gridDim.x) : make_float2(1.0f, 0.0f);
    }

#pragma unroll 1
    for (int first = 0; first < args.count; first += BATCH_HEADS_THREADS / lanes) {
        const int  head      = first + threadIdx.x / lanes;
        const bool exists    = head < args.count;
        const int columns[2] = { exists ? head * args.stride + own[0] : -1, exists ? head * args.stride + own[1] : -1 };

        float4 x[2];
        reader.read(x, columns, first == 0);

        if (args.gain) {
            float squares = batch_dot(x[0], x[0]) + batch_dot(x[1], x[1]);
            for (int distance = 1; distance < lanes; distance *= 2) {
                squares += __shfl_xor_sync(0xFFFFFFFF, squares, distance);
            }
            const float factor = rsqrtf(squares / args.size + args.eps);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                x[i] = batch_times(batch_times(x[i], factor), *(const float4 *) (args.gain + own[i]));
            }
        }

        const auto turn = [&](float & a, float & b, const int i) {
            const float turned = a * angles[i].x - b * angles[i].y;
            b                  = a * angles[i].y + b * angles[i].x;
            a                  = turned;
        };
        if (apart) {
            turn(x[0].x, x[1].x, 0);
            turn(x[0].y, x[1].y, 1);
            turn(x[0].z, x[1].z, 2);
            turn(x[0].w, x[1].w, 3);
        } else if (rotates) {
            turn(x[0].x, x[0].y, 0);
            turn(x[0].z, x[0].w, 1);
            turn(x[1].x, x[1].y, 2);
            turn(x[1].z, x[1].w, 3);
        }
        if (exists) {
            float * const to = args.dst + (size_t(token) * args.count + head) * args.size;

            *(float4 *) (to + own[0]) = x[0];
            *(float4 *) (to + own[1]) = x[1];
        }
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void batch_launch_heads(ggml_backend_cuda_context & ctx, const batch_heads & heads, const batch_operand & x) {
    const ggml_tensor * rope = heads.result;

    batch_heads_args args  = {};
    args.x                 = x;
    args.rope              = step_rope_of(rope);
    args.rope.pos          = (const int32_t *) rope->src[1]->data;
    args.rope.freq_factors = rope->src[2] ? (const float *) rope->src[2]->data : nullptr;
    args.gain              = heads.gain ? (const float *) heads.gain->data : nullptr;
    args.eps               = heads.eps;
    args.size              = rope->ne[0];
    args.count             = rope->ne[1];
    args.stride            = heads.x->nb[1] / sizeof(float);
    args.dst               = (float *) rope->data;

    ggml_cuda_launch_early<batch_finish_heads>(ctx, rope->ne[2], BATCH_HEADS_THREADS, 0, true, args);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
