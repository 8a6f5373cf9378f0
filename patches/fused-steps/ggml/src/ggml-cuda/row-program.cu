#include "row-program.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-qkv.cuh"
#include "unary.cuh"

// A block has a row, or a piece of one, and a thread the same fours of columns in every slot. So only the functions of
// a whole row make the threads wait for each other.
//
// All that follows the wait is latency, and a branch or a read of the program costs as much as the arithmetic of an op.
// So the addresses of the inputs are worked out before, and each op is read in one go.

static constexpr int ROW_PROGRAM_THREADS = 1024;

// Where four columns of an input lie. It waits in their slot until they may be read.
struct row_address {
    const float * first;
    int           stride;
    int           n;  // of the columns that exist, or 0 if all four can be copied at once
};

#ifdef AMPERE_MMA_AVAILABLE
template <typename F>
static __device__ __forceinline__ float4 row_each(const float4 v, const F & f) {
    return make_float4(f(v.x), f(v.y), f(v.z), f(v.w));
}

// A slot that is not there has a negative offset.
static __device__ __forceinline__ float4 row_read(const uint32_t mine, const int slot, const float absent) {
    float4 v = make_float4(absent, absent, absent, absent);
    asm volatile("{ .reg .pred p; setp.ge.s32 p, %5, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
                 : "r"(mine + slot), "r"(slot)
                 : "memory");
    return v;
}

static __device__ __forceinline__ void row_write(const uint32_t mine, const int slot, const float4 v) {
    asm volatile("{ .reg .pred p; setp.ge.s32 p, %5, 0; @p st.shared.v4.f32 [%4], {%0, %1, %2, %3}; }" ::"f"(v.x),
                 "f"(v.y), "f"(v.z), "f"(v.w), "r"(mine + slot), "r"(slot)
                 : "memory");
}

static __device__ __forceinline__ void row_fetch(const uint32_t to, const row_address & from) {
    if (from.n == 0) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from.first) : "memory");
        return;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + 4 * j),
                     "l"(from.first + min(j, from.n - 1) * from.stride)
                     : "memory");
    }
}

// One value of an input that is not made of floats. Those are all constant.
static __device__ __forceinline__ float row_constant(const row_program & p, const row_input & input,
                                                     const int row_offset, const int col, const int token) {
    if (input.source == ROW_HALVES) {
        return __half2float(
            __ushort_as_half(__ldcg((const unsigned short *) input.data + row_offset + col * input.strides[0])));
    }
    const fattn_partner partner = fattn_rope_partner(p.rope, col);
    const float2        angle =
        partner.index != col ? fattn_rope_angle(p.rope, partner.pair, token, p.ne[2]) : make_float2(1.0f, 0.0f);

    return input.source == ROW_COSINES ? angle.x : partner.index < col ? angle.y : -angle.y;
}

static __device__ __forceinline__ float4 row_apply(const int function, const float low, const float high,
                                                   const float4 v) {
    if (function == ROW_SIGMOID) {
        return row_each(v, [](float x) { return 1.0f / (1.0f + expf(-x)); });
    }
    switch (function) {
        case ROW_INVERSE:
            return row_each(v, [](float x) { return 1.0f / x; });
        case ROW_CLAMP:
            return row_each(v, [&](float x) { return fminf(fmaxf(x, low), high); });
        case ROW_ABS:
            return row_each(v, [](float x) { return fabsf(x); });
        case ROW_SIGN:
            return row_each(v, [](float x) { return float(x > 0.0f) - float(x < 0.0f); });
        case ROW_SQRT:
            return row_each(v, [](float x) { return sqrtf(x); });
        case ROW_EXP:
            return row_each(v, [](float x) { return expf(x); });
        case ROW_SILU:
            return row_each(v, [](float x) { return ggml_cuda_op_silu_single(x); });
        case ROW_GELU:
            return row_each(v, [](float x) { return ggml_cuda_op_gelu_single(x); });
        case ROW_TANH:
            return row_each(v, [](float x) { return tanhf(x); });
        case ROW_SOFTPLUS:
            return row_each(v, [](float x) { return x > 20.0f ? x : log1pf(expf(x)); });
        default:
            return v;
    }
}
#endif  // AMPERE_MMA_AVAILABLE

