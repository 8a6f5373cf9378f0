#include "latent-attention.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"

// The tiles of the cache are dealt out to the parts in turn, and one whose mask is all -INF is skipped, so the result
// does not depend on the padding. The launch after this one adds the parts up.
//
// V is the start of K. So a warp takes 64 dimensions of a tile into its registers and uses them twice: for its share of
// the scores, which the warps add up in shared memory, and then, transposed, for those dimensions of the result.
//
// The heads are the columns of m16n8k16. With g = lane/4 and t = lane%4, a thread loads the dimensions from 32i + 8t on
// of the tile's columns 8r + g, and the same of the heads 8n + g. A dot product may be summed in any order.

static constexpr int LATENT_TILE      = WARP_SIZE;
static constexpr int LATENT_HEADS     = 24;  // of a block
static constexpr int LATENT_WARPS     = (LATENT_MAX_RANK + LATENT_ROTATED) / 64;
static constexpr int LATENT_MAX_PARTS = 64;  // more take longer to add up than they save

struct latent_launch {
    const char * Q;
    const char * K;
    const char * mask;
    const int *  rows;

    latent_parts parts;

    float scale;

    int rank;
    int n_heads;
    int n_queries;  // tokens of a sequence
    int n_masks;
    int n_kv;

    int64_t nb01, nb02, nb03, nb11, nb13, nb31, nb33;
};

#ifdef AMPERE_MMA_AVAILABLE
static __device__ __forceinline__ void latent_mma(float4 & c, const uint4 a, const uint32_t b0, const uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Of the 8 by 8 halves that a warp holds.
static __device__ __forceinline__ uint32_t latent_transposed(const uint32_t x) {
    uint32_t y;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(x));
    return y;
}

static __device__ __forceinline__ uint32_t latent_pack(const float low, const float high) {
    const half2 both = __floats2half2_rn(low, high);
    return *(const uint32_t *) &both;
}
#endif  // AMPERE_MMA_AVAILABLE

