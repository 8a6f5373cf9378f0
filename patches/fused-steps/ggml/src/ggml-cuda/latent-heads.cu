#include "latent-attention.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-qkv.cuh"
#include "mmv-stream-input.cuh"
#include "mmv-stream-small-types.cuh"

// The matrices of the heads are so small that they fit in the card's registers. A block has some rows of one head, and
// each thread unpacks one unit of them before the input exists.

static constexpr int HEADS_THREADS = 512;

struct heads_launch : head_products {
    latent_token token;
    latent_parts parts;

    int  lanes_log;  // of the threads for a row
    int  row_size;   // bytes
    int  block_size;
    int  block_log;   // of the units that share a block
    int  table_size;  // the type's table, the quantized input and the rows lie in shared memory in this order
    bool quarters;
};

static constexpr int HEADS_INPUT_SIZE = GGML_PAD(mmv_stream_staged::size(LATENT_MAX_RANK), 128);

#ifdef AMPERE_MMA_AVAILABLE
static constexpr int HEADS_WARPS = HEADS_THREADS / WARP_SIZE;

// A lane has one pair of the rotated part.
struct heads_pair {
    int    first;
    int    second;
    float2 angle;

    __device__ heads_pair(const heads_launch & a, const int token) {
        const fattn_rope & rope = a.token.rope;
        const int          lane = threadIdx.x % WARP_SIZE;

        first  = rope.mode == GGML_ROPE_TYPE_NORMAL ? 2 * lane : lane;
        second = rope.mode == GGML_ROPE_TYPE_NORMAL ? 2 * lane + 1 : lane + LATENT_ROTATED / 2;
        angle  = rope.pos ? fattn_rope_angle(rope, lane, token, a.n_tokens) : make_float2(1.0f, 0.0f);
    }

    __device__ float2 rotated(const float * from) const {
        const float x = __ldcg(from + first);
        const float y = __ldcg(from + second);
        return make_float2(x * angle.x - y * angle.y, x * angle.y + y * angle.x);
    }
};

// The work of one warp.
static __device__ __forceinline__ void heads_store_token(const heads_launch & a, const int token) {
    constexpr int N = LATENT_MAX_RANK / 4 / WARP_SIZE;

    const latent_token & t = a.token;
    const heads_pair     pair(a, token);

    const auto load = [&](float4(&to)[N], const float * from) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const int i = j * WARP_SIZE + threadIdx.x % WARP_SIZE;
            to[j]       = 4 * i < a.nrows ? __ldcg((const float4 *) from + i) : float4{};
        }
    };

    float4 gain[N], x[N];
    load(gain, t.gain);
    ggml_cuda_pdl_sync();
    load(x, t.compressed + token * t.compressed_stride);

    half *       row  = (half *) (t.cache + __ldcg(t.cells + token) * t.row_size);
    const float2 tail = pair.rotated(t.k_tail + token * t.k_tail_stride);

    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < N; ++j) {
        sum += x[j].x * x[j].x + x[j].y * x[j].y + x[j].z * x[j].z + x[j].w * x[j].w;
    }
    const float factor = rsqrtf(warp_reduce_sum(sum) / a.nrows + t.eps);

#pragma unroll
    for (int j = 0; j < N; ++j) {
        if (const int i = j * WARP_SIZE + threadIdx.x % WARP_SIZE; 4 * i < a.nrows) {
            ((half2 *) row)[2 * i + 0] = __floats2half2_rn(x[j].x * factor * gain[j].x, x[j].y * factor * gain[j].y);
            ((half2 *) row)[2 * i + 1] = __floats2half2_rn(x[j].z * factor * gain[j].z, x[j].w * factor * gain[j].w);
        }
    }
    row[a.nrows + pair.first]  = __float2half(tail.x);
    row[a.nrows + pair.second] = __float2half(tail.y);
}

