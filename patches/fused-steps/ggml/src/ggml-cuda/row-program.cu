#include "row-program.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-qkv.cuh"
#include "unary.cuh"

// A block has a row, or a piece of one, and a thread the same fours of columns in every slot. So only the functions of
// a whole row make the threads wait for each other.

static constexpr int ROW_PROGRAM_THREADS = 768;

struct row_launch {
    int  fours;      // of a slot
    bool rehearses;  // the program runs once before its inputs exist, which brings its code into the caches

    row_program program;
};

#ifdef AMPERE_MMA_AVAILABLE
template <typename F>
static __device__ __forceinline__ float4 row_each(const float4 v, const F & f) {
    return make_float4(f(v.x), f(v.y), f(v.z), f(v.w));
}

// Starts to fill one four of a slot. Columns beyond the row repeat its last.
static __device__ __forceinline__ void row_fetch(const row_program & p, const row_input & input, const int row_offset,
                                                 const int col, const int token, float4 * to) {
    const uint32_t address = __cvta_generic_to_shared(to);

    if (input.source == ROW_ALIGNED_FLOATS) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address),
                     "l"((const float *) input.data + row_offset + col)
                     : "memory");
        return;
    }
    if (input.source == ROW_FLOATS) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float * from = (const float *) input.data + row_offset + min(col + j, p.ne[0] - 1) * input.strides[0];
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address + 4 * j), "l"(from) : "memory");
        }
        return;
    }
#pragma unroll 1
    for (int j = 0; j < 4; ++j) {
        const int i = min(col + j, p.ne[0] - 1);

        float value;
        if (input.source == ROW_HALVES) {
            value = __half2float(
                __ushort_as_half(__ldcg((const unsigned short *) input.data + row_offset + i * input.strides[0])));
        } else {
            const fattn_partner partner = fattn_rope_partner(p.rope, i);
            const float2        angle =
                partner.index != i ? fattn_rope_angle(p.rope, partner.pair, token, p.ne[2]) : make_float2(1.0f, 0.0f);

            value = input.source == ROW_COSINES ? angle.x : partner.index < i ? angle.y : -angle.y;
        }
        ((float *) to)[j] = value;
    }
}

