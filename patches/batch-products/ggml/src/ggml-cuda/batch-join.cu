// The kernel between two products. A CUDA block has a piece of one vector, and a thread n times four columns at once.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-reader.cuh"

constexpr int BATCH_JOIN_THREADS = 256;
constexpr int BATCH_JOIN_COLUMNS = 4 * BATCH_JOIN_THREADS;

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ float batch_sigmoid(const float x) {
    return 1.0f / (1.0f + expf(-x));
}

// The experts' results are whole.
static __device__ __forceinline__ float4 batch_weigh_choices(const batch_join_args & args, const int column) {
    constexpr int at_once = 4;

    const batch_operand & x = args.x;

    float4 sum = {};
#pragma unroll 1
    for (int done = 0; done < args.choices && column >= 0; done += at_once) {
        float4 values[at_once];
        int    experts[at_once];
        float  weights[at_once];
#pragma unroll
        for (int i = 0; i < at_once; ++i) {
            const int vector = blockIdx.x * args.choices + min(done + i, args.choices - 1);

            experts[i] = done + i < args.choices ? x.experts[vector] : -1;
            weights[i] = args.weights[vector];
            values[i]  = *(const float4 *) (x.values + vector * x.outer_stride + column);
        }
#pragma unroll
        for (int i = 0; i < at_once; ++i) {
            const float4 bias = batch_load_if(x.addend.values && experts[i] >= 0,
                                              x.addend.values + experts[i] * x.addend.stride + column);

            sum = experts[i] >= 0 ? batch_plus(sum, batch_times(batch_plus(values[i], bias), weights[i])) : sum;
        }
    }
    return sum;
}

// For a whole warp.
static __device__ __forceinline__ float4 batch_gate(const batch_join_args & args, const float4 x, float4 up) {
    if (args.gate_head.z) {
        return batch_times(up,
                           make_float4(batch_sigmoid(x.x), batch_sigmoid(x.y), batch_sigmoid(x.z), batch_sigmoid(x.w)));
    }
    if (args.head_gain) {
        const float factor = rsqrtf(warp_reduce_sum(batch_dot(up, up)) / (4 * WARP_SIZE) + args.head_eps);

        up = batch_times(batch_times(up, factor), ((const float4 *) args.head_gain)[threadIdx.x % WARP_SIZE]);
    }
    const batch_activation & f = args.activation;
    return make_float4(f(x.x, up.x), f(x.y, up.y), f(x.z, up.z), f(x.w, up.w));
}

// For a whole warp, whose lanes have the places of the copies. Two neighbours swap a pair, so that each writes 8 bytes
// in the order of batch-mma.cuh.
static __device__ __forceinline__ void batch_write_input(const batch_join_args & args, const int place,
                                                         const unsigned column, const float4 x) {
    const uint32_t even   = batch_pack(x.x, x.z);
    const uint32_t odd    = batch_pack(x.y, x.w);
    const bool     second = threadIdx.x % 2;
    const uint32_t other  = __shfl_xor_sync(0xFFFFFFFF, second ? even : odd, 1);

    const uint2 pairs = second ? make_uint2(other, odd) : make_uint2(even, other);
    const int   piece = column % BATCH_SLAB_COLUMNS / 16 * 2 + second;

#pragma unroll 1
    for (int copy = 0; copy < args.copies; ++copy) {
        const int   to    = __shfl_sync(0xFFFFFFFF, place, copy);
        const uint2 group = fast_div_modulo(to, args.group_places);
        if (to >= 0) {
            *(uint2 *) (args.input + batch_slab_offset(group.x, args.group_places.z, args.width, column) +
                        batch_input_offset(group.y, piece) + (column & 8)) = pairs;
        }
    }
}

#endif  // AMPERE_MMA_AVAILABLE

// With few vectors it has few registers, so that it fits beside a product that fetches its first weights.
#ifdef AMPERE_MMA_AVAILABLE
constexpr int BATCH_JOIN_SMALL_BLOCKS = 5;
#else
constexpr int BATCH_JOIN_SMALL_BLOCKS = 4;  // Turing has no room for more, and would warn
#endif  // AMPERE_MMA_AVAILABLE

template <int n, bool gated>
static __global__ void __launch_bounds__(BATCH_JOIN_THREADS, n == 1 ? BATCH_JOIN_SMALL_BLOCKS : 4)
    batch_join(const GGML_CUDA_GRID_CONSTANT batch_join_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ float of_warp[BATCH_JOIN_THREADS / WARP_SIZE];

    const int vector = blockIdx.x;
    const int padded = GGML_PAD(args.width, BATCH_COLUMNS);
    const int start  = blockIdx.y * BATCH_JOIN_COLUMNS + 4 * threadIdx.x;

    batch_reader reader(args.x, vector);

    ggml_cuda_pdl_lc();

    // Later the gain would have to queue behind the next product's weights.
    if (!gated && args.gain && start < args.width) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(args.gain + start));
    }
    ggml_cuda_pdl_sync();
    if (args.in_place && args.x.experts && args.x.experts[vector] >= 0) {
        return;
    }

    const int lane = threadIdx.x % WARP_SIZE;
    const int place =
        args.place_of_vector && lane < args.copies ? args.place_of_vector[vector * args.copies + lane] : vector;

    float squares = 0.0f;