// A warp adds up 32 columns of the parts, in a fixed order. Its four runs of 8 lanes each take every fourth part.
static __device__ __forceinline__ float4 heads_sum_of_parts(const heads_launch & a, const int head, const int token,
                                                            const int four) {
    constexpr int BATCH = WARP_SIZE / 4;

    const int lane = threadIdx.x % WARP_SIZE;
    const int n    = a.parts.n;

    const float * weights = ggml_cuda_pin(a.parts.weights + (token * a.n_heads + head) * n + lane);
    const uint2 * results = ggml_cuda_pin((const uint2 *) a.parts.results +
                                          ((token * a.n_heads + head) * n + lane / 8) * (a.ncols / 4) + four);

    ggml_cuda_pdl_sync();

    float4 sum   = {};
    float  top   = -FLT_MAX / 2.0f;
    float  total = 0.0f;

#pragma unroll 1
    for (int p0 = 0; p0 < n; p0 += WARP_SIZE) {
        const float logarithm = p0 + lane < n ? __ldcg(weights + p0) : -INFINITY;

        uint2 x[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            x[j] = p0 + 4 * j + lane / 8 < n ? __ldcg(results + (p0 + 4 * j) * (a.ncols / 4)) : uint2{};
        }

        const float next    = fmaxf(top, warp_reduce_max(logarithm));
        const float rescale = expf(top - next);
        const float mine    = expf(logarithm - next);

        top   = next;
        total = total * rescale + mine;
        sum   = make_float4(sum.x * rescale, sum.y * rescale, sum.z * rescale, sum.w * rescale);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            const float  weight = __shfl_sync(0xFFFFFFFF, mine, 4 * j + lane / 8);
            const float2 low    = __half22float2(*(const half2 *) &x[j].x);
            const float2 high   = __half22float2(*(const half2 *) &x[j].y);

            sum = make_float4(sum.x + weight * low.x, sum.y + weight * low.y, sum.z + weight * high.x,
                              sum.w + weight * high.y);
        }
    }
    total = warp_reduce_sum(total);

    const auto finish = [&](float value) {
        value += __shfl_xor_sync(0xFFFFFFFF, value, 8);
        value += __shfl_xor_sync(0xFFFFFFFF, value, 16);
        return total > 0.0f ? value / total : 0.0f;
    };
    return make_float4(finish(sum.x), finish(sum.y), finish(sum.z), finish(sum.w));
}
#endif  // AMPERE_MMA_AVAILABLE

