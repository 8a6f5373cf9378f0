// The kernels between two products.

#include "batch-args.cuh"
#include "unary.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

constexpr int BATCH_JOIN_THREADS  = 256;  // each has four adjacent columns of one vector
constexpr int BATCH_ROUTE_THREADS = 1024;

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ void batch_add(float4 & sum, const float4 x) {
    sum = make_float4(sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w);
}

// Of a whole warp.
static __device__ __forceinline__ float batch_squares(const float4 x) {
    return warp_reduce_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w);
}

// Where a thread finds its four values of an operand.
struct batch_parts {
    const float * first;
    const float * spill  = nullptr;
    int           spills = 0;

    __device__ batch_parts(const batch_operand & x, const batch_routes & routes, const unsigned vector,
                           const unsigned place, const int column) : first(x.values + column) {
        const uint2 outer = fast_div_modulo(vector, x.inner);

        first += outer.x * x.outer_stride + outer.y * x.inner_stride;
        if (!x.spill) {
            return;
        }
        const batch_tiling & t = x.tiling;

        const uint2    group  = fast_div_modulo(place, t.group_places);
        const uint2    rows   = fast_div_modulo(x.first_row + column, t.tile_rows);
        const int      tile   = group.x * t.row_tiles + x.first_tile + rows.x;
        const unsigned share  = t.share(t.units(routes));
        const int      second = tile * t.tile_units / share + 1;  // of the tile's workers

        spills = ((tile + 1) * t.tile_units - 1) / share + 1 - second;
        spill  = x.spill + (second * t.group_places.z + group.y) * t.tile_rows.z + rows.y;
    }

    __device__ float4 sum(const batch_tiling & t) const {
        constexpr int at_once = 4;

        const int stride = t.group_places.z * t.tile_rows.z;  // from one worker to the next

        float4 total = *(const float4 *) first;
#pragma unroll 1
        for (int done = 0; done < spills; done += at_once) {
            float4 parts[at_once] = {};
#pragma unroll
            for (int i = 0; i < at_once; ++i) {
                if (done + i < spills) {
                    parts[i] = *(const float4 *) (spill + (done + i) * stride);
                }
            }
#pragma unroll
            for (int i = 0; i < at_once; ++i) {
                batch_add(total, parts[i]);
            }
        }
        return total;
    }
};

// For a whole warp. Beyond the width it gives 0.
static __device__ __forceinline__ float4 batch_read(const batch_join_args & args, const batch_operand & x,
                                                    const batch_parts & parts, const int place, const int column) {
    const int vector = blockIdx.x;

    float squares = 0.0f;
#pragma unroll 2
    for (int i = threadIdx.x % WARP_SIZE; i < x.pieces; i += WARP_SIZE) {
        squares += x.squares[vector * x.pieces + i];
    }

    float4 addend = {};
    float4 sum    = {};
    if (column < args.width) {
        if (x.addend) {
            const int row =
                x.addend_by_expert ? args.routes.expert_of_group[fastdiv(place, x.tiling.group_places)] : vector;
            addend = *(const float4 *) (x.addend + row * x.addend_stride + column);
        }
        sum = parts.sum(x.tiling);
    }
    if (x.squares) {
        const float factor = rsqrtf(warp_reduce_sum(squares) * x.per_column + x.eps);
        sum                = make_float4(sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor);
    }
    batch_add(sum, addend);
    return sum;
}

