#include "mmv-stream.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "mmv-stream-layout.cuh"
#include "mmv-stream-ring.cuh"
#include "mmv-stream-routing.cuh"

// A block owns a run of whole rows of one job, and streams them through a ring of stages in shared memory. It starts
// to fill the ring before its input exists. On Hopper two blocks fit on an SM, so the ring of the next launch fills
// while this one ends, and the memory bus does not idle between them.
//
// A stage holds a few rows from each segment: the one matrix, gate and up, or the chosen experts. A thread keeps 64
// inputs in registers and takes the same 64 weights of one row in each stage. Groups of 8 threads leave partial sums in
// shared memory, which are added in a fixed order at the end.
//
// Up to 4 tokens share the blocks, and so the work of unpacking. But tokens choose their own experts, so for those
// they stay apart, each with a row of the grid. More than 4 tokens do that for small matrices too, such as a shared expert.
//
// F16 and BF16 take the same way, but the input stays floats. A thread has 32 or 64 of them, and of only one token.
//
// What a block does after the wait, other than streaming, is pure latency. So it works out its addresses before.

#ifdef AMPERE_MMA_AVAILABLE
// Sums over a group of threads. The threads are divided among the tokens in their order, and get their token's sum.
template <int NT>
static __device__ __forceinline__ float mmv_stream_reduce(const float (&v)[NT]) {
    [[maybe_unused]] const auto exchange = [](const float low, const float high, const int bit) {
        const bool upper = threadIdx.x & bit;
        return (upper ? high : low) + __shfl_xor_sync(0xFFFFFFFF, upper ? low : high, bit);
    };
    if constexpr (NT == 1) {
        return warp_reduce_sum<MMV_STREAM_GROUP>(v[0]);
    } else if constexpr (NT == 2) {
        return warp_reduce_sum<4>(exchange(v[0], v[1], 4));
    } else {
        return warp_reduce_sum<2>(exchange(exchange(v[0], v[2], 4), exchange(v[1], v[3], 4), 2));
    }
}

#endif // AMPERE_MMA_AVAILABLE

// experts is the kind of the job that has experts, if there is one. The kernels of which two blocks share an SM are
// short of registers, so they also come without general, which adds the rarer types, routers and results.
// That of two tokens claims more threads than it has, and so leaves some registers for a small kernel to start early.
template <int NT, bool bulk, bool general, mmv_stream_kind experts = MMV_STREAM_PLAIN, int CHUNKS = 0>
__launch_bounds__(MMV_STREAM_THREADS + (NT == 2 ? 128 : 0), NT == 1 && bulk && CHUNKS <= MMV_HALF_CHUNKS ? 2 : 1)
static __global__ void mul_mat_vec_stream(const GGML_CUDA_GRID_CONSTANT mmv_stream_launch a) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ __align__(16) struct {
        uint64_t barriers[2][MMV_STREAM_MAX_STAGES]; // a stage is full; it has been read
        float    squares[2][MMV_STREAM_THREADS/WARP_SIZE];
    } fixed;

    __shared__ mmv_stream_choice choice;

    constexpr bool routes = experts == MMV_STREAM_EXPERTS_IN;
    constexpr int  LOADS  = routes ? 4 : NT == 1 ? 8 : NT == 2 ? 12 : 16; // of the input that the registers can hold

    // a launch that routes lets the next one start only when the logits are there
    if (!routes) {
        ggml_cuda_pdl_lc();
    }

    int index = 0;
