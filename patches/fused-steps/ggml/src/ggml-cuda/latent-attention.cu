#include "latent-attention.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"

// The tiles of the cache are dealt out to the parts in turn, and one whose mask is all -INF is skipped, so the result
// does not depend on the padding. The launch after this one adds the parts up.
//
// V is the start of K. So a warp copies 64 dimensions of a tile to shared memory and uses them twice: for its share of
// the scores, which the warps add up, and then, transposed, for those dimensions of the result. The next tile arrives
// during the softmax and that second product. The heads are the columns of m16n8k16.

static constexpr int LATENT_TILE      = WARP_SIZE;
static constexpr int LATENT_HEADS     = 24;  // of a block
static constexpr int LATENT_WARPS     = (LATENT_MAX_RANK + LATENT_ROTATED) / 64;
static constexpr int LATENT_MAX_PARTS = 128;
static constexpr int LATENT_SLICE     = LATENT_TILE * 64 * sizeof(half);  // bytes of a tile that a warp has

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

// Four matrices of 8 by 8 halves. Each lane gives the address of one row.
template <bool transposed = false>
static __device__ __forceinline__ uint4 latent_matrices(const uint32_t address) {
    uint4 m;
    if constexpr (transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(address)
                     : "memory");
    }
    return m;
}

static __device__ __forceinline__ uint2 latent_halves(const float4 v) {
    const half2 low  = __floats2half2_rn(v.x, v.y);
    const half2 high = __floats2half2_rn(v.z, v.w);
    return make_uint2(*(const uint32_t *) &low, *(const uint32_t *) &high);
}

#endif  // AMPERE_MMA_AVAILABLE

// grid: parts; runs of heads; tokens
__launch_bounds__(LATENT_WARPS * WARP_SIZE, 1) static __global__
    void flash_attn_latent(const GGML_CUDA_GRID_CONSTANT latent_launch a) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int TILE = LATENT_TILE;
    constexpr int N    = LATENT_HEADS / 8;

    // The pitches spread the threads over the banks. A warp's queries and results pass through its scores, as halves.
    __shared__ __align__(16) float scores[LATENT_WARPS][LATENT_HEADS][TILE + 4];
    __shared__ __align__(16) uint32_t weights[LATENT_HEADS][TILE / 2 + 4];
    __shared__ __align__(16) float factors[2][LATENT_HEADS];  // for the results so far, and at the end

    extern __shared__ __align__(128) char latent_tile[];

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
    const int dim0     = warp < n_slices ? 64 * warp : 0;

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

    // The order of the runs of 8 dimensions differs from column to column, for the banks.
    const uint32_t slice = ggml_cuda_pin<uint32_t>(__cvta_generic_to_shared(latent_tile) + warp * LATENT_SLICE);

    const auto place = [&](const int col, const int run) { return slice + 128 * col + 16 * (run ^ (col & 7)); };

    const auto load_tile = [&] {
#pragma unroll
        for (int r = 0; r < TILE / 4; ++r) {
            const int    col  = 4 * r + lane / 8;
            const char * from = K + __shfl_sync(0xFFFFFFFF, row, col) * a.nb11 + 16 * (lane % 8);

            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(place(col, lane % 8)), "l"(from) : "memory");
        }
    };

    look_ahead();
    bool loaded = next_tile();
    if (loaded) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(K + row * a.nb11));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(K + row * a.nb11 + 64));
    }

    const char * Q = ggml_cuda_pin(a.Q + sequence * a.nb03 + query * a.nb01 + (dim0 + 4 * (lane % 16)) * sizeof(float));

    ggml_cuda_pdl_sync();

    uint4 queries[N][2];
    if (loaded) {
        load_tile();

        float4 q[LATENT_HEADS / 2];
#pragma unroll
        for (int r = 0; r < LATENT_HEADS / 2; ++r) {
            const int head = head0 + 2 * r + lane / 16;

            q[r] = head < a.n_heads ? __ldcg((const float4 *) (Q + head * int(a.nb02))) : float4{};
        }
#pragma unroll
        for (int r = 0; r < LATENT_HEADS / 2; ++r) {
            ((uint2 *) scores[warp][2 * r + lane / 16])[lane % 16] =
                latent_halves(make_float4(q[r].x * a.scale, q[r].y * a.scale, q[r].z * a.scale, q[r].w * a.scale));
        }
        __syncwarp();
#pragma unroll
        for (int k = 0; k < 2 * N; ++k) {
            queries[k / 2][k % 2] = latent_matrices(__cvta_generic_to_shared(scores[warp][8 * (k / 2) + lane % 8]) +
                                                    64 * (k % 2) + 16 * (lane / 8));
        }
    }

    // For the softmax, 8 threads share a head.
    const int  my_head = threadIdx.x / 8;
    const bool weighs  = my_head < LATENT_HEADS;

    float top   = -FLT_MAX / 2.0f;
    float total = 0.0f;

    float4 results[4][N] = {};

    while (loaded) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();

#pragma unroll
        for (int m = 0; m < 2; ++m) {
            uint4 keys[4];
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                keys[k] = latent_matrices(place(16 * m + lane % 16, 2 * k + lane / 16));
            }
#pragma unroll
            for (int n = 0; n < N; ++n) {
                float4 dots = {};
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    latent_mma(dots, keys[2 * i + 0], queries[n][i].x, queries[n][i].y);
                    latent_mma(dots, keys[2 * i + 1], queries[n][i].z, queries[n][i].w);
                }
                scores[warp][8 * n + 2 * t + 0][16 * m + g + 0] = dots.x;
                scores[warp][8 * n + 2 * t + 1][16 * m + g + 0] = dots.y;
                scores[warp][8 * n + 2 * t + 0][16 * m + g + 8] = dots.z;
                scores[warp][8 * n + 2 * t + 1][16 * m + g + 8] = dots.w;
            }
        }

        uint4 values[2][4];