// grid: parts; runs of heads; tokens
__launch_bounds__(LATENT_WARPS * WARP_SIZE, 1) static __global__
    void flash_attn_latent(const GGML_CUDA_GRID_CONSTANT latent_launch a) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int TILE = LATENT_TILE;
    constexpr int N    = LATENT_HEADS / 8;

    // the pitches spread the threads over the banks
    __shared__ __align__(16) float scores[LATENT_WARPS][LATENT_HEADS][TILE + 4];
    __shared__ __align__(16) uint32_t weights[LATENT_HEADS][TILE / 2 + 4];
    __shared__ __align__(16) float factors[LATENT_HEADS];  // for the results so far

    ggml_cuda_pdl_lc();

    const int warp = threadIdx.x / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    const int g    = lane / 4;
    const int t    = lane % 4;

    const int token    = blockIdx.z;
    const int sequence = token / a.n_queries;
    const int query    = token % a.n_queries;
    const int head0    = blockIdx.y * LATENT_HEADS;

    // With a smaller rank, the last warps repeat the first, and nothing reads what they make.
    const int n_slices = (a.rank + LATENT_ROTATED) / 64;
    const int dim0     = warp < n_slices ? 64 * warp + 8 * t : 8 * t;

    const char *           K    = a.K + sequence * a.nb13 + dim0 * sizeof(half);
    const unsigned short * mask = (const unsigned short *) (a.mask + sequence % a.n_masks * a.nb33 + query * a.nb31);
    const int *            rows = a.rows ? a.rows + int64_t(sequence) * a.n_kv : nullptr;

    // A lane has one column of the tile, and reads the mask a tile ahead.
    constexpr unsigned short HIDDEN = 0xFC00;

    int            col_ahead = blockIdx.x * TILE + lane;
    unsigned short bias_ahead;
    int            row_ahead;

    const auto look_ahead = [&] {
        bias_ahead = col_ahead < a.n_kv ? __ldcg(mask + col_ahead) : HIDDEN;
        row_ahead  = col_ahead < a.n_kv && rows ? __ldcg(rows + col_ahead) : col_ahead;
    };

    float bias;
    int   row;

    const auto next_tile = [&] {
        while (col_ahead - lane < a.n_kv) {
            const bool     shown   = bias_ahead != HIDDEN;
            const uint32_t visible = __ballot_sync(0xFFFFFFFF, shown);

            // a masked column reads a visible row instead of its own, which may be padding or hold anything
            bias = __half2float(__ushort_as_half(bias_ahead));
            row  = __shfl_sync(0xFFFFFFFF, row_ahead, shown ? lane : __ffs(visible) - 1);

            col_ahead += gridDim.x * TILE;
            look_ahead();
            if (visible) {
                return true;
            }
        }
        return false;
    };

    uint4 keys[4][2];

    const auto load_tile = [&] {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const uint4 * from = (const uint4 *) (K + __shfl_sync(0xFFFFFFFF, row, 8 * r + g) * a.nb11);

            keys[r][0] = __ldcg(from);
            keys[r][1] = __ldcg(from + 4);
        }
    };

    look_ahead();
    bool loaded = next_tile();
    if (loaded) {
        const char * slice = K - 8 * t * sizeof(half) + row * a.nb11;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(slice));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(slice + 64));
    }

    ggml_cuda_pdl_sync();

    uint4 queries[N][2];
    if (loaded) {
        load_tile();
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const int      head = min(head0 + 8 * n + g, a.n_heads - 1);
            const float4 * from =
                (const float4 *) (a.Q + sequence * a.nb03 + query * a.nb01 + head * a.nb02) + dim0 / 4;
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float4 low  = __ldcg(from + 8 * i);
                const float4 high = __ldcg(from + 8 * i + 1);

                const auto pack = [&](const float x, const float y) { return latent_pack(x * a.scale, y * a.scale); };

                queries[n][i] =
                    make_uint4(pack(low.x, low.y), pack(low.z, low.w), pack(high.x, high.y), pack(high.z, high.w));
            }
        }
    }

    // For the softmax, 8 threads share a head.
    const int  my_head = threadIdx.x / 8;
    const bool weighs  = my_head < LATENT_HEADS;

    float top   = -FLT_MAX / 2.0f;
    float total = 0.0f;

    float4 results[2][2][N] = {};

    while (loaded) {
#pragma unroll
        for (int m = 0; m < 2; ++m) {
#pragma unroll
            for (int n = 0; n < N; ++n) {
                float4 dots = {};
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const uint4 upper = keys[2 * m][i];
                    const uint4 lower = keys[2 * m + 1][i];

                    latent_mma(dots, make_uint4(upper.x, lower.x, upper.y, lower.y), queries[n][i].x, queries[n][i].y);
                    latent_mma(dots, make_uint4(upper.z, lower.z, upper.w, lower.w), queries[n][i].z, queries[n][i].w);
                }
                scores[warp][8 * n + 2 * t + 0][16 * m + g + 0] = dots.x;
                scores[warp][8 * n + 2 * t + 1][16 * m + g + 0] = dots.y;
                scores[warp][8 * n + 2 * t + 0][16 * m + g + 8] = dots.z;
                scores[warp][8 * n + 2 * t + 1][16 * m + g + 8] = dots.w;
            }
        }

        uint4 values[2][2][2];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const uint4 left  = keys[2 * m][i];
                const uint4 right = keys[2 * m + 1][i];

                values[m][i][0] = make_uint4(latent_transposed(left.x), latent_transposed(left.y),
                                             latent_transposed(right.x), latent_transposed(right.y));
                values[m][i][1] = make_uint4(latent_transposed(left.z), latent_transposed(left.w),
                                             latent_transposed(right.z), latent_transposed(right.w));
            }
        }

        const auto bias_of = [&](const int j) { return __shfl_sync(0xFFFFFFFF, bias, 4 * (lane % 8) + j); };

        float4 score = make_float4(bias_of(0), bias_of(1), bias_of(2), bias_of(3));

        loaded = next_tile();
        if (loaded) {
            load_tile();
        }
        __syncthreads();

        if (weighs) {
#pragma unroll 3
            for (int slice = 0; slice < n_slices; ++slice) {
                const float4 share = ((const float4 *) scores[slice][my_head])[lane % 8];

                score = make_float4(score.x + share.x, score.y + share.y, score.z + share.z, score.w + share.w);
            }
            const float next = fmaxf(top, warp_reduce_max<8>(fmaxf(fmaxf(score.x, score.y), fmaxf(score.z, score.w))));
            const float rescale = expf(top - next);

            score = make_float4(expf(score.x - next), expf(score.y - next), expf(score.z - next), expf(score.w - next));
            top   = next;
            total = total * rescale + (score.x + score.y) + (score.z + score.w);

            ((uint2 *) weights[my_head])[lane % 8] =
                make_uint2(latent_pack(score.x, score.y), latent_pack(score.z, score.w));
            factors[my_head] = rescale;
        }
        __syncthreads();