#pragma unroll
    for (int i = 0; i < MMV_STREAM_MAX_JOBS - 1; ++i) {
        index += (int) blockIdx.x >= a.block_ends[i];
    }
    const mmv_stream_job    & job    = a.jobs[index];
    const mmv_stream_layout & layout = a.layouts[index];

    const bool experts_in  = routes && job.kind == experts;
    const bool experts_out = experts == MMV_STREAM_EXPERTS_OUT && job.kind == experts;
    const bool glu         = (experts_in && !(general && job.unary)) || job.kind == MMV_STREAM_GLU;
    const int  first_token = NT == 1 ? blockIdx.y : 0;

    const uint32_t block = blockIdx.x - (index > 0 ? a.block_ends[index - 1] : 0);
    const int      slot  = routes ? fastdiv(block, layout.parts) : 0; // of the expert
    const int      part  = block - slot*layout.parts.z;
    const int      row0  = part*layout.part_rows + min(part, layout.long_parts);
    const int      nrows = layout.part_rows + (part < layout.long_parts);

    const uint2 run     = fast_div_modulo(threadIdx.x, layout.lanes);
    const uint2 place   = fast_div_modulo(run.x, layout.segments);
    const int   lane    = run.y;
    const int   spare   = bulk && layout.spare_warp ? int(threadIdx.x) - (MMV_STREAM_THREADS - WARP_SIZE) : -1;
    const int   segment = spare >= 0 && spare < (int) layout.segments.z ? spare : int(place.y);
    const int   row     = place.x; // in a stage
    const bool  active  = row < layout.rows;
    const bool  copies  = !bulk ? active : layout.spare_warp ? spare == segment : row + lane == 0;

    const uint32_t front    = __cvta_generic_to_shared(mmv_stream_shared) + (general ? a.front_offset : 0);
    const uint32_t barriers = ggml_cuda_pin<uint32_t>(__cvta_generic_to_shared(fixed.barriers));
    const uint32_t emptied  = barriers + sizeof(fixed.barriers[0]);
    const uint32_t squares  = barriers + sizeof(fixed.barriers);
    const uint32_t ring     = ggml_cuda_pin(front + a.ring_end - layout.stage_size + segment*layout.pitch);

    if ((int) threadIdx.x < layout.n_stages) {
        const int n_active = layout.segments.z*layout.rows*layout.lanes.z;

        mmv_stream_barrier_init(barriers + 8*threadIdx.x, bulk ? layout.segments.z : n_active);
        mmv_stream_barrier_init(emptied  + 8*threadIdx.x, (n_active + WARP_SIZE - 1)/WARP_SIZE);
    }
    if (experts_out && threadIdx.x < WARP_SIZE) {
        mmv_stream_route<general>(a.routing, first_token, choice, true);
    }
    __syncthreads();

    // The rows that have not been asked for. Only a thread that copies has any.
    const char * unasked      = job.w[glu ? segment : 0] + size_t(row0)*layout.row_size;
    int          unasked_size = ggml_cuda_pin(copies ? nrows*layout.row_size : 0);

    if (experts_out) {
        unasked += choice.expert[segment]*job.expert_stride;
    }

    // Copies start at an aligned address, so the rows of a stage start a little way into it.
    const auto request = [&](const int stage) {
        if (unasked_size > 0) {
            const int skew  = uintptr_t(unasked) % MMV_STREAM_ALIGN;
            const int bytes = GGML_PAD(skew + min(layout.step, unasked_size), 16);
            if constexpr (bulk) {
                mmv_stream_copy_bulk(ring - stage*layout.stage_size, unasked - skew, bytes, barriers + 8*stage);
            } else {
                mmv_stream_copy_share(ring - stage*layout.stage_size, unasked - skew, bytes, barriers + 8*stage,
                    row*layout.lanes.z + lane, layout.rows*layout.lanes.z);
            }
            unasked_size -= layout.step;
        }
        unasked += layout.step;
    };
    const auto fill = [&](const int begin, const int end) {
#pragma unroll 1
        for (int stage = begin; stage < end; ++stage) {
            request(stage);
        }
    };

    uint32_t skew = uintptr_t(unasked) % MMV_STREAM_ALIGN;

    // Without time to spare, the input is asked for ahead of most weights, or it would queue behind them.
    constexpr bool overlapped = bulk && NT == 1;

    // a quantized input leaves room enough on the cards with bulk copies
    constexpr bool crowded = !bulk || CHUNKS > 0;

    const int n_clear = crowded ? layout.n_clear : layout.n_stages;
    const int n_early = experts_in || !bulk ? 0 : overlapped ? n_clear : 1;
    fill(0, n_early);

    if (general && CHUNKS == 0 && layout.table_size > 0) {
        mmv_stream_copy_table(job.type);
    }

    // A thread beyond the end of the row repeats the first unit, times zero.
    const bool     inside = lane < a.input.ncols/64;
    const uint32_t unit   = inside ? lane : 0;
    const uint32_t chunk  = mmv_stream_staged::first_chunk(unit, layout.quarters);

    const mmv_stream_staged staged = {front, uint32_t(a.staged_cols)};

    uint32_t x_chunks[NT];
    uint32_t x_scales[NT];