// grid: runs of rows, and one more block that finishes the token if there is one; heads; tokens
template <bool of_parts>
__launch_bounds__(HEADS_THREADS, 2) static __global__
    void mul_mat_vec_heads(const GGML_CUDA_GRID_CONSTANT heads_launch a) {
#ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_lc();

    const int head  = blockIdx.y;
    const int token = blockIdx.z;
    const int warp  = threadIdx.x / WARP_SIZE;
    const int row0  = blockIdx.x * (HEADS_THREADS >> a.lanes_log);
    const int nrows = min(HEADS_THREADS >> a.lanes_log, a.nrows - row0);

    float * dst = a.dst + token * a.dst_strides.token + head * a.dst_strides.head;

    const auto q_factor = [&] { return !of_parts && a.token.q_factor ? __ldcg(a.token.q_factor + token) : 1.0f; };

    if (!of_parts && nrows <= 0) {
        if (head % (HEADS_WARPS - 1) != 0) {
            return;
        }
        if (warp == HEADS_WARPS - 1) {
            if (head == 0) {
                heads_store_token(a, token);
            }
        } else if (head + warp < a.n_heads) {
            const heads_pair pair(a, token);

            ggml_cuda_pdl_sync();

            const float  factor = q_factor();
            const float2 tail   = pair.rotated(a.token.q_tail + token * a.token.q_tail_strides.token +
                                               (head + warp) * a.token.q_tail_strides.head);

            dst[warp * a.dst_strides.head + a.nrows + pair.first]  = tail.x * factor;
            dst[warp * a.dst_strides.head + a.nrows + pair.second] = tail.y * factor;
        }
        return;
    }

    const mmv_stream_staged staged = { uint32_t(__cvta_generic_to_shared(mmv_stream_shared)) + a.table_size,
                                       uint32_t(a.ncols) };

    const uint32_t rows = staged.address + HEADS_INPUT_SIZE;
    const char *   from = a.w + (size_t(head) * a.nrows + row0) * a.row_size;
    for (int i = 16 * threadIdx.x; i < nrows * a.row_size; i += 16 * HEADS_THREADS) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(rows + i), "l"(from + i) : "memory");
    }
    if (a.table_size > 0) {
        mmv_stream_copy_table(a.type);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();

    // A thread beyond the matrix repeats its first unit, times zero.
    const int  row    = threadIdx.x >> a.lanes_log;
    const int  lane   = threadIdx.x - (row << a.lanes_log);
    const bool inside = row < nrows && lane < a.ncols / 64;
    const int  unit   = inside ? lane : 0;

    const char * weights =
        mmv_stream_at<const char>(rows + (inside ? row : 0) * a.row_size + (unit >> a.block_log) * a.block_size);

    mmv_stream_w w;
    switch (a.type) {
#define HEADS_CASE(type)                                                                                               \
    case type:                                                                                                         \
        mmv_stream_unit<type>::load(w, weights, unit % 4);                                                             \
        break;
        MMV_STREAM_TYPES(HEADS_CASE)
        MMV_STREAM_SMALL_TYPES(HEADS_CASE)
#undef HEADS_CASE
        default:
            return;
    }

    const uint32_t chunk  = mmv_stream_staged::first_chunk(unit, a.quarters);
    const int      four   = of_parts ? 8 * warp + threadIdx.x % 8 : threadIdx.x;
    const bool     stages = 4 * four < a.ncols;

    float factor = 1.0f;
    if (__any_sync(0xFFFFFFFF, stages)) {
        float4 x;
        if constexpr (of_parts) {
            x = heads_sum_of_parts(a, head, token, four);
        } else {
            const float4 * from_x =
                ggml_cuda_pin((const float4 *) (a.x + token * a.x_strides.token + head * a.x_strides.head) + four);

            ggml_cuda_pdl_sync();
            x      = stages ? __ldcg(from_x) : float4{};
            factor = q_factor();
        }

        float          scale;
        const uint32_t word = mmv_stream_quantize(x, scale);

        mmv_stream_store_if(stages, staged.chunk(four / 4) + 4 * (four % 4), word);
        mmv_stream_store_if(stages, staged.scale(four / 4), __float_as_uint(scale * factor));
    } else {
        ggml_cuda_pdl_sync();
    }
    __syncthreads();

    const auto multiply = [&](auto type) {
        mmv_stream_x x;
        mmv_stream_get<decltype(type)>(x, staged.chunk(chunk), staged.scale(chunk), inside ? 1.0f : 0.0f);
        return mmv_stream_dot<decltype(type)>(w, x);
    };

    float sum = 0.0f;
    switch (a.type) {
#define HEADS_CASE(type)                                                                                               \
    case type:                                                                                                         \
        sum = multiply(mmv_stream_unit<type>());                                                                       \
        break;
        MMV_STREAM_TYPES(HEADS_CASE)
        MMV_STREAM_SMALL_TYPES(HEADS_CASE)
#undef HEADS_CASE
        default:
            break;
    }
#pragma unroll
    for (int bit = 0; bit < 3; ++bit) {
        const float other = __shfl_xor_sync(0xFFFFFFFF, sum, 1 << bit);
        sum += bit < a.lanes_log ? other : 0.0f;
    }
    if (lane == 0 && inside) {
        dst[row0 + row] = sum;
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

static bool heads_lay_out(const head_products & products, heads_launch & a) {
    static_cast<head_products &>(a) = products;

    if (!mmv_stream_describe_type(a.type, a)) {
        return false;
    }
    while (64 << a.lanes_log < a.ncols) {
        a.lanes_log++;
    }
    a.row_size = ggml_row_size(a.type, a.ncols);

    // eight rows are a multiple of 16 bytes
    return a.ncols % 64 == 0 && a.ncols <= LATENT_MAX_RANK && a.nrows % 8 == 0 && a.n_heads <= 1024;
}

bool ggml_cuda_head_products_supported(const head_products & products) {
    heads_launch a = {};

    return ggml_is_quantized(products.type) && heads_lay_out(products, a);
}

template <bool of_parts>
static void heads_start(ggml_backend_cuda_context & ctx, const head_products & products, heads_launch & a,
                        const bool overlap) {
    const bool fits = heads_lay_out(products, a);
    GGML_ASSERT(fits);

    const int rows = HEADS_THREADS >> a.lanes_log;
    const int size = a.table_size + HEADS_INPUT_SIZE + rows * a.row_size + 16;  // a unit may read a word past its end

    const dim3 grid((a.nrows + rows - 1) / rows + (a.token.cache != nullptr), a.n_heads, a.n_tokens);

    ggml_cuda_launch_early<mul_mat_vec_heads<of_parts>>(ctx, grid, HEADS_THREADS, size, overlap, a);
}

void ggml_cuda_head_products(ggml_backend_cuda_context & ctx, const head_products & products,
                             const latent_token * token, const bool overlap) {
    heads_launch a = {};
    if (token) {
        a.token = *token;
    }
    heads_start<false>(ctx, products, a, overlap);
}

void ggml_cuda_head_products_of_parts(ggml_backend_cuda_context & ctx, const head_products & products,
                                      const latent_parts & parts) {
    heads_launch a = {};
    a.parts        = parts;
    heads_start<true>(ctx, products, a, true);
}

#else

bool ggml_cuda_head_products_supported(const head_products &) {
    return false;
}

void ggml_cuda_head_products(ggml_backend_cuda_context &, const head_products &, const latent_token *, bool) {
    GGML_ABORT("not supported");
}

void ggml_cuda_head_products_of_parts(ggml_backend_cuda_context &, const head_products &, const latent_parts &) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