#pragma unroll 1
    for (int first = start; first < padded; first += n * BATCH_JOIN_COLUMNS) {
        int columns[n];
        int of_x[n];
#pragma unroll
        for (int i = 0; i < n; ++i) {
            const int column = first + i * BATCH_JOIN_COLUMNS;

            columns[i] = column < args.width ? column : -1;
            of_x[i] =
                gated && column < args.width ? column + fastdiv(column, args.gate_head) * args.gate_gap : columns[i];
        }

        float4 x[n];
        if (!gated && args.weights) {
#pragma unroll
            for (int i = 0; i < n; ++i) {
                x[i] = batch_weigh_choices(args, columns[i]);
            }
        } else {
            reader.read(x, of_x, first == start);
        }

        float4 up[n];
        if constexpr (gated) {
            batch_reader(args.up, vector).read(up, columns, true);
        }

#pragma unroll
        for (int i = 0; i < n; ++i) {
            const int  column = first + i * BATCH_JOIN_COLUMNS;
            const bool exists = column < args.width;
            if (column >= padded) {
                break;
            }

            if constexpr (gated) {
                x[i] = batch_gate(args, x[i], up[i]);
            } else {
                x[i] = args.gates ? batch_times(x[i], batch_sigmoid(args.gates[vector])) : x[i];
#pragma unroll
                for (int k = 0; k < 2; ++k) {
                    const batch_addend & a = args.addends[k];
                    x[i]                   = batch_plus(x[i],
                                                        batch_load_if(a.values && exists, a.values + size_t(vector) * a.stride + column));
                }
            }
            const float4 gain = batch_load_if(!gated && args.gain && exists, args.gain + column);

            if (args.dst && exists) {
                *(float4 *) (args.dst + size_t(vector) * args.width + column) = x[i];
            }
            if (!gated && args.gain) {
                squares += batch_dot(x[i], x[i]);
                x[i] = batch_times(x[i], gain);
            }
            if (args.input) {
                batch_write_input(args, place, column, x[i]);
            }
        }
        if constexpr (n == 1) {
            break;
        }
    }

    if (!gated && args.gain) {
        squares = warp_reduce_sum(squares);
        if (threadIdx.x % WARP_SIZE == 0) {
            of_warp[threadIdx.x / WARP_SIZE] = squares;
        }
        __syncthreads();
        if (threadIdx.x < WARP_SIZE) {
            constexpr int warps = BATCH_JOIN_THREADS / WARP_SIZE;

            squares = warp_reduce_sum<warps>(of_warp[threadIdx.x % warps]);
            if (threadIdx.x == 0) {
                args.norm.squares[blockIdx.y * args.norm.places + vector] = squares;
            }
        }
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

struct batch_finishes_args {
    batch_finish finishes[BATCH_MAX_MATRICES];
    int          first_pieces[BATCH_MAX_MATRICES];
};

// The plainest join, for several products at once.
static __global__ void __launch_bounds__(BATCH_JOIN_THREADS, BATCH_JOIN_SMALL_BLOCKS)
    batch_finish_products(const GGML_CUDA_GRID_CONSTANT batch_finishes_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    int index = 0;
#pragma unroll
    for (int i = 1; i < BATCH_MAX_MATRICES; ++i) {
        index += int(blockIdx.y) >= args.first_pieces[i];
    }
    const batch_finish & finish = args.finishes[index];

    const int columns[1] = { int(blockIdx.y - args.first_pieces[index]) * BATCH_JOIN_COLUMNS + 4 * int(threadIdx.x) };

    batch_reader reader(finish.x, blockIdx.x);

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    if (columns[0] < finish.width) {
        float4 x[1];
        reader.read(x, columns, true);
        *(float4 *) (finish.dst + size_t(blockIdx.x) * finish.width + columns[0]) = x[0];
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void batch_launch_finishes(ggml_backend_cuda_context & ctx, const std::vector<batch_finish> & finishes,
                           const int vectors) {
    GGML_ASSERT(finishes.size() <= BATCH_MAX_MATRICES && vectors < BATCH_JOIN_MANY);

    batch_finishes_args args   = {};
    int                 pieces = 0;
    for (size_t i = 0; i < BATCH_MAX_MATRICES; ++i) {
        args.first_pieces[i] = pieces;
        if (i < finishes.size()) {
            args.finishes[i] = finishes[i];
            pieces += batch_join_pieces(finishes[i].width, vectors);
        }
    }
    ggml_cuda_launch_early<batch_finish_products>(ctx, dim3(vectors, pieces), BATCH_JOIN_THREADS, 0, true, args);
}

int batch_join_pieces(const int width, const int vectors) {
    return vectors >= BATCH_JOIN_MANY ? 1 : (width + BATCH_JOIN_COLUMNS - 1) / BATCH_JOIN_COLUMNS;
}

template <int n, bool gated>
static void batch_launch_join_as(ggml_backend_cuda_context & ctx, const batch_join_args & args, const dim3 blocks) {
    ggml_cuda_launch_early<batch_join<n, gated>>(ctx, blocks, BATCH_JOIN_THREADS, 0, true, args);
}

void batch_launch_join(ggml_backend_cuda_context & ctx, const batch_join_args & args, const int vectors) {
    const dim3 blocks(vectors, batch_join_pieces(args.width, vectors));

    if (int(blocks.y) * BATCH_JOIN_COLUMNS >= args.width) {
        (args.up.values ? batch_launch_join_as<1, true> : batch_launch_join_as<1, false>) (ctx, args, blocks);
    } else {
        (args.up.values ? batch_launch_join_as<2, true> : batch_launch_join_as<2, false>) (ctx, args, blocks);
    }
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