#pragma unroll
    for (int t = 0; t < NT; ++t) {
        const uint32_t first = chunk + (experts_out ? segment : t > 0 && t < a.input.ntokens ? t : 0)*(uint32_t(a.input.ncols)/16);

        x_chunks[t] = ggml_cuda_pin(staged.chunk(first));
        x_scales[t] = ggml_cuda_pin(staged.scale(first));
    }
    const float x_factor = !inside ? 0.0f : experts_out ? choice.weight[segment] : 1.0f;

    mmv_half_input<CHUNKS ? CHUNKS : 1> floats(lane, active ? a.input.ncols : 0);

    const uint32_t weights = ggml_cuda_pin(ring + (active ? row*layout.row_size : 0) + (CHUNKS ? 16*floats.first : (unit >> layout.block_log)*layout.block_size));

    // where the thread leaves the sums of its group, and the first row of a stage for which it has none
    uint32_t  out  = ggml_cuda_pin(front + row*layout.sums_pitch + 4*((segment*layout.lanes.z + lane)*NT/MMV_STREAM_GROUP));
    const int keep = ggml_cuda_pin(active && threadIdx.x % (MMV_STREAM_GROUP/NT) == 0 ? row : INT_MAX);

    // A result is an item. The addends of a thread's first item are read early, so that the end does not wait for them.
    const int token   = first_token + threadIdx.x % NT;
    const int n_items = token < a.input.ntokens ? nrows*NT : 0;

    const auto addend = [&](const int i, const int item) {
        return job.add[i] && item < n_items ? job.add[i] + (experts_in ? 0 : token*job.add_stride[i]) + row0 + item/NT : nullptr;
    };
    const auto read = [&](const int i, const float * from) {
        return from ? __ldcg(from + (experts_in ? choice.expert[slot]*job.add_stride[i] : 0)) : 0.0f;
    };
    const auto expert_bias = [&](const int item) {
        float sum = 0.0f;
        if (experts_out && job.expert_bias && item < n_items) {
#pragma unroll 4
            for (int i = 0; i < a.routing.n_used; ++i) {
                sum += choice.weight[i]*job.expert_bias[choice.expert[i]*job.nrows + row0 + item];
            }
        }
        return sum;
    };

    const float * from0 = ggml_cuda_pin(addend(0, threadIdx.x));
    const float * from1 = ggml_cuda_pin(addend(1, threadIdx.x));

    float add0;
    float add1;
    float extra = expert_bias(threadIdx.x); // or the gate

    const auto wait = [&] {
        ggml_cuda_pdl_sync();
        if (routes) {
            ggml_cuda_pdl_lc();
        }
    };
    const auto asked = [&] {
        if (experts_in) {
            if (threadIdx.x < WARP_SIZE) {
                mmv_stream_route<general>(a.routing, first_token, choice, false);
            }
            __syncthreads();
            unasked += choice.expert[slot]*job.expert_stride;
            skew     = uintptr_t(unasked) % MMV_STREAM_ALIGN;
        }
        add0 = read(0, from0);
        add1 = read(1, from1);
        if (job.gate) {
            extra = __ldcg(job.gate + (n_items > 0 ? token : 0));
        }
        if (routes || !overlapped) {
            fill(n_early, n_clear);
        }
    };

    if (NT > 1 && a.quantized) {
        mmv_stream_stage_copy(staged, a.quantized, wait, asked);
    } else if (!a.input.gain) {
        mmv_stream_stage<NT, LOADS, 0, (CHUNKS > 0)>(staged, a.input, first_token*a.staged_cols, squares, wait, asked);
    } else if (!a.input.residual) {
        mmv_stream_stage<NT, LOADS, 1, (CHUNKS > 0)>(staged, a.input, first_token*a.staged_cols, squares, wait, asked);
    } else {
        mmv_stream_stage<NT, LOADS, 2, (CHUNKS > 0)>(staged, a.input, first_token*a.staged_cols, squares, wait, asked);
    }
    __syncthreads();

    // For threads that have their input in registers. dots() reads their weights of a stage, and arrives once it has.
    const auto stream = [&](const auto & dots) {
        __syncthreads();
        if (crowded && n_clear < layout.n_stages) {
            if (bulk) {
                mmv_stream_fence_bulk();
            }
            fill(n_clear, layout.n_stages);
        }

        int left   = nrows;
        int stage  = 0;
        int parity = 0;
#pragma unroll 1
        while (__any_sync(0xFFFFFFFF, keep < left)) {
            mmv_stream_barrier_wait(barriers + 8*stage, parity);

            float sums[NT];
            dots(sums, weights - stage*layout.stage_size + skew, emptied + 8*stage);

            mmv_stream_store_if(keep < left, out, __float_as_uint(mmv_stream_reduce<NT>(sums)));

            // only the threads that copy wait for the others, so the warps drift apart and hide each other's latency
            if (unasked_size > 0) {
                mmv_stream_barrier_wait(emptied + 8*stage, parity);
                if (bulk) {
                    mmv_stream_fence_bulk();
                }
                request(stage);
            }

            left -= layout.rows;
            out  += layout.rows*layout.sums_pitch;
            skew  = (skew + layout.step) % MMV_STREAM_ALIGN;
            if (++stage == layout.n_stages) {
                stage   = 0;
                parity ^= 1;
            }
        }
    };

    const auto multiply = [&](auto type) {
        using unit_type = decltype(type);

        mmv_stream_x x[NT];
#pragma unroll
        for (int t = 0; t < NT; ++t) {
            mmv_stream_get<unit_type>(x[t], x_chunks[t], x_scales[t], x_factor);
        }
        stream([&](float (&sums)[NT], const uint32_t from, const uint32_t barrier) {
            mmv_stream_w w;
            unit_type::load(w, mmv_stream_at<const char>(from), threadIdx.x % 4);
            mmv_stream_barrier_arrive(barrier);
#pragma unroll
            for (int t = 0; t < NT; ++t) {
                sums[t] = mmv_stream_dot<unit_type>(w, x[t]);
            }
        });
    };

    if constexpr (CHUNKS > 0) {
        floats.load(mmv_stream_at<const float4>(front) + (experts_out ? segment*a.input.ncols/4 : 0));
        stream([&](float (&sums)[NT], const uint32_t from, const uint32_t barrier) {
            const uint4 * w = mmv_stream_at<const uint4>(from);

            sums[0]  = job.type == GGML_TYPE_F16 ? floats.template dot<GGML_TYPE_F16>(w) : floats.template dot<GGML_TYPE_BF16>(w);
            sums[0] *= experts_out ? choice.weight[segment] : 1.0f;
            mmv_stream_barrier_arrive(barrier);
        });
    } else {
        switch (job.type) {
#define MMV_STREAM_CASE(type) case type: multiply(mmv_stream_unit<type>()); break;
            MMV_STREAM_TYPES(MMV_STREAM_CASE)
#undef MMV_STREAM_CASE
#define MMV_STREAM_CASE(type) case type: if constexpr (general) { multiply(mmv_stream_unit<type>()); } break;
            MMV_STREAM_SMALL_TYPES(MMV_STREAM_CASE)
#undef MMV_STREAM_CASE
            default: break;
        }
    }

    // only a spare warp has rows left to ask for
    if constexpr (bulk) {
#pragma unroll 1
        for (int stage = 0, parity = 0; unasked_size > 0; ) {
            mmv_stream_barrier_wait(emptied + 8*stage, parity);
            mmv_stream_fence_bulk();
            request(stage);
            if (++stage == layout.n_stages) {
                stage   = 0;
                parity ^= 1;
            }
        }
    }

    float factor = 1.0f;
    if (a.input.gain) {
        factor = a.input.scale*mmv_stream_rms_factor<NT>(squares, threadIdx.x % NT, a.input.ncols, a.input.eps);
    }
    if (job.gate) {
        factor /= 1.0f + expf(-extra);
        extra   = 0.0f;
    }

    float *  dst  = ggml_cuda_pin(job.dst + (slot + token*(experts_in ? a.routing.n_used : 1))*job.nrows + row0 + threadIdx.x/NT);
    uint32_t sums = ggml_cuda_pin(front + threadIdx.x/NT*layout.sums_pitch + 4*(threadIdx.x % NT));
    __syncthreads();

    for (int item = threadIdx.x; item < n_items; ) {
        // the halves of a row's groups are gate and up, if it has those
        const int n1 = layout.n_groups/2;
        const int n0 = layout.n_groups - n1;

        float total[2] = {};
#pragma unroll 1
        for (int i0 = 0; i0 < n0; i0 += 8) {
            const float * first = mmv_stream_at<const float>(sums) + i0*NT;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                total[0] += i < n0 - i0 ? first[i*NT]        : 0.0f;
                total[1] += i < n1 - i0 ? first[(n0 + i)*NT] : 0.0f;
            }
        }

        const float result = general && layout.general_result ?
            mmv_stream_result<true> (job, glu, experts_in ? choice.expert[slot] : 0, total[0]*factor, total[1]*factor, add0 + extra, add1) :
            mmv_stream_result<false>(job, glu, 0,                                    total[0]*factor, total[1]*factor, add0 + extra, add1);
        asm volatile("st.global.f32 [%0], %1;" :: "l"(dst), "f"(result) : "memory");

        item += MMV_STREAM_THREADS;
        if (item >= n_items) {
            break;
        }
        dst  += MMV_STREAM_THREADS/NT;
        sums += MMV_STREAM_THREADS/NT*layout.sums_pitch;
        add0  = read(0, addend(0, item));
        add1  = read(1, addend(1, item));
        extra = expert_bias(item);
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