#pragma unroll
        for (int n = 0; n < N; ++n) {
            const float2     factor = ((const float2 *) factors)[4 * n + t];
            const uint32_t * from   = weights[8 * n + g] + t;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                float4 & c = results[k / 2][k % 2][n];

                c = make_float4(c.x * factor.x, c.y * factor.y, c.z * factor.x, c.w * factor.y);
                latent_mma(c, values[0][k / 2][k % 2], from[0], from[4]);
                latent_mma(c, values[1][k / 2][k % 2], from[8], from[12]);
            }
        }
    }

    // the scores are done with, so they can pass on each head's divisor
    float * inverses = scores[0][0];

    const auto part_of = [&](const int head) { return (token * a.n_heads + head) * gridDim.x + blockIdx.x; };

    if (weighs) {
        total             = warp_reduce_sum<8>(total);
        inverses[my_head] = total > 0.0f ? 1.0f / total : 0.0f;
        if (head0 + my_head < a.n_heads && lane % 8 == 0) {
            a.parts.weights[part_of(head0 + my_head)] = total > 0.0f ? top + logf(total) : -INFINITY;
        }
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < N; ++n) {
        const float2 inverse = ((const float2 *) inverses)[4 * n + t];
        const int    head    = head0 + 8 * n + g;

        const auto finish = [&](const float x, const float y) {
            return latent_transposed(latent_pack(x * inverse.x, y * inverse.y));
        };

#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float4 low  = results[i][0][n];
            const float4 high = results[i][1][n];
            const uint4  out =
                make_uint4(finish(low.x, low.y), finish(low.z, low.w), finish(high.x, high.y), finish(high.z, high.w));

            if (head < a.n_heads && 64 * warp < a.rank) {
                *(uint4 *) (a.parts.results + part_of(head) * a.rank + dim0 + 32 * i) = out;
            }
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void ggml_cuda_latent_attention(ggml_backend_cuda_context & ctx, const latent_attention_args & args,
                                const bool overlap) {
    const ggml_tensor * Q    = args.op->src[0];
    const ggml_tensor * K    = args.op->src[1];
    const ggml_tensor * mask = args.op->src[3];
    const ggml_tensor * rows = args.op->src[5];

    latent_launch a = {};

    a.Q     = args.Q;
    a.K     = (const char *) K->data;
    a.mask  = args.mask;
    a.rows  = args.rows;
    a.scale = ggml_get_op_params_f32(args.op, 0);

    a.rank      = args.out.ncols;
    a.n_heads   = args.out.n_heads;
    a.n_queries = Q->ne[1];
    a.n_masks   = mask->ne[3];
    a.n_kv      = rows ? rows->ne[0] : K->ne[1];

    a.nb01 = Q->nb[1];
    a.nb02 = Q->nb[2];
    a.nb03 = Q->nb[3];
    a.nb11 = K->nb[1];
    a.nb13 = rows ? 0 : K->nb[3];
    a.nb31 = mask->nb[1];
    a.nb33 = mask->nb[3];

    const int n_tokens = args.out.n_tokens;
    const int n_runs   = (a.n_heads + LATENT_HEADS - 1) / LATENT_HEADS;
    const int n_tiles  = (a.n_kv + LATENT_TILE - 1) / LATENT_TILE;

    const int x_parts = getenv("X_PARTS") ? atoi(getenv("X_PARTS")) : LATENT_MAX_PARTS;  // EXPERIMENT

    a.parts.n = std::clamp(ggml_cuda_card_of(ctx.device).nsm / (n_runs * n_tokens), 1, std::min(n_tiles, x_parts));

    ggml_cuda_pool_alloc<float>       weights(ctx.pool(), n_tokens * a.n_heads * a.parts.n);
    ggml_cuda_pool_alloc<ggml_fp16_t> results(ctx.pool(), n_tokens * a.n_heads * a.parts.n * a.rank);
    a.parts.weights = weights.get();
    a.parts.results = results.get();

    ggml_cuda_launch_early<flash_attn_latent>(ctx, dim3(a.parts.n, n_runs, n_tokens), LATENT_WARPS * WARP_SIZE, 0,
                                              overlap, a);
    ggml_cuda_head_products_of_parts(ctx, args.out, a.parts);
}

#else

void ggml_cuda_latent_attention(ggml_backend_cuda_context &, const latent_attention_args &, bool) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