static __device__ __forceinline__ float4 row_apply(const row_op & op, const float4 v) {
    switch (op.function) {
        case ROW_INVERSE:
            return row_each(v, [](float x) { return 1.0f / x; });
        case ROW_CLAMP:
            return row_each(v, [&](float x) { return fminf(fmaxf(x, op.limits[0]), op.limits[1]); });
        case ROW_ABS:
            return row_each(v, [](float x) { return fabsf(x); });
        case ROW_SIGN:
            return row_each(v, [](float x) { return float(x > 0.0f) - float(x < 0.0f); });
        case ROW_SQRT:
            return row_each(v, [](float x) { return sqrtf(x); });
        case ROW_EXP:
            return row_each(v, [](float x) { return expf(x); });
        case ROW_SIGMOID:
            return row_each(v, [](float x) { return 1.0f / (1.0f + expf(-x)); });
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

// A block has at most half the registers of an SM, and so can start beside one that streams weights.
#ifdef AMPERE_MMA_AVAILABLE
#define ROW_PROGRAM_BLOCKS 2
#else
#define ROW_PROGRAM_BLOCKS 1
#endif  // AMPERE_MMA_AVAILABLE

// grid: pieces of a row; the second dimension; the third and fourth
__launch_bounds__(ROW_PROGRAM_THREADS, ROW_PROGRAM_BLOCKS) static __global__
    void run_row_program(const GGML_CUDA_GRID_CONSTANT row_launch a) {
#ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ float4 row_slots[];

    __shared__ float sums[2][WARP_SIZE];

    ggml_cuda_pdl_lc();

    const row_program & p = a.program;

    const int i1    = blockIdx.y;
    const int i2    = blockIdx.z % p.ne[2];
    const int i3    = blockIdx.z / p.ne[2];
    const int col0  = 4 * a.fours * blockIdx.x;
    const int ncols = min(4 * a.fours, p.ne[0] - col0);
    const int first = (blockIdx.z * p.ne[1] + i1) * p.ne[0] + col0;  // of the results

    int turn = 0;

#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
        const bool real = pass == 1;
        if (real) {
            ggml_cuda_pdl_sync();
        }

#pragma unroll 1
        for (int n = 0; n < p.n_inputs; ++n) {
            const row_input & input = p.inputs[n];
            if (input.constant != real) {
                const int row_offset = i1 * input.strides[1] + i2 * input.strides[2] + i3 * input.strides[3];
#pragma unroll 1
                for (int i = threadIdx.x; 4 * i < ncols; i += blockDim.x) {
                    row_fetch(p, input, row_offset, col0 + 4 * i, i2, row_slots + n * a.fours + i);
                }
            }
        }
        if (real) {
            asm volatile("cp.async.wait_all;" ::: "memory");
        } else if (!a.rehearses) {
            continue;
        }

#pragma unroll 1
        for (int n = 0; n < p.n_ops; ++n) {
            const row_op & op = p.ops[n];
            const float4 * xs = row_slots + op.x * a.fours;

            const auto scaled = [&](const float x) { return fmaf(x, op.scale, op.bias); };

            float total = 0.0f;
            if (op.function >= ROW_SUM) {
#pragma unroll 1
                for (int i = threadIdx.x; 4 * i < ncols; i += blockDim.x) {
                    const float4 v = row_each(xs[i], scaled);
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        const float x = 4 * i + j < ncols ? (&v.x)[j] : 0.0f;
                        total += op.function == ROW_SUM ? x : x * x;
                    }
                }
                sums[turn][threadIdx.x / WARP_SIZE] = warp_reduce_sum(total);
                __syncthreads();

                const uint32_t lane = threadIdx.x % WARP_SIZE;

                total = warp_reduce_sum(lane * WARP_SIZE < blockDim.x ? sums[turn][lane] : 0.0f);
                total = op.function == ROW_SUM ? total : rsqrtf(total / ncols + op.limits[0]);
                turn ^= 1;
            } else if (op.function == ROW_PARTNER) {
                __syncthreads();
            }

#pragma unroll 1
            for (int i = threadIdx.x; 4 * i < ncols; i += blockDim.x) {
                const float4 factor =
                    op.factor < 0 ? make_float4(1.0f, 1.0f, 1.0f, 1.0f) : row_slots[op.factor * a.fours + i];
                const float4 addend = op.addend < 0 ? float4{} : row_slots[op.addend * a.fours + i];

                float4 v = row_each(xs[i], scaled);
                if (op.function == ROW_PARTNER) {
                    const auto partner = [&](const int j) {
                        return scaled(((const float *) xs)[fattn_rope_partner(p.rope, 4 * i + j).index]);
                    };
                    v = make_float4(partner(0), partner(1), partner(2), partner(3));
                } else if (op.function >= ROW_SUM) {
                    v = row_each(v, [&](float x) { return op.function == ROW_SUM ? total : x * total; });
                } else if (op.function != ROW_SAME) {
                    v = row_apply(op, v);
                }
                v = make_float4(fmaf(v.x, factor.x, addend.x), fmaf(v.y, factor.y, addend.y),
                                fmaf(v.z, factor.z, addend.z), fmaf(v.w, factor.w, addend.w));

                if (op.result >= 0 && real) {
                    row_slots[op.result * a.fours + i] = v;
                }
                if (op.dst && real) {
                    float * dst = op.dst + first + 4 * i;
                    if (4 * i + 4 <= ncols && uintptr_t(dst) % 16 == 0) {
                        *(float4 *) dst = v;
                    } else {
#pragma unroll
                        for (int j = 0; j < 4; ++j) {
                            if (4 * i + j < ncols) {
                                dst[j] = (&v.x)[j];
                            }
                        }
                    }
                }
            }
            if (op.function == ROW_PARTNER) {
                __syncthreads();
            }
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void ggml_cuda_row_program(ggml_backend_cuda_context & ctx, const row_program & program, const bool overlap) {
    row_launch a = { program.block_columns() / 4, overlap && ggml_cuda_card_of(ctx.device).overlaps, program };

    const bool x_rehearse = !getenv("X_NO_REHEARSAL");                                                     // EXPERIMENT
    const int  x_threads = getenv("X_ROW_THREADS") ? atoi(getenv("X_ROW_THREADS")) : ROW_PROGRAM_THREADS;  // EXPERIMENT
    a.rehearses &= x_rehearse;                                                                             // EXPERIMENT

    for (row_input & input : a.program.inputs) {
        const int * strides = input.strides;
        if (input.source == ROW_FLOATS && strides[0] == 1 &&
            (program.ne[0] | strides[1] | strides[2] | strides[3]) % 4 == 0 && uintptr_t(input.data) % 16 == 0) {
            input.source = ROW_ALIGNED_FLOATS;
        }
    }

    const int rounds  = (a.fours + x_threads - 1) / x_threads;
    const int threads = GGML_PAD((a.fours + rounds - 1) / rounds, WARP_SIZE);

    const dim3 grid((program.ne[0] + 4 * a.fours - 1) / (4 * a.fours), program.ne[1], program.ne[2] * program.ne[3]);

    ggml_cuda_launch_early<run_row_program>(ctx, grid, threads, program.block_bytes(), overlap, a);
}

#else

void ggml_cuda_row_program(ggml_backend_cuda_context &, const row_program &, bool) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