// For a whole warp. Two neighbours swap a pair, so that each writes 8 bytes in the order of batch-mma.cuh.
static __device__ __forceinline__ void batch_write_input(const batch_join_args & args, const int place,
                                                         const int column, const float4 x) {
    uint32_t even, odd;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(even) : "f"(x.z), "f"(x.x));
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(odd) : "f"(x.w), "f"(x.y));

    const bool     second = threadIdx.x % 2;
    const uint32_t other  = __shfl_xor_sync(0xFFFFFFFF, second ? even : odd, 1);

    const int    in_group = fastmodulo(place, args.group_places);
    const int    slabs    = GGML_PAD(args.width, BATCH_COLUMNS) / BATCH_SLAB_COLUMNS;
    const size_t slab     = size_t(place - in_group) * slabs + column / BATCH_SLAB_COLUMNS * args.group_places.z;
    const int    piece    = column % BATCH_SLAB_COLUMNS / 16 * 2 + second;

    *(uint2 *) (args.input + 128 * slab + batch_input_offset(in_group, piece) + (column & 8)) =
        second ? make_uint2(other, odd) : make_uint2(even, other);
}

#endif  // AMPERE_MMA_AVAILABLE

// Few registers, so that it fits beside a product that fetches its first weights.
static __global__ void __launch_bounds__(BATCH_JOIN_THREADS, 6)
    batch_join(const GGML_CUDA_GRID_CONSTANT batch_join_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    const int vector = blockIdx.x;
    const int column = 4 * (blockIdx.y * BATCH_JOIN_THREADS + threadIdx.x);
    const int padded = GGML_PAD(args.width, BATCH_COLUMNS);

    ggml_cuda_pdl_lc();
    if (args.routes.groups) {
        ggml_cuda_pdl_sync();
    }
    const int place = args.routes.groups ? args.routes.place_of_vector[vector] : vector;
    if (place < 0) {
        if (args.dst && column < args.width) {
            *(float4 *) (args.dst + size_t(vector) * args.width + column) = {};
        }
        return;
    }
    const batch_parts parts(args.x, args.routes, vector, place, column);

    ggml_cuda_pdl_sync();
    if (column >= padded || (args.in_place && parts.spills == 0)) {
        return;
    }

    const float4 gain = args.gain && column < args.width ? *(const float4 *) (args.gain + column) : float4{};

    float4 x = batch_read(args, args.x, parts, place, column);
    if (args.up.values) {
        const batch_parts up_parts(args.up, args.routes, vector, place, column);

        float4 up = batch_read(args, args.up, up_parts, place, column);
        if (args.head_gain) {
            const float4 g = ((const float4 *) args.head_gain)[threadIdx.x % WARP_SIZE];
            const float  f = rsqrtf(batch_squares(up) / BATCH_NORM_COLUMNS + args.head_eps);

            up = make_float4(f * up.x * g.x, f * up.y * g.y, f * up.z * g.z, f * up.w * g.w);
        }

        x.x = ggml_cuda_op_glu_single(args.glu, x.x, up.x, args.limit);
        x.y = ggml_cuda_op_glu_single(args.glu, x.y, up.y, args.limit);
        x.z = ggml_cuda_op_glu_single(args.glu, x.z, up.z, args.limit);
        x.w = ggml_cuda_op_glu_single(args.glu, x.w, up.w, args.limit);
    }
    if (args.dst && column < args.width) {
        *(float4 *) (args.dst + size_t(vector) * args.width + column) = x;
    }
    if (args.gain) {
        const float squares = batch_squares(x);
        if (threadIdx.x % WARP_SIZE == 0) {
            args.squares[vector * (padded / BATCH_NORM_COLUMNS) + column / BATCH_NORM_COLUMNS] = squares;
        }
        x = make_float4(x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w);
    }
    if (args.input) {
        batch_write_input(args, place, column, x);
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

#ifdef AMPERE_MMA_AVAILABLE

// Each warp goes through its own run of the vectors, and numbers those of each expert from counts[expert] on.
template <typename F>
static __device__ __forceinline__ void batch_number_vectors(const batch_route_args & args, uint16_t * counts,
                                                            const F & numbered) {
    const int lane  = threadIdx.x % WARP_SIZE;
    const int run   = GGML_PAD(args.vectors, BATCH_ROUTE_THREADS) / (BATCH_ROUTE_THREADS / WARP_SIZE);
    const int begin = threadIdx.x / WARP_SIZE * run;

    for (int first = begin; first < min(begin + run, args.vectors); first += WARP_SIZE) {
        const int  vector = first + lane;
        const bool listed = vector < args.vectors;
        const int  expert = listed ? args.ids[vector / args.choices * args.token_stride + vector % args.choices] : -1;
        const bool exists = unsigned(expert) < unsigned(args.experts);
        if (listed && !exists) {
            args.routes.place_of_vector[vector] = -1;
        }

        const unsigned alike  = __match_any_sync(0xFFFFFFFF, expert);
        const int      number = exists ? counts[expert] + __popc(alike & ((1u << lane) - 1)) : 0;
        __syncwarp();
        if (exists) {
            numbered(vector, expert, number);
            if (alike >> lane == 1) {
                counts[expert] = number + 1;
            }
        }
        __syncwarp();
    }
}

// The sum of x over the threads before this one.
static __device__ __forceinline__ int batch_sum_before(const int x) {
    __shared__ int of_warp[BATCH_ROUTE_THREADS / WARP_SIZE];

    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int upto = warp_prefix_inclusive_sum(x);
    if (lane == WARP_SIZE - 1) {
        of_warp[warp] = upto;
    }
    __syncthreads();
    return warp_reduce_sum(lane < warp ? of_warp[lane] : 0) + upto - x;
}

#endif  // AMPERE_MMA_AVAILABLE

// One block sorts the vectors by expert, and keeps their order.
static __global__ void __launch_bounds__(BATCH_ROUTE_THREADS)
    batch_route(const GGML_CUDA_GRID_CONSTANT batch_route_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int warps = BATCH_ROUTE_THREADS / WARP_SIZE;

    __shared__ uint16_t counts[warps][BATCH_MAX_EXPERTS];
    __shared__ int      first_place[BATCH_MAX_EXPERTS];

    uint16_t * const mine = counts[threadIdx.x / WARP_SIZE];
    for (int expert = threadIdx.x % WARP_SIZE; expert < args.experts; expert += WARP_SIZE) {
        mine[expert] = 0;
    }
    __syncwarp();
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    batch_number_vectors(args, mine, [](int, int, int) {});
    __syncthreads();

    // A thread for each expert turns the counts into first numbers, and lays out its groups.
    const int expert = threadIdx.x;

    int count = 0;
    if (expert < args.experts) {
#pragma unroll
        for (int warp = 0; warp < warps; ++warp) {
            const int here       = counts[warp][expert];
            counts[warp][expert] = count;
            count += here;
        }
    }
    const int groups = (count + args.group_places - 1) / args.group_places;
    const int first  = batch_sum_before(groups);

    if (expert < args.experts) {
        first_place[expert] = first * args.group_places;
    }
    if (expert == args.experts) {
        *args.routes.groups = first;
    }
    for (int group = first; group < first + groups; ++group) {
        args.routes.expert_of_group[group] = expert;
        for (int i = 0; i < args.group_places && group == first + groups - 1; i += 4) {
            *(int4 *) (args.routes.vector_of_place + group * args.group_places + i) = make_int4(-1, -1, -1, -1);
        }
    }
    __syncthreads();

    batch_number_vectors(args, mine, [&](const int vector, const int its_expert, const int number) {
        args.routes.vector_of_place[first_place[its_expert] + number] = vector;
        args.routes.place_of_vector[vector]                           = first_place[its_expert] + number;
    });
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void batch_launch_join(ggml_backend_cuda_context & ctx, const batch_join_args & args, const int vectors) {
    const dim3 blocks(vectors, (args.width / 4 + BATCH_JOIN_THREADS - 1) / BATCH_JOIN_THREADS);
    ggml_cuda_launch_early<batch_join>(ctx, blocks, BATCH_JOIN_THREADS, 0, true, args);
}

void batch_launch_route(ggml_backend_cuda_context & ctx, const batch_route_args & args) {
    ggml_cuda_launch_early<batch_route>(ctx, 1, BATCH_ROUTE_THREADS, 0, true, args);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
