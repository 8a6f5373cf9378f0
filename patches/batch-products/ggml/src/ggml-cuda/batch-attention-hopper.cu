// Attention for a tile of queries, with tensor copies and wgmma. CMakeLists.txt compiles this file for sm_90a too.
//
//   shared memory   | queries | a ring of blocks: K0 K1 V0 K2 V1 ... | barriers |     each in panels of 64 values
//
// One warpgroup fills the ring. Two others have 64 queries each, and take turns: while the tensor cores work out one's
// next scores and last values, the other does its softmax. Lane 4 * g + q has the queries g and g + 8 of its warp.

#include "batch-attention-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-ptx.cuh"

constexpr int BATCH_WARPGROUP         = 4 * WARP_SIZE;
constexpr int BATCH_ATTENTION_THREADS = 3 * BATCH_WARPGROUP;

template <int D>
struct batch_attention_shape {
    static constexpr int keys        = batch_block_keys(D);
    static constexpr int panel_bytes = 128 * keys;
    static constexpr int block_bytes = D / 64 * panel_bytes;
    static constexpr int query_panel = 128 * BATCH_TILE_QUERIES;
    static constexpr int ring_at     = D / 64 * query_panel;
    static constexpr int slots       = D == 256 ? 5 : 6;
    static constexpr int barriers_at = ring_at + slots * block_bytes;
    static constexpr int bytes       = barriers_at + 16 * slots;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Scores are taken from a reference that moves only once they pass it by this much.
constexpr float BATCH_SCORE_SLACK = 6.0f;

template <int D>
struct batch_attention_ring {
    using shape = batch_attention_shape<D>;

    uint32_t shared;
    int      slot   = 0;
    int      parity = 0;

    __device__ uint32_t block() const { return shared + shape::ring_at + slot * shape::block_bytes; }

    __device__ uint32_t full() const { return shared + shape::barriers_at + 16 * slot; }

    __device__ uint32_t vacant() const { return full() + 8; }

    // Waits for a slot, returns it and moves on.
    __device__ batch_attention_ring take() {
        batch_barrier_wait(full(), parity);

        const batch_attention_ring taken = *this;
        if (++slot == shape::slots) {
            slot = 0;
            parity ^= 1;
        }
        return taken;
    }

    // For one thread.
    __device__ void copy(const batch_cache & cache, const int row, const int head, const int sequence) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "n"(shape::block_bytes)
                     : "memory");
#pragma unroll
        for (int panel = 0; panel < D / 64; ++panel) {
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, { %2, %3, %4, %5 }], [%6];" ::"r"(block() + panel * shape::panel_bytes),
                         "l"(&cache.map), "r"(64 * panel), "r"(row), "r"(head), "r"(sequence), "r"(full())
                         : "memory");
        }
    }

    // For a warp, in which lane l has the rows of the keys l, l + 32 and so on. A missing key becomes zeros.
    __device__ void gather(const batch_cache & cache, const int (&rows)[shape::keys / WARP_SIZE],
                           const int           head) const {
        constexpr int pieces = D / 8;

        const unsigned     lane  = threadIdx.x % WARP_SIZE;
        const unsigned     piece = lane % pieces;
        const char * const from  = cache.data + head * cache.head_bytes + 16 * piece;
        const uint32_t     to    = block() + piece / 8 * shape::panel_bytes;
#pragma unroll
        for (int i = 0; i < shape::keys / WARP_SIZE; ++i) {
#pragma unroll 4
            for (int done = 0; done < WARP_SIZE; done += WARP_SIZE / pieces) {
                const unsigned key = done + lane / pieces;
                const int      row = __shfl_sync(0xFFFFFFFF, rows[i], key);

                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                                 to + batch_input_offset(WARP_SIZE * i + key, piece % 8)),
                             "l"(from + unsigned(max(row, 0)) * cache.row_bytes), "r"(row < 0 ? 0 : 16)
                             : "memory");
            }
        }
        asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
        batch_barrier_arrive(full());
    }
};

