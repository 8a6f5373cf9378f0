#include "fattn-decode.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-qkv.cuh"

static constexpr int FATTN_QKV_NWARPS = 4;

// Transforms each run of n values. n is a power of two, at least 32.
template <int D>
static __device__ __forceinline__ void fattn_head_hadamard(float (&v)[D/WARP_SIZE], const int n) {
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        v[j] *= rsqrtf(n);
#pragma unroll
        for (int bit = 1; bit < WARP_SIZE; bit *= 2) {
            v[j] = __shfl_xor_sync(0xFFFFFFFF, v[j], bit) + (threadIdx.x & bit ? -v[j] : v[j]);
        }
    }
#pragma unroll
    for (int bit = 1; bit < D/WARP_SIZE; bit *= 2) {
#pragma unroll
        for (int j = 0; j < D/WARP_SIZE; ++j) {
            if (!(j & bit) && bit*WARP_SIZE < n) {
                const float other = v[j | bit];
                v[j | bit] = v[j] - other;
                v[j]      += other;
            }
        }
    }
}

// A warp stores 32 values as block i of a row, rounded as GGML_OP_SET_ROWS does.
static __device__ __forceinline__ void fattn_block_store(char * row, const ggml_type type, const int i, const float value) {
    const int lane = threadIdx.x;

    if (type == GGML_TYPE_F32) {
        ((float *) row)[i*WARP_SIZE + lane] = value;
        return;
    }
    if (type == GGML_TYPE_F16) {
        ((half *) row)[i*WARP_SIZE + lane] = __float2half(value);
        return;
    }

    const float top = warp_reduce_max(fabsf(value));

    if (type == GGML_TYPE_Q8_0) {
        block_q8_0 & block = ((block_q8_0 *) row)[i];

        const float d = top/127.0f;
        block.qs[lane] = roundf(value*(d != 0.0f ? 1.0f/d : 0.0f));
        if (lane == 0) {
            block.d = d;
        }
    } else {
        block_q4_0 & block = ((block_q4_0 *) row)[i];

        const float d    = __shfl_sync(0xFFFFFFFF, value, __ffs(__ballot_sync(0xFFFFFFFF, fabsf(value) == top)) - 1)/-8.0f;
        const int   low  = min(15, int(value*(d != 0.0f ? 1.0f/d : 0.0f) + 8.5f));
        const int   high = __shfl_down_sync(0xFFFFFFFF, low, QK4_0/2);
        if (lane < QK4_0/2) {
            block.qs[lane] = low | high << 4;
        }
        if (lane == 0) {
            block.d = d;
        }
    }
}

template <int D, ggml_type type>
static __device__ __forceinline__ void fattn_head_store(char * row, const int head, const float (&v)[D/WARP_SIZE]) {
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        fattn_block_store(row, type, head*(D/WARP_SIZE) + j, v[j]);
    }
}

// grid: the heads of Q, K and V, tokens
template <int D>
__launch_bounds__(FATTN_QKV_NWARPS*WARP_SIZE)
static __global__ void flash_attn_qkv(const GGML_CUDA_GRID_CONSTANT fattn_qkv a) {
    __shared__ float2 angles[D/2];

    ggml_cuda_pdl_lc();

    const int lane  = threadIdx.x;
    const int token = blockIdx.y;

    int head  = blockIdx.x*FATTN_QKV_NWARPS + threadIdx.y;
    int which = 0;
    for (; which < 2 && head >= a.heads[which].n_heads; ++which) {
        head -= a.heads[which].n_heads;
    }
    const fattn_heads & heads = a.heads[which];

    for (int pair = threadIdx.y*WARP_SIZE + lane; pair < a.rope.n_dims/2; pair += FATTN_QKV_NWARPS*WARP_SIZE) {
        angles[pair] = fattn_rope_angle(a.rope, pair, token, a.n_tokens);
    }
    __syncthreads();

    if (head >= heads.n_heads) {
        return;
    }

    int    partners[D/WARP_SIZE];
    float2 mix[D/WARP_SIZE];
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        const int           d       = j*WARP_SIZE + lane;
        const fattn_partner partner = fattn_rope_partner(a.rope, d);
        const float2        angle   = partner.index != d ? angles[partner.pair] : make_float2(1.0f, 0.0f);
        const float2        factors = fattn_head_mix(heads, heads.scale, d, partner.index, angle);

        partners[j] = ggml_cuda_pin(partner.index);
        mix[j]      = make_float2(ggml_cuda_pin(factors.x), ggml_cuda_pin(factors.y));
    }

    const float   * x        = ggml_cuda_pin(heads.x + token*heads.token_stride + head*heads.head_stride);
    const int64_t * rows     = ggml_cuda_pin(heads.rows);
    char          * dst      = ggml_cuda_pin(heads.dst);
    const int64_t   row_size = ggml_cuda_pin<int64_t>(heads.row_size);
    const float     eps      = ggml_cuda_pin(heads.eps);
    const int       hadamard = ggml_cuda_pin(heads.hadamard);
    const int       type     = ggml_cuda_pin<int>(heads.type);

    ggml_cuda_pdl_sync();

    float v[D/WARP_SIZE];
    float other[D/WARP_SIZE];
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        v[j]     = __ldcg(x + j*WARP_SIZE + lane);
        other[j] = __ldcg(x + partners[j]);
    }
    dst += (rows ? __ldcg(rows + token) : token)*row_size;

    const float factor = fattn_head_factor<D>(v, eps);
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        v[j] = factor*(v[j]*mix[j].x + other[j]*mix[j].y);
    }
    __syncwarp(); // Q may be written in place

    if (hadamard) {
        fattn_head_hadamard<D>(v, hadamard);
    }
    switch (type) {
        case GGML_TYPE_F32:  fattn_head_store<D, GGML_TYPE_F32 >(dst, head, v); break;
        case GGML_TYPE_F16:  fattn_head_store<D, GGML_TYPE_F16 >(dst, head, v); break;
        case GGML_TYPE_Q8_0: fattn_head_store<D, GGML_TYPE_Q8_0>(dst, head, v); break;
        default:             fattn_head_store<D, GGML_TYPE_Q4_0>(dst, head, v); break;
    }
}

void ggml_cuda_fattn_qkv(ggml_backend_cuda_context & ctx, const fattn_qkv & qkv, const bool overlap) {
    const int n_heads = qkv.heads[0].n_heads + qkv.heads[1].n_heads + qkv.heads[2].n_heads;

    const dim3 grid((n_heads + FATTN_QKV_NWARPS - 1) / FATTN_QKV_NWARPS, qkv.n_tokens);
    const dim3 block(WARP_SIZE, FATTN_QKV_NWARPS);

    switch (qkv.head_size) {
        case  64: ggml_cuda_launch_early<flash_attn_qkv< 64>>(ctx, grid, block, 0, overlap, qkv); break;
        case 128: ggml_cuda_launch_early<flash_attn_qkv<128>>(ctx, grid, block, 0, overlap, qkv); break;
        case 256: ggml_cuda_launch_early<flash_attn_qkv<256>>(ctx, grid, block, 0, overlap, qkv); break;
        case 512: ggml_cuda_launch_early<flash_attn_qkv<512>>(ctx, grid, block, 0, overlap, qkv); break;
        default:  GGML_ABORT("unsupported head size");
    }
}

#else

void ggml_cuda_fattn_qkv(ggml_backend_cuda_context &, const fattn_qkv &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