const char * ggml_cuda_mmv_stream_method(const int device) {
    if (!ampere_mma_available(ggml_cuda_info().devices[device].cc)) {
        return nullptr;
    }
    return ggml_cuda_card_of(device).bulk ? "bulk copies" : "portable copies";
}

bool ggml_cuda_mmv_stream_supported(const int device, const mmv_stream_args & args) {
    mmv_stream_launch a = {};
    static_cast<mmv_stream_args &>(a) = args;

    return mmv_stream_lay_out(device, a);
}

static bool mmv_stream_needs_general(const mmv_stream_args & args) {
    return args.routing.sigmoid || args.routing.ids || std::any_of(args.jobs, args.jobs + args.n_jobs, [](const mmv_stream_job & job) {
#define MMV_STREAM_CASE(name) job.type == name ||
        return MMV_STREAM_SMALL_TYPES(MMV_STREAM_CASE) mmv_stream_has_general_result(job);
#undef MMV_STREAM_CASE
    });
}

template <bool bulk, bool general, int CHUNKS>
static auto mmv_stream_launcher_apart(const mmv_stream_launch & args) {
    for (int i = 0; i < args.n_jobs; ++i) {
        if (args.jobs[i].kind == MMV_STREAM_EXPERTS_IN) {
            return ggml_cuda_launch_early<mul_mat_vec_stream<1, bulk, general, MMV_STREAM_EXPERTS_IN, CHUNKS>, mmv_stream_launch>;
        }
        if (args.jobs[i].kind == MMV_STREAM_EXPERTS_OUT) {
            return ggml_cuda_launch_early<mul_mat_vec_stream<1, bulk, general, MMV_STREAM_EXPERTS_OUT, CHUNKS>, mmv_stream_launch>;
        }
    }
    return ggml_cuda_launch_early<mul_mat_vec_stream<1, bulk, general, MMV_STREAM_PLAIN, CHUNKS>, mmv_stream_launch>;
}