// A thread has N fours. In the ops, the slots are offsets in bytes.
// grid: pieces of a row; the second dimension; the third and fourth
template <int N>
__launch_bounds__(ROW_PROGRAM_THREADS) static __global__
    void run_row_program(const GGML_CUDA_GRID_CONSTANT row_program p) {
#ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ __align__(16) char row_slots[];

    __shared__ __align__(16) float sums[2][WARP_SIZE];

    ggml_cuda_pdl_lc();

    const int i1   = blockIdx.y;
    const int i2   = blockIdx.z % p.ne[2];
    const int i3   = blockIdx.z / p.ne[2];
    const int size = ggml_cuda_pin(p.slot_bytes);

    const uint32_t slots = ggml_cuda_pin<uint32_t>(__cvta_generic_to_shared(row_slots));

    int      cols[N];    // the first of a four
    int      counts[N];  // of its columns that exist
    uint32_t mine[N];    // its place in the first slot
#pragma unroll
    for (int k = 0; k < N; ++k) {
        const int four = k * blockDim.x + threadIdx.x;

        cols[k]   = ggml_cuda_pin(int(blockIdx.x) * ROW_PROGRAM_PIECE + 4 * four);
        counts[k] = ggml_cuda_pin(min(p.ne[0] - cols[k], 4));
        mine[k]   = ggml_cuda_pin(slots + 16 * four);
    }

    uint32_t late = 0;
#pragma unroll 1
    for (int n = 0; n < p.n_inputs; ++n) {
        const row_input & input      = p.inputs[n];
        const int         row_offset = i1 * input.strides[1] + i2 * input.strides[2] + i3 * input.strides[3];

        late |= uint32_t(!input.constant) << n;
#pragma unroll
        for (int k = 0; k < N; ++k) {
            if (counts[k] <= 0) {
                continue;
            }
            char * to = row_slots + (mine[k] - slots) + n * size;

            if (input.source == ROW_FLOATS) {
                const float * first = (const float *) input.data + row_offset + cols[k] * input.strides[0];
                const bool    whole = counts[k] == 4 && input.strides[0] == 1 && uintptr_t(first) % 16 == 0;

                const row_address from = { first, input.strides[0], whole ? 0 : counts[k] };
                if (input.constant) {
                    row_fetch(mine[k] + n * size, from);
                } else {
                    *(row_address *) to = from;
                }
                continue;
            }
#pragma unroll 1
            for (int j = 0; j < counts[k]; ++j) {
                ((float *) to)[j] = row_constant(p, input, row_offset, cols[k] + j, i2);
            }
        }
    }
    if (threadIdx.x < WARP_SIZE) {
        sums[0][threadIdx.x] = sums[1][threadIdx.x] = 0.0f;
    }
    __syncthreads();

    const int   first      = ggml_cuda_pin(int(blockIdx.z * p.ne[1] + i1) * p.ne[0]);  // of the row's results
    const float per_column = ggml_cuda_pin(1.0f / p.ne[0]);

    // the two sets of sums take turns
    const uint32_t all_sums = ggml_cuda_pin<uint32_t>(__cvta_generic_to_shared(sums));
    const uint32_t my_sum   = ggml_cuda_pin(all_sums + 4 * (threadIdx.x / WARP_SIZE));
    const uint32_t my_sums  = ggml_cuda_pin(all_sums + 16 * (threadIdx.x % 8));

    int turn = 0;

    ggml_cuda_pdl_sync();

#pragma unroll 1
    for (; late; late &= late - 1) {
#pragma unroll
        for (int k = 0; k < N; ++k) {
            if (counts[k] > 0) {
                const uint32_t to = mine[k] + (__ffs(late) - 1) * size;

                uint64_t pointer;
                uint64_t rest;
                asm volatile("ld.shared.v2.u64 {%0, %1}, [%2];" : "=l"(pointer), "=l"(rest) : "r"(to) : "memory");
                row_fetch(to, { (const float *) pointer, int(rest), int(rest >> 32) });
            }
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll 1
    for (int n = 0; n < p.n_ops; ++n) {
        const row_op & op = p.ops[n];

        const int     function = ggml_cuda_pin<int>(op.function);
        const int     result   = ggml_cuda_pin(op.result);
        const float   low      = ggml_cuda_pin(op.limits[0]);
        float * const dst      = ggml_cuda_pin(op.dst);

        const auto scaled = [scale = op.scale, bias = op.bias](const float x) { return fmaf(x, scale, bias); };

        float4 v[N], factor[N], addend[N];
#pragma unroll
        for (int k = 0; k < N; ++k) {
            const int absent = counts[k] > 0 ? 0 : -1;

            v[k]      = row_each(row_read(mine[k], op.x | absent, 0.0f), scaled);
            factor[k] = row_read(mine[k], op.factor | absent, 1.0f);
            addend[k] = row_read(mine[k], op.addend | absent, 0.0f);
        }

        if (function >= ROW_SUM) {
            float total = 0.0f;
#pragma unroll
            for (int j = 0; j < 4 * N; ++j) {
                const float x = j % 4 < counts[j / 4] ? (&v[j / 4].x)[j % 4] : 0.0f;
                total += x * (function == ROW_SUM ? 1.0f : x);
            }
            asm volatile("st.shared.f32 [%0], %1;" ::"r"(my_sum + turn), "f"(warp_reduce_sum(total)) : "memory");
            __syncthreads();

            const float4 some = row_read(my_sums, turn, 0.0f);

            total = warp_reduce_sum<8>((some.x + some.y) + (some.z + some.w));
            turn ^= sizeof(sums[0]);

            const float inverse = rsqrtf(total * per_column + low);
#pragma unroll
            for (int k = 0; k < N; ++k) {
                v[k] = row_each(v[k], [&](const float x) { return function == ROW_SUM ? total : x * inverse; });
            }
        } else if (function == ROW_PARTNER) {
            __syncthreads();
// the pin keeps this out of the way of programs without RoPE
#pragma unroll
            for (int j = 0; j < 4 * N; ++j) {
                const int partner =
                    fattn_rope_partner(p.rope, min(ggml_cuda_pin(cols[j / 4]) + j % 4, p.ne[0] - 1)).index;

                (&v[j / 4].x)[j % 4] = scaled(((const float *) (row_slots + op.x))[partner]);
            }
            __syncthreads();
        } else if (function != ROW_SAME) {
#pragma unroll
            for (int k = 0; k < N; ++k) {
                v[k] = row_apply(function, low, op.limits[1], v[k]);
            }
        }

#pragma unroll
        for (int k = 0; k < N; ++k) {
            const float4 y =
                make_float4(fmaf(v[k].x, factor[k].x, addend[k].x), fmaf(v[k].y, factor[k].y, addend[k].y),
                            fmaf(v[k].z, factor[k].z, addend[k].z), fmaf(v[k].w, factor[k].w, addend[k].w));

            row_write(mine[k], counts[k] > 0 ? result : -1, y);
            if (!dst) {
                continue;
            }
            float * to = dst + first + cols[k];
            if (counts[k] == 4 && uintptr_t(to) % 16 == 0) {
                __stwb((float4 *) to, y);
            } else {
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    if (j < counts[k]) {
                        __stwb(to + j, (&y.x)[j]);
                    }
                }
            }
        }
    }
#else
    GGML_UNUSED(p);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

bool ggml_cuda_row_program_overlaps(const int device) {
    return ggml_cuda_card_of(device).overlaps;
}

void ggml_cuda_row_program(ggml_backend_cuda_context & ctx, const row_program & program, const bool overlap) {
    row_program p = program;

    for (row_op & op : p.ops) {
        for (int * slot : { &op.x, &op.factor, &op.addend, &op.result }) {
            *slot *= p.slot_bytes;
        }
    }

    const int  fours = p.slot_bytes / sizeof(float4);
    const dim3 grid(p.whole_rows ? 1 : (p.ne[0] + ROW_PROGRAM_PIECE - 1) / ROW_PROGRAM_PIECE, p.ne[1],
                    p.ne[2] * p.ne[3]);

    static_assert(ROW_PROGRAM_MAX_COLS == 2 * 4 * ROW_PROGRAM_THREADS);

    const int  n      = fours <= ROW_PROGRAM_THREADS ? 1 : 2;
    const auto launch = n == 1 ? ggml_cuda_launch_early<run_row_program<1>, row_program> :
                                 ggml_cuda_launch_early<run_row_program<2>, row_program>;

    launch(ctx, grid, GGML_PAD((fours + n - 1) / n, WARP_SIZE), p.n_slots * p.slot_bytes, overlap, p);
}

#else

bool ggml_cuda_row_program_overlaps(int) {
    return false;
}

void ggml_cuda_row_program(ggml_backend_cuda_context &, const row_program &, bool) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