#pragma unroll
        for (int k = 0; k < 8; ++k) {
            values[k / 4][k % 4] =
                latent_matrices<true>(place(16 * (k / 4) + lane % 8 + 8 * (lane / 16), 2 * (k % 4) + lane / 8 % 2));
        }
        __syncwarp();

        const auto bias_of = [&](const int j) { return __shfl_sync(0xFFFFFFFF, bias, 4 * (lane % 8) + j); };

        float4 score = make_float4(bias_of(0), bias_of(1), bias_of(2), bias_of(3));

        loaded = next_tile();
        if (loaded) {
            load_tile();
        }
        __syncthreads();

        if (weighs) {
#pragma unroll
            for (int w = 0; w < LATENT_WARPS; ++w) {
                const float4 share = w < n_slices ? ((const float4 *) scores[w][my_head])[lane % 8] : float4{};

                score = make_float4(score.x + share.x, score.y + share.y, score.z + share.z, score.w + share.w);
            }
            const float next = fmaxf(top, warp_reduce_max<8>(fmaxf(fmaxf(score.x, score.y), fmaxf(score.z, score.w))));
            const float rescale = expf(top - next);

            score = make_float4(expf(score.x - next), expf(score.y - next), expf(score.z - next), expf(score.w - next));
            top   = next;
            total = total * rescale + (score.x + score.y) + (score.z + score.w);

            ((uint2 *) weights[my_head])[lane % 8] = latent_halves(score);
            factors[0][my_head]                    = rescale;
        }
        __syncthreads();

#pragma unroll
        for (int n = 0; n < N; ++n) {
            const float2     factor = ((const float2 *) factors[0])[4 * n + t];
            const uint32_t * from   = weights[8 * n + g] + t;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                float4 & c = results[k][n];

                c = make_float4(c.x * factor.x, c.y * factor.y, c.z * factor.x, c.w * factor.y);
                latent_mma(c, values[0][k], from[0], from[4]);
                latent_mma(c, values[1][k], from[8], from[12]);
            }
        }
    }

    const auto part_of = [&](const int head) { return (token * a.n_heads + head) * gridDim.x + blockIdx.x; };

    if (weighs) {
        total               = warp_reduce_sum<8>(total);
        factors[1][my_head] = total > 0.0f ? 1.0f / total : 0.0f;
        if (head0 + my_head < a.n_heads && lane % 8 == 0) {
            a.parts.weights[part_of(head0 + my_head)] = total > 0.0f ? top + logf(total) : -INFINITY;
        }
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < N; ++n) {
        const float2 factor = ((const float2 *) factors[1])[4 * n + t];

        half * even = (half *) scores[warp][8 * n + 2 * t + 0] + g;
        half * odd  = (half *) scores[warp][8 * n + 2 * t + 1] + g;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            even[16 * k + 0] = __float2half(results[k][n].x * factor.x);
            odd[16 * k + 0]  = __float2half(results[k][n].y * factor.y);
            even[16 * k + 8] = __float2half(results[k][n].z * factor.x);
            odd[16 * k + 8]  = __float2half(results[k][n].w * factor.y);
        }
    }
    __syncwarp();

#pragma unroll
    for (int r = 0; r < LATENT_HEADS / 4; ++r) {
        if (const int head = 4 * r + lane / 8; head0 + head < a.n_heads && 64 * warp < a.rank) {
            ((uint4 *) (a.parts.results + part_of(head0 + head) * a.rank + dim0))[lane % 8] =
                ((const uint4 *) scores[warp][head])[lane % 8];
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

// Each token unpacks the heads' matrices for itself, where upstream's kernels do so once for a sequence.
bool ggml_cuda_latent_attention_pays(const int device, const ggml_tensor * op) {
    constexpr int HEADS_FOR_EACH_SM = 12;

    const ggml_tensor * Q = op->src[0];

    return Q->ne[1] * Q->ne[3] <= LATENT_MAX_TOKENS ||
           ggml_nrows(Q) * Q->ne[1] <= HEADS_FOR_EACH_SM * ggml_cuda_card_of(device).nsm;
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

    a.parts.n =
        std::clamp(ggml_cuda_card_of(ctx.device).nsm / (n_runs * n_tokens), 1, std::min(n_tiles, LATENT_MAX_PARTS));

    ggml_cuda_pool_alloc<float>       weights(ctx.pool(), n_tokens * a.n_heads * a.parts.n);
    ggml_cuda_pool_alloc<ggml_fp16_t> results(ctx.pool(), n_tokens * a.n_heads * a.parts.n * a.rank);
    a.parts.weights = weights.get();
    a.parts.results = results.get();

    ggml_cuda_launch_early<flash_attn_latent>(ctx, dim3(a.parts.n, n_runs, n_tokens), LATENT_WARPS * WARP_SIZE,
                                              LATENT_WARPS * LATENT_SLICE, overlap, a);
    ggml_cuda_head_products_of_parts(ctx, args.out, a.parts);
}

#else

bool ggml_cuda_latent_attention_pays(int, const ggml_tensor *) {
    return false;
}

void ggml_cuda_latent_attention(ggml_backend_cuda_context &, const latent_attention_args &, bool) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