static __device__ __forceinline__ uint32_t batch_pack_halves(const float low, const float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// What a CUDA block does.
struct batch_attention_job {
    int         tile;
    int         kv_head;
    int         split;
    const int * entries;
    int         count;

    // the last tiles see the most, so they go first
    __device__ explicit batch_attention_job(const batch_attention_args & args) :
        tile(args.mask.tiles - 1 - blockIdx.x), kv_head(blockIdx.y / args.splits), split(blockIdx.y % args.splits) {
        const int * list   = args.mask.list(blockIdx.z % args.mask.sequences, tile);
        const int   listed = __shfl_sync(0xFFFFFFFF, list[0], 0);
        const int   first  = listed * split / args.splits;

        entries = list + 1 + first;
        count   = listed * (split + 1) / args.splits - first;
    }

    // The token and the head of a query of the tile.
    __device__ int2 query(const batch_attention_args & args, const int in_tile) const {
        const unsigned number = tile * BATCH_TILE_QUERIES + in_tile;
        const unsigned token  = number / args.mask.sharing;
        return make_int2(token, (kv_head - token) * args.mask.sharing + number);
    }
};

// The four warps take turns, so that one may wait for its rows while the others go on. With more slots than warps, none
// is ever two rounds ahead of a barrier.
template <int D>
static __device__ __forceinline__ void batch_fill_ring(const batch_attention_args & args,
                                                       const batch_attention_job & job, const uint32_t shared) {
    using shape = batch_attention_shape<D>;

    constexpr int warps = BATCH_WARPGROUP / WARP_SIZE;
    static_assert(shape::slots >= warps);

    const int lane = threadIdx.x % WARP_SIZE;
    const int last = 2 * job.count - 1;
#pragma unroll 1
    for (int n = __shfl_sync(0xFFFFFFFF, threadIdx.x / WARP_SIZE % warps, 0); n <= last; n += warps) {
        const bool is_v  = n == last || (n > 0 && n % 2 == 0);
        const int  first = (job.entries[is_v ? (n - 1) / 2 : (n + 1) / 2] >> 1) * shape::keys;

        int rows[shape::keys / WARP_SIZE];
#pragma unroll
        for (int i = 0; i < shape::keys / WARP_SIZE; ++i) {
            const int key = first + WARP_SIZE * i + lane;
            rows[i]       = args.key_rows ? args.key_rows[blockIdx.z * args.key_rows_stride + key] : key;
        }
        const int row = __shfl_sync(0xFFFFFFFF, rows[0], 0);

        bool adjacent = row >= 0;
#pragma unroll
        for (int i = 0; i < shape::keys / WARP_SIZE; ++i) {
            adjacent &= rows[i] == row + WARP_SIZE * i + lane;
        }

        const batch_attention_ring<D> ring{ shared, n % shape::slots };
        batch_barrier_wait(ring.vacant(), (n / shape::slots + 1) % 2);
        if (!__all_sync(0xFFFFFFFF, adjacent)) {
            ring.gather(args.caches[is_v], rows, job.kv_head);
        } else if (lane == 0) {
            ring.copy(args.caches[is_v], row, job.kv_head, args.key_rows ? 0 : blockIdx.z);
        }
        __syncwarp();
    }
}

template <int D>
struct batch_attention_warpgroup {
    using shape = batch_attention_shape<D>;

    static constexpr int keys = shape::keys;

    const batch_attention_args & args;
    const batch_attention_job &  job;
    const uint32_t               shared;
    const int                    group;

    float    values[D / 2]     = {};
    float    scores[keys / 2]  = {};
    uint32_t weights[keys / 4] = {};  // the scores after the softmax, in pairs of halves
    float    reference[2]      = { -1e30f, -1e30f };
    float    total[2]          = {};
    float    shrink[2]         = {};  // what the values are still to be multiplied by

    __device__ int my_query(const int half) const {
        return 64 * group + threadIdx.x % BATCH_WARPGROUP / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE / 4 + 8 * half;
    }

    __device__ __forceinline__ void stage_queries() const {
        constexpr int pieces = D / 8;

        const int piece = threadIdx.x % pieces;

        float4 x[D / 16][2];
#pragma unroll
        for (int i = 0; i < D / 16; ++i) {
            const int2 at =
                job.query(args, 64 * group + (threadIdx.x % BATCH_WARPGROUP + i * BATCH_WARPGROUP) / pieces);
            const float * from = args.q + min(at.x, args.mask.tokens - 1) * args.q_strides[0] +
                                 at.y * args.q_strides[1] + blockIdx.z * args.q_strides[2] + 8 * piece;

            x[i][0] = *(const float4 *) from;
            x[i][1] = *(const float4 *) (from + 4);
        }
#pragma unroll
        for (int i = 0; i < D / 16; ++i) {
            const int   in_tile = 64 * group + (threadIdx.x % BATCH_WARPGROUP + i * BATCH_WARPGROUP) / pieces;
            const float s       = args.scale;

            asm volatile("st.shared.v4.b32 [%0], { %1, %2, %3, %4 };" ::"r"(shared + piece / 8 * shape::query_panel +
                                                                            batch_input_offset(in_tile, piece % 8)),
                         "r"(batch_pack_halves(s * x[i][0].x, s * x[i][0].y)),
                         "r"(batch_pack_halves(s * x[i][0].z, s * x[i][0].w)),
                         "r"(batch_pack_halves(s * x[i][1].x, s * x[i][1].y)),
                         "r"(batch_pack_halves(s * x[i][1].z, s * x[i][1].w))
                         : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta; bar.sync %0, %1;" ::"r"(3 + group), "n"(BATCH_WARPGROUP)
                     : "memory");
    }

    __device__ __forceinline__ void wait_for_turn() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * BATCH_WARPGROUP) : "memory");
    }

    __device__ __forceinline__ void pass_turn() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * BATCH_WARPGROUP) : "memory");
    }

    template <int adds>
    static __device__ __forceinline__ void score_step(float * sums, const uint64_t q, const uint64_t k) {
        if constexpr (keys == 64) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" BATCH_NAMES_32
                         "}, %32, %33, %34, 1, 1, 0, 0;"
                         : BATCH_SUMS_32(0)
                         : "l"(q), "l"(k), "n"(adds));
        } else {
            asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" BATCH_NAMES_64
                         "}, %64, %65, %66, 1, 1, 0, 0;"
                         : BATCH_SUMS_64(0)
                         : "l"(q), "l"(k), "n"(adds));
        }
    }

    static __device__ __forceinline__ void value_step(float * sums, const uint32_t * w, const uint64_t v) {
        if constexpr (D == 64) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" BATCH_NAMES_32
                         "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                         : BATCH_SUMS_32(0)
                         : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(v));
        } else {
            asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" BATCH_NAMES_64
                         "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                         : BATCH_SUMS_64(0)
                         : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(v));
        }
    }

    __device__ __forceinline__ void start_scores(const uint32_t block) {
        const uint64_t q = batch_describe_rows(shared + 64 * 128 * group);
        const uint64_t k = batch_describe_rows(block);

        batch_hold(scores);
        asm volatile("wgmma.fence.sync.aligned;");
        score_step<0>(scores, q, k);
#pragma unroll
        for (int step = 1; step < D / 16; ++step) {
            score_step<1>(scores, q + step / 4 * shape::query_panel / 16 + step % 4 * 2,
                          k + step / 4 * shape::panel_bytes / 16 + step % 4 * 2);
        }
        asm volatile("wgmma.commit_group.sync.aligned;");
    }

    __device__ __forceinline__ void start_values(const uint32_t block) {
        const uint64_t v = batch_describe_rows(block, shape::panel_bytes);

        asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
        for (int step = 0; step < keys / 16; ++step) {
#pragma unroll
            for (int panel = 0; panel < D / 64; panel += 2) {
                value_step(values + 32 * panel, weights + 4 * step, v + (panel * shape::panel_bytes / 16 + 128 * step));
            }
        }
        asm volatile("wgmma.commit_group.sync.aligned;");
    }

    // Waits until only so many of those are unfinished, and gives up the block that the other one read.
    template <int unfinished, int n>
    static __device__ __forceinline__ void finish(float (&sums)[n], const batch_attention_ring<D> & read) {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(unfinished) : "memory");
        batch_hold(sums);
        batch_barrier_arrive(read.vacant());
    }

    __device__ __forceinline__ void add_mask(const int block) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const batch_mask & mask = args.mask;

            const int     token = min(job.query(args, my_query(half)).x, mask.tokens - 1);
            const half2 * row   = (const half2 *) (mask.values + blockIdx.z % mask.sequences * mask.sequence_stride +
                                                 token * mask.token_stride + block * keys);
