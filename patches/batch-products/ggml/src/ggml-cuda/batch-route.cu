// Sorts the vectors of a product by their experts.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

constexpr int BATCH_ROUTE_THREADS = 1024;

#ifdef AMPERE_MMA_AVAILABLE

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

    // Each warp has its own run of the vectors, and first numbers those of each expert within it.
    const int lane  = threadIdx.x % WARP_SIZE;
    const int run   = GGML_PAD(args.vectors, BATCH_ROUTE_THREADS) / warps;
    const int begin = threadIdx.x / WARP_SIZE * run;
    const int end   = min(begin + run, args.vectors);

    const auto expert_of = [&](const unsigned vector) {
        const uint2 at = fast_div_modulo(vector, args.choices);
        const int   id = int(vector) < end ? args.ids[at.x * args.token_stride + at.y] : -1;
        return id >= 0 && id < args.experts ? id : -1;
    };

    int upcoming = expert_of(begin + lane);
    for (int vector = begin + lane; vector - lane < end; vector += WARP_SIZE) {
        const int its_expert = upcoming;
        upcoming             = expert_of(vector + WARP_SIZE);

        unsigned alike = 0xFFFFFFFF;
#pragma unroll
        for (int bit = 1; bit <= BATCH_MAX_EXPERTS; bit *= 2) {
            const unsigned set = __ballot_sync(0xFFFFFFFF, its_expert & bit);
            alike &= its_expert & bit ? set : ~set;
        }
        const int number = its_expert >= 0 ? mine[its_expert] + __popc(alike & ((1u << lane) - 1)) : -1;
        __syncwarp();
        if (its_expert >= 0 && alike >> lane == 1) {
            mine[its_expert] = number + 1;
        }
        __syncwarp();
        if (vector < end) {
            args.routes.expert_of_vector[vector] = its_expert;
            args.routes.place_of_vector[vector]  = number;
        }
    }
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

    for (int vector = begin + lane; vector < end; vector += WARP_SIZE) {
        const int its_expert = args.routes.expert_of_vector[vector];
        const int number     = args.routes.place_of_vector[vector];
        if (its_expert >= 0) {
            const int place = first_place[its_expert] + mine[its_expert] + number;

            args.routes.vector_of_place[place]  = vector;
            args.routes.place_of_vector[vector] = place;
        }
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void batch_launch_route(ggml_backend_cuda_context & ctx, const batch_route_args & args) {
    ggml_cuda_launch_early<batch_route>(ctx, 1, BATCH_ROUTE_THREADS, 0, true, args);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