template <bool bulk, bool general>
static auto mmv_stream_launcher(const mmv_stream_launch & args) {
    if (args.chunks > MMV_HALF_CHUNKS) {
        return ggml_cuda_launch_early<mul_mat_vec_stream<1, bulk, true, MMV_STREAM_PLAIN, 2*MMV_HALF_CHUNKS>, mmv_stream_launch>;
    }
    if (args.chunks > 0) {
        return mmv_stream_launcher_apart<bulk, true, MMV_HALF_CHUNKS>(args);
    }
    if constexpr (bulk) {
        if (mmv_stream_block_tokens(args, bulk) == 2) {
            return ggml_cuda_launch_early<mul_mat_vec_stream<2, bulk, true>, mmv_stream_launch>;
        }
    }
    if (args.n_apart < args.input.ntokens) {
        return ggml_cuda_launch_early<mul_mat_vec_stream<MMV_STREAM_MAX_TOKENS, bulk, true>, mmv_stream_launch>;
    }
    return mmv_stream_launcher_apart<bulk, general, 0>(args);
}

void ggml_cuda_mmv_stream(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    mmv_stream_launch a = {};
    static_cast<mmv_stream_args &>(a) = args;

    const bool fits = mmv_stream_lay_out(ctx.device, a);
    GGML_ASSERT(fits);

    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);

    // for every block to read so many floats takes longer than a launch
    ggml_cuda_pool_alloc<char> quantized(ctx.pool());
    if (a.n_apart < args.input.ntokens && !args.input.gain && a.staged_cols > MMV_STREAM_WIDE_INPUT) {
        a.quantized = quantized.alloc(mmv_stream_staged::size(a.staged_cols));

        ggml_cuda_launch_early<mmv_stream_quantize_input>(ctx, (a.staged_cols/4 + 255)/256, 256, 0, overlap,
            mmv_stream_quantize_args{(const float4 *) args.input.x, quantized.get(), a.staged_cols});
    }

    const int n_blocks = a.block_ends[MMV_STREAM_MAX_JOBS - 1];

    // Two blocks of one launch on an SM would take twice as long, and pass their places on to two of a later launch.
    // The larger half rules that out for its own launch, and leaves just one place on each SM for the next.
    if (card.bulk && args.leads && n_blocks*a.n_apart <= card.nsm) {
        a.size = std::max(a.size, mmv_stream_larger_half(ctx.device));
    }

    const auto launch = !card.bulk                    ? mmv_stream_launcher<false, true>(a) :
                        mmv_stream_needs_general(args) ? mmv_stream_launcher<true,  true>(a) : mmv_stream_launcher<true, false>(a);
    launch(ctx, dim3(n_blocks, a.n_apart), MMV_STREAM_THREADS, a.size, overlap, a);
}

#else

const char * ggml_cuda_mmv_stream_method(int) {
    return nullptr;
}

bool ggml_cuda_mmv_stream_supported(int, const mmv_stream_args &) {
    return false;
}

void ggml_cuda_mmv_stream(ggml_backend_cuda_context &, const mmv_stream_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