#pragma unroll
            for (int j = 0; j < keys / 8; ++j) {
                const float2 pair = __half22float2(row[4 * j + threadIdx.x % 4]);
                scores[4 * j + 2 * half] += BATCH_LOG2_E * pair.x;
                scores[4 * j + 2 * half + 1] += BATCH_LOG2_E * pair.y;
            }
        }
    }

    __device__ __forceinline__ void softmax(const int entry) {
        if (args.cap != 0.0f) {
#pragma unroll
            for (int i = 0; i < keys / 2; ++i) {
                scores[i] = args.cap * tanhf(scores[i]);
            }
        }
        if (entry & 1) {
            add_mask(entry >> 1);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float * const mine = scores + 2 * half;

            float2 most = make_float2(mine[0], mine[1]);
#pragma unroll
            for (int j = 1; j < keys / 8; ++j) {
                most = make_float2(fmaxf(most.x, mine[4 * j]), fmaxf(most.y, mine[4 * j + 1]));
            }
            const float highest = warp_reduce_max<4>(fmaxf(most.x, most.y));
            const bool  moves   = highest > reference[half] + BATCH_SCORE_SLACK;

            shrink[half]    = moves ? exp2f(reference[half] - highest) : 1.0f;
            reference[half] = moves ? highest : reference[half];

            float2 sum = make_float2(total[half] * shrink[half], 0.0f);
#pragma unroll
            for (int j = 0; j < keys / 8; ++j) {
                sum.x += mine[4 * j]     = exp2f(mine[4 * j] - reference[half]);
                sum.y += mine[4 * j + 1] = exp2f(mine[4 * j + 1] - reference[half]);
            }
            total[half] = sum.x + sum.y;
        }
        batch_hold(scores);
    }

    // While the tensor cores have nothing of this warpgroup's.
    __device__ __forceinline__ void settle() {
#pragma unroll
        for (int i = 0; i < keys / 4; ++i) {
            weights[i] = batch_pack_halves(scores[2 * i], scores[2 * i + 1]);
        }
        if (__any_sync(0xFFFFFFFF, shrink[0] != 1.0f || shrink[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < D / 2; ++i) {
                values[i] *= shrink[i / 2 % 2];
            }
        }
        batch_hold(weights);
        batch_hold(values);
    }

    __device__ __forceinline__ void attend() {
        batch_attention_ring<D> ring{ shared };

        const int first = job.entries[0];
        stage_queries();

        const auto first_k = ring.take();
        start_scores(first_k.block());
        finish<0>(scores, first_k);
        softmax(__shfl_sync(0xFFFFFFFF, first, 0));
        settle();

        if (group == 1) {
            pass_turn();
        }
        auto next = ring.take();
#pragma unroll 1
        for (int i = 1; i < job.count; ++i) {
            const int entry = job.entries[i];

            wait_for_turn();
            start_scores(next.block());
            const auto v = ring.take();
            start_values(v.block());
            pass_turn();

            finish<1>(scores, next);
            softmax(__shfl_sync(0xFFFFFFFF, entry, 0));
            next = ring.take();  // its loop keeps the assembler from moving the next wait above the softmax
            finish<0>(values, v);
            settle();
        }
        if (group == 0) {
            wait_for_turn();
        }
        start_values(next.block());
        finish<0>(values, next);
    }

    __device__ __forceinline__ void store() const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int2 at = job.query(args, my_query(half));

            const float sink = args.sinks && job.split == 0 ? BATCH_LOG2_E * args.sinks[at.y] : -INFINITY;
            const float top  = fmaxf(reference[half], sink);
            const float kept = exp2f(reference[half] - top);
            const float sum  = kept * warp_reduce_sum<4>(total[half]) + exp2f(sink - top);

            const float factor = sum > 0.0f ? kept / sum : 0.0f;
            if (at.x >= args.mask.tokens) {
                continue;
            }
            const size_t row =
                size_t(job.split) * args.rows + (blockIdx.z * args.mask.tokens + at.x) * args.heads + at.y;
            const size_t first = row * (D / 2) + threadIdx.x % 4;

            const float * mine = values + 2 * half;
            if (args.splits == 1) {
#pragma unroll
                for (int j = 0; j < D / 8; ++j) {
                    ((float2 *) args.dst)[first + 4 * j] = make_float2(factor * mine[4 * j], factor * mine[4 * j + 1]);
                }
                continue;
            }
#pragma unroll
            for (int j = 0; j < D / 8; ++j) {
                ((uint32_t *) args.parts)[first + 4 * j] =
                    batch_pack_halves(factor * mine[4 * j], factor * mine[4 * j + 1]);
            }
            if (threadIdx.x % 4 == 0) {
                args.weights[row] = top + log2f(sum);
            }
        }
    }
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <int D>
static __global__ void __launch_bounds__(BATCH_ATTENTION_THREADS, 1)
    batch_attention_tile(const GGML_CUDA_GRID_CONSTANT batch_attention_args args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char batch_shared[];

    const uint32_t shared = __cvta_generic_to_shared(batch_shared);
    const int      group  = __shfl_sync(0xFFFFFFFF, threadIdx.x / BATCH_WARPGROUP, 0);

    ggml_cuda_pdl_lc();
    if (threadIdx.x < batch_attention_shape<D>::slots) {
        const batch_attention_ring<D> mine{ shared, int(threadIdx.x) };
        batch_barrier_init(mine.full(), 1);
        batch_barrier_init(mine.vacant(), 2 * BATCH_WARPGROUP / WARP_SIZE);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    ggml_cuda_pdl_sync();

    const batch_attention_job job(args);

    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        batch_fill_ring<D>(args, job, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");

        batch_attention_warpgroup<D> warpgroup{ args, job, shared, group };
        if (job.count > 0) {
            warpgroup.attend();
        }
        warpgroup.store();
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // __CUDA_ARCH_FEAT_SM90_ALL
}

template <int D>
static void batch_launch_tiles(ggml_backend_cuda_context & ctx, const batch_attention_args & args,
                               const int sequences) {
    const dim3 blocks(args.mask.tiles, args.heads / args.mask.sharing * args.splits, sequences);
    ggml_cuda_launch_early<batch_attention_tile<D>>(ctx, blocks, BATCH_ATTENTION_THREADS,
                                                    batch_attention_shape<D>::bytes, true, args);
}

void batch_launch_attention(ggml_backend_cuda_context & ctx, const batch_attention_args & args, const int head_size,
                            const int sequences) {
    const auto launch = head_size == 64  ? batch_launch_tiles<64> :
                        head_size == 128 ? batch_launch_tiles<128> :
                                           batch_launch_tiles<256>;
    launch(ctx, args, sequences);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
