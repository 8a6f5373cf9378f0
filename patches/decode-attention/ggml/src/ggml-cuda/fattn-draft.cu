#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-draft.cuh"

// The queries of a K/V head are its Q heads for every token, token after token. A block takes up to 32 of them through
// a part of the sequence's columns, and a second launch combines the parts. The cache is the A operand of m16n8k16 and
// the queries are B, so they come in runs of 8. A step is four tiles:
//
//      K: 4 x 16 columns    queries          V: 4 x 64 dimensions    queries
//      [ warp 0 ]           [   ]            [ warp 0 ]              [   ]
//      [ warp 1 ]  x  Q  =  [ P ]            [ warp 1 ]   x   P   =  [ O ]
//      [ warp 2 ]           [   ]            [ warp 2 ]              [   ]
//      [ warp 3 ]           [   ]            [ warp 3 ]              [   ]
//
// With smaller heads, warps that have the same dimensions of V divide the tiles, and their sums are added at the end.
// With g = lane/4 and t = lane%4, a thread has the queries 2t and 2t + 1 of each run, in P for the columns g and g + 8,
// and in O for the dimensions 8g to 8g + 7. The next K arrives during the work on V, and the next V during that on K.

static constexpr int FATTN_DRAFT_NWARPS = 4;
static constexpr int FATTN_DRAFT_STEP   = FATTN_DRAFT_NWARPS * FATTN_DECODE_TILE;  // columns
static constexpr int FATTN_DRAFT_PART   = FATTN_DRAFT_NWARPS * 64;                 // floats for a query
static constexpr int FATTN_DRAFT_RUNS   = 4;                                       // of a block, at most
static constexpr int FATTN_DRAFT_BLOCKS = 3;                                       // of an SM, at most
static constexpr int FATTN_DRAFT_TEAMS  = 8;                                       // that combine a head, at most

struct fattn_draft_args : fattn_decode_args {
    uint3 gqa;  // gqa_ratio, for fastdiv

    int n_seqs;
    int n_queries;      // of a K/V head
    int block_queries;  // a multiple of 8
    int head_blocks;    // for the queries of a K/V head
    int n_groups;       // the same for all the K/V heads
    int head_size;
};

// A block's shared memory. Its tiles of K and of V follow.
template <int D, int RUNS>
struct __align__(16) fattn_draft_shared {
    half Q[8 * RUNS][D + 32];
    half P[8 * RUNS][FATTN_DRAFT_STEP + 16];  // columns c and c + 8 of a tile lie side by side
    half zeros[D];                            // the V of a tile that no token sees

    half bias[FATTN_DRAFT_NWARPS][FATTN_DRAFT_MAX_TOKENS][FATTN_DECODE_TILE];  // in the order of P

    float exchange[8 * RUNS][FATTN_DRAFT_NWARPS];
    int   V_rows[FATTN_DRAFT_STEP];  // bytes from the start of this struct
};

#ifdef AMPERE_MMA_AVAILABLE

struct fattn_draft_share {
    int seq;  // negative if there is none
    int first_slot;
    int n_parts;
    int tile_begin;
    int tile_end;
};

// The slots are divided among the sequences by their lengths. Every warp finds the first sequence that is_mine, given
// its number and the end of its slots.
template <typename F>
static __device__ __forceinline__ fattn_draft_share fattn_draft_find_share(const fattn_draft_args & a,
                                                                           const F &                is_mine) {
    const int lane = threadIdx.x % WARP_SIZE;

    const auto tiles_of = [&](const int seq) {
        int2 all = make_int2(INT_MAX, 0);
#pragma unroll
        for (int i = 0; i < FATTN_DRAFT_MAX_TOKENS; ++i) {
            const bool exists = seq < a.n_seqs && i < a.scan.n_queries;
            const int2 tiles  = exists ? __ldcg(a.scan.tiles + seq * a.scan.n_queries + i) : make_int2(0, 0);

            all = tiles.y > 0 ? make_int2(min(all.x, tiles.x), max(all.y, tiles.y)) : all;
        }
        return make_int2(min(all.x, all.y), all.y);
    };
    const auto steps_in = [](const int2 tiles) {
        return (tiles.y - tiles.x + FATTN_DRAFT_NWARPS - 1) / FATTN_DRAFT_NWARPS;
    };

    int2 tiles = tiles_of(lane);
    int  total = steps_in(tiles);
    for (int seq = lane + WARP_SIZE; seq < a.n_seqs; seq += WARP_SIZE) {
        total += steps_in(tiles_of(seq));
    }
    const int per_part = max(1, (__reduce_add_sync(0xFFFFFFFF, total) + a.n_slots - 1) / a.n_slots);

    for (int s0 = 0, taken = 0; s0 < a.n_seqs; s0 += WARP_SIZE, tiles = tiles_of(s0 + lane)) {
        const int n_parts = s0 + lane < a.n_seqs ? max(1, (steps_in(tiles) + per_part - 1) / per_part) : 0;
        const int end     = taken + warp_prefix_inclusive_sum(n_parts);

        if (const uint32_t found = __ballot_sync(0xFFFFFFFF, is_mine(s0 + lane, end))) {
            const auto pick = [&](const int value) { return __shfl_sync(0xFFFFFFFF, value, __ffs(found) - 1); };
            return { pick(s0 + lane), pick(end - n_parts), pick(n_parts), pick(tiles.x), pick(tiles.y) };
        }
        taken = __shfl_sync(0xFFFFFFFF, end, WARP_SIZE - 1);
    }
    return { -1, 0, 0, 0, 0 };
}

// c += a*b
static __device__ __forceinline__ void fattn_draft_mma(float4 & c, const uint4 a, const uint32_t b0,
                                                       const uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// What the mask says of a tile. A lane has one column, for every other token.
struct fattn_draft_columns {
    static constexpr uint16_t HIDDEN = 0xFC00;  // -INF

    uint16_t bias[FATTN_DRAFT_MAX_TOKENS / 2];
    int      row;

    __device__ __forceinline__ void fetch(const fattn_draft_args & a, const fattn_draft_share & share,
                                          const char * mask, const int tile) {
        const int  column = tile * FATTN_DECODE_TILE + threadIdx.x % FATTN_DECODE_TILE;
        const bool inside = tile < share.tile_end && column < a.scan.n_kv;
#pragma unroll
        for (int j = 0; j < FATTN_DRAFT_MAX_TOKENS / 2; ++j) {
            const int token = 2 * j + threadIdx.x / FATTN_DECODE_TILE;

            bias[j] = inside && token < a.scan.n_queries ?
                          __ldcg((const uint16_t *) (mask + token * a.scan.nb31) + column) :
                          HIDDEN;
        }
        row = inside && a.rows ? __ldcg(a.rows + int64_t(share.seq) * a.scan.n_kv + column) : column;
    }

    // The row to read for the lane's column, or -1 if no token sees the tile. A column that none sees may be padding or
    // hold anything, so it gets the row of another.
    __device__ __forceinline__ int row_to_read() const {
        bool visible = false;
#pragma unroll
        for (int j = 0; j < FATTN_DRAFT_MAX_TOKENS / 2; ++j) {
            visible |= bias[j] != HIDDEN;
        }
        const uint32_t lanes = __ballot_sync(0xFFFFFFFF, visible);
        const bool     seen  = lanes & (0x10001u << (threadIdx.x % FATTN_DECODE_TILE));
        const int      found = __shfl_sync(0xFFFFFFFF, row, seen ? threadIdx.x : __ffs(lanes) - 1);

        return lanes ? found : -1;
    }
};

template <int D, int RUNS>
struct fattn_draft_warp {
    static constexpr int TILE = FATTN_DECODE_TILE;

    // A query's weights are relative to a maximum that may lag by this much, so that it seldom has to be raised.
    static constexpr float SLACK = 4.0f;

    const fattn_draft_args &      a;
    fattn_draft_shared<D, RUNS> & shared;

    const int g = threadIdx.x / 4;
    const int t = threadIdx.x % 4;

    fattn_decode_cache cache;
    fattn_decode_rows  K;
    fattn_decode_rows  V;

    int row;  // of the tile that is on its way

    int    tokens[RUNS][2];
    float  top[RUNS][2];
    float  total[RUNS][2];  // of the thread's own columns
    float4 KQ[RUNS];
    float4 O[RUNS][4];

    __device__ __forceinline__ fattn_draft_warp(const fattn_draft_args & a, fattn_draft_shared<D, RUNS> & shared,
                                                const int seq, const int head_kv, const int first_query) :
        a(a), shared(shared) {
        cache = { a.K + seq * a.nb13 + head_kv * a.nb12, a.V + seq * a.nb23 + head_kv * a.nb22, a.nb11, a.nb21 };

        char * tiles = (char *) (&shared + 1);

        K = { a.format_k, tiles + threadIdx.y * TILE * a.format_k.pitch, 0 };
        V = { a.format_v, tiles + threadIdx.y * TILE * a.format_v.pitch + FATTN_DRAFT_STEP * a.format_k.pitch, 0 };
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            tokens[i / 2][i % 2] = fastdiv(min(first_query + 8 * (i / 2) + 2 * t + i % 2, a.n_queries - 1), a.gqa);
            top[i / 2][i % 2]    = -FLT_MAX / 2.0f;
            total[i / 2][i % 2]  = 0.0f;
        }
#pragma unroll
        for (int i = 0; i < 4 * RUNS; ++i) {
            O[i / 4][i % 4] = {};
        }
        for (int i = threadIdx.y * WARP_SIZE + threadIdx.x; i < D; i += FATTN_DRAFT_NWARPS * WARP_SIZE) {
            shared.zeros[i] = __float2half(0.0f);
        }
    }

    // A prefetch reads nothing, so it may come before the new tokens are stored.
    __device__ __forceinline__ void prefetch(const fattn_draft_columns & columns) const {
        const int  mine = columns.row_to_read();
        const bool is_v = threadIdx.x >= TILE;

        const char * from = is_v ? cache.V + mine * cache.nb_v : cache.K + mine * cache.nb_k;
        for (int i = 0; mine >= 0 && i < (is_v ? V : K).format.size; i += 128) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(from + i));
        }
    }

    __device__ __forceinline__ void load_q(const int seq, const int head_kv, const int first_query) const {
#pragma unroll
        for (int i0 = 0; i0 < 8 * RUNS * D / 4; i0 += FATTN_DRAFT_NWARPS * WARP_SIZE) {
            const int item  = i0 + threadIdx.y * WARP_SIZE + threadIdx.x;
            const int query = min(first_query + item / (D / 4), a.n_queries - 1);
            const int token = fastdiv(query, a.gqa);
            const int head  = (head_kv - token) * a.gqa_ratio + query;

            const float4 q =
                __ldcg((const float4 *) (a.Q + seq * a.nb03 + token * a.nb01 + head * a.nb02) + item % (D / 4));

            ((uint2 *) shared.Q[item / (D / 4)])[item % (D / 4)] =
                make_uint2(fattn_decode_bits(__floats2half2_rn(q.x * a.scale, q.y * a.scale)),
                           fattn_decode_bits(__floats2half2_rn(q.z * a.scale, q.w * a.scale)));
        }
    }

    // Each of these two commits one group of copies.
    __device__ __forceinline__ void load_k(const fattn_draft_columns & columns) {
        row = columns.row_to_read();
        __syncwarp();
#pragma unroll
        for (int j = 0; j < FATTN_DRAFT_MAX_TOKENS / 2; ++j) {
            shared.bias[threadIdx.y][2 * j + threadIdx.x / TILE][threadIdx.x % 8 * 2 + threadIdx.x / 8 % 2] =
                __ushort_as_half(columns.bias[j]);
        }
        if (row >= 0) {
            K.load<D>(cache.K, cache.nb_k, row);
        } else {
            asm volatile("cp.async.commit_group;" ::: "memory");
        }
    }

    __device__ __forceinline__ void load_v() {
        const char * mine = (const char *) shared.zeros;
        if (row >= 0) {
            V.load<D>(cache.V, cache.nb_v, row);
            mine = V.memory + V.start;
        } else {
            asm volatile("cp.async.commit_group;" ::: "memory");
        }
        if (threadIdx.x < TILE) {
            shared.V_rows[threadIdx.y * TILE + threadIdx.x] = mine - (const char *) &shared;
        }
    }

    __device__ __forceinline__ void compute_kq() {
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
            KQ[n] = {};
        }
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        __syncwarp();

        if (row >= 0) {
            const char * rows[2] = { K.column(g), K.column(g + 8) };

            K.with_type([&](auto type) {
#pragma unroll
                for (int i = 0; i < D / 32; ++i) {
                    const uint4 k0 = fattn_decode_convert<decltype(type)::value>(rows[0], 4 * i + t);
                    const uint4 k1 = fattn_decode_convert<decltype(type)::value>(rows[1], 4 * i + t);
#pragma unroll
                    for (int n = 0; n < RUNS; ++n) {
                        const uint4 q = ((const uint4 *) shared.Q[8 * n + g])[4 * i + t];

                        fattn_draft_mma(KQ[n], make_uint4(k0.x, k1.x, k0.y, k1.y), q.x, q.y);
                        fattn_draft_mma(KQ[n], make_uint4(k0.z, k1.z, k0.w, k1.w), q.z, q.w);
                    }
                }
            });
        }

        if (a.logit_softcap != 0.0f) {
            const auto soften = [&](const float x) { return a.logit_softcap * tanhf(x); };
#pragma unroll
            for (int n = 0; n < RUNS; ++n) {
                KQ[n] = make_float4(soften(KQ[n].x), soften(KQ[n].y), soften(KQ[n].z), soften(KQ[n].w));
            }
        }
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
            const float2 b0 = __half22float2(((const half2 *) shared.bias[threadIdx.y][tokens[n][0]])[g]);
            const float2 b1 = __half22float2(((const half2 *) shared.bias[threadIdx.y][tokens[n][1]])[g]);

            KQ[n] = make_float4(KQ[n].x + b0.x, KQ[n].y + b1.x, KQ[n].z + b0.y, KQ[n].w + b1.y);
        }
    }

    // the scores of query 2t + j of a run, for the thread's two columns
    __device__ __forceinline__ float2 scores(const int n, const int j) const {
        return j == 0 ? make_float2(KQ[n].x, KQ[n].z) : make_float2(KQ[n].y, KQ[n].w);
    }

    // Gives every thread the values that all the warps have for its queries, each reduced by op over the columns.
    template <typename Op>
    __device__ __forceinline__ void reduce(float (&values)[RUNS][2], const Op & op) const {
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            float value = values[i / 2][i % 2];
#pragma unroll
            for (int bit = 4; bit < WARP_SIZE; bit *= 2) {
                value = op(value, __shfl_xor_sync(0xFFFFFFFF, value, bit));
            }
            if (g == 0) {
                shared.exchange[8 * (i / 2) + 2 * t + i % 2][threadIdx.y] = value;
            }
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            const float4 v = *(const float4 *) shared.exchange[8 * (i / 2) + 2 * t + i % 2];

            values[i / 2][i % 2] = op(op(v.x, v.y), op(v.z, v.w));
        }
    }

    __device__ __forceinline__ void raise_tops() {
        float highest[RUNS][2];
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            const float2 s = scores(i / 2, i % 2);

            highest[i / 2][i % 2] = fmaxf(top[i / 2][i % 2], fmaxf(s.x, s.y));
        }
        reduce(highest, [](const float x, const float y) { return fmaxf(x, y); });
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
            float factor[2];
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                factor[j] = expf(top[n][j] - highest[n][j]);
                top[n][j] = highest[n][j];
                total[n][j] *= factor[j];
            }
#pragma unroll
            for (float4 & o : O[n]) {
                o = make_float4(o.x * factor[0], o.y * factor[1], o.z * factor[0], o.w * factor[1]);
            }
        }
    }

    // Ends in a barrier, after which P and V are there for all the warps.
    __device__ __forceinline__ void compute_p() {
        asm volatile("cp.async.wait_group 1;" ::: "memory");

        float sums[RUNS][2];
        while (true) {
            float highest = -INFINITY;
#pragma unroll
            for (int i = 0; i < 2 * RUNS; ++i) {
                const float2 s = scores(i / 2, i % 2);
                const float2 x = make_float2(s.x - top[i / 2][i % 2], s.y - top[i / 2][i % 2]);
                const float2 p = make_float2(expf(x.x), expf(x.y));

                highest            = fmaxf(highest, fmaxf(x.x, x.y));
                sums[i / 2][i % 2] = p.x + p.y;

                ((half2 *) shared.P[8 * (i / 2) + 2 * t + i % 2])[8 * threadIdx.y + g] = __floats2half2_rn(p.x, p.y);
            }
            if (!__syncthreads_or(highest > SLACK)) {
                break;
            }
            raise_tops();
        }
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            total[i / 2][i % 2] += sums[i / 2][i % 2];
        }
    }

    __device__ __forceinline__ void compute_o() {
        constexpr int SHARES = D / 64;  // of the dimensions, and the tiles of a warp

        V.with_type([&](auto type) {
#pragma unroll
            for (int i = 0; i < SHARES; ++i) {
                const int tile = threadIdx.y / SHARES * SHARES + i;

                uint4 v[4];
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    const char * from =
                        (const char *) &shared + shared.V_rows[tile * TILE + 2 * t + c / 2 + 8 * (c % 2)];

                    v[c] = fattn_decode_convert<decltype(type)::value>(from, threadIdx.y % SHARES * 8 + g);
                }
                uint2 p[RUNS];
#pragma unroll
                for (int n = 0; n < RUNS; ++n) {
                    p[n] = ((const uint2 *) shared.P[8 * n + g])[4 * tile + t];
                }
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const auto pair = [&](const int c, const int half) {
                        return __byte_perm((&v[c].x)[j], (&v[c + 1].x)[j], half ? 0x7632 : 0x5410);
                    };
                    const uint4 turned = make_uint4(pair(0, 0), pair(0, 1), pair(2, 0), pair(2, 1));
#pragma unroll
                    for (int n = 0; n < RUNS; ++n) {
                        fattn_draft_mma(O[n][j], turned, p[n].x, p[n].y);
                    }
                }
            }
        });
    }

    __device__ __forceinline__ void store_part(const int first_query) {
        reduce(total, [](const float x, const float y) { return x + y; });

        const int first = (blockIdx.y * gridDim.x + blockIdx.x) * 8 * RUNS;
#pragma unroll
        for (int i = 0; i < 2 * RUNS; ++i) {
            const int      query = 8 * (i / 2) + 2 * t + i % 2;
            const float4 * o     = O[i / 2];
            if (first_query + query >= a.n_queries) {
                continue;
            }

            float4 * part = (float4 *) (a.parts + size_t(first + query) * FATTN_DRAFT_PART) + 16 * threadIdx.y + 2 * g;
#pragma unroll
            for (int j = 0; j < 4; j += 2) {
                part[j / 2] = i % 2 ? make_float4(o[j].y, o[j].w, o[j + 1].y, o[j + 1].w) :
                                      make_float4(o[j].x, o[j].z, o[j + 1].x, o[j + 1].z);
            }
            if (threadIdx.y == 0 && g == 0) {
                a.parts_meta[first + query] = make_float2(top[i / 2][i % 2], total[i / 2][i % 2]);
            }
        }
    }
};

// Four dimensions of a weighted sum of values, and the sum of the weights, both relative to a score.
struct fattn_draft_sum {
    float4 values = {};
    float  top    = -FLT_MAX / 2.0f;
    float  total  = 0.0f;

    __device__ __forceinline__ void add(const float4 x, const float2 meta) {
        const float highest = fmaxf(top, meta.x);
        const float mine    = expf(top - highest);
        const float other   = expf(meta.x - highest);

        values = make_float4(mine * values.x + other * x.x, mine * values.y + other * x.y,
                             mine * values.z + other * x.z, mine * values.w + other * x.w);
        top    = highest;
        total  = mine * total + other * meta.y;
    }
};

#endif  // AMPERE_MMA_AVAILABLE

// grid: groups, slots
template <int D, int RUNS>
__launch_bounds__(FATTN_DRAFT_NWARPS * WARP_SIZE, FATTN_DRAFT_BLOCKS) static __global__
    void flash_attn_draft(const GGML_CUDA_GRID_CONSTANT fattn_draft_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ __align__(16) char fattn_draft_memory[];

    // the launches that follow may rely on the scan
    if (!a.scanned) {
        ggml_cuda_pdl_sync();
    }
    ggml_cuda_pdl_lc();

    const fattn_draft_share share = fattn_draft_find_share(a, [](int, const int end) { return int(blockIdx.y) < end; });
    if (share.seq < 0) {
        return;
    }

    const int head_kv     = blockIdx.x / a.head_blocks;
    const int first_query = blockIdx.x % a.head_blocks * 8 * RUNS;
    const int first_tile  = share.tile_begin + (blockIdx.y - share.first_slot) * FATTN_DRAFT_NWARPS;
    const int stride      = share.n_parts * FATTN_DRAFT_NWARPS;

    const char * mask = (const char *) fattn_decode_mask(a.scan, share.seq * a.scan.n_queries);

    fattn_draft_warp<D, RUNS> warp(a, *(fattn_draft_shared<D, RUNS> *) fattn_draft_memory, share.seq, head_kv,
                                   first_query);
    fattn_draft_columns       next;

    next.fetch(a, share, mask, first_tile + threadIdx.y);
    warp.prefetch(next);

    ggml_cuda_pdl_sync();

    warp.load_k(next);
    warp.load_v();
    next.fetch(a, share, mask, first_tile + stride + threadIdx.y);
    warp.load_q(share.seq, head_kv, first_query);
    __syncthreads();

    for (int tile = first_tile; tile < share.tile_end; tile += stride) {
        warp.compute_kq();
        warp.load_k(next);
        next.fetch(a, share, mask, tile + 2 * stride + threadIdx.y);
        warp.compute_p();
        warp.compute_o();
        __syncthreads();
        warp.load_v();
    }
    warp.store_part(first_query);
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

// grid: Q heads, tokens. Each team of 64 threads adds up some of the parts, and the first then adds up the teams.
__launch_bounds__(FATTN_DRAFT_TEAMS * FATTN_DRAFT_PART / 4) static __global__
    void flash_attn_draft_combine(const GGML_CUDA_GRID_CONSTANT fattn_draft_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int BATCH = 8;  // loads in flight

    __shared__ float4 values[FATTN_DRAFT_TEAMS][FATTN_DRAFT_PART / 4];
    __shared__ float2 metas[FATTN_DRAFT_TEAMS];

    ggml_cuda_pdl_lc();

    const int head  = blockIdx.x;
    const int token = blockIdx.y;
    const int query = token % a.scan.n_queries * a.gqa_ratio + head % a.gqa_ratio;
    const int width = a.head_size / 4;

    const fattn_draft_share share =
        fattn_draft_find_share(a, [&](const int seq, int) { return seq == token / a.scan.n_queries; });

    const size_t first = (share.first_slot * a.n_groups + head / a.gqa_ratio * a.head_blocks) * a.block_queries + query;
    const size_t stride = a.n_groups * a.block_queries;

    const bool finishes = threadIdx.y == 0 && int(threadIdx.x) < width;

    ggml_cuda_pdl_sync();

    const float4 gates = fattn_decode_gates(finishes ? a.gate : nullptr,
                                            token * a.gate_token_stride + head * a.gate_head_stride + 4 * threadIdx.x);

    fattn_draft_sum sum;
    for (int p0 = threadIdx.y; p0 < share.n_parts; p0 += BATCH * blockDim.y) {
        float4 x[BATCH];
        float2 meta[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const int    part = p0 + b * blockDim.y;
            const size_t at   = first + part * stride;

            x[b]    = part < share.n_parts ? __ldcg((const float4 *) (a.parts + at * FATTN_DRAFT_PART) + threadIdx.x) :
                                             float4{};
            meta[b] = part < share.n_parts ? __ldcg(a.parts_meta + at) : make_float2(-FLT_MAX / 2.0f, 0.0f);
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            sum.add(x[b], meta[b]);
        }
    }
    values[threadIdx.y][threadIdx.x] = sum.values;
    if (threadIdx.x == 0) {
        metas[threadIdx.y] = make_float2(sum.top, sum.total);
    }
    __syncthreads();

    if (finishes) {
        fattn_draft_sum all;
        if (a.sinks) {
            all.add({}, make_float2(__ldcg(a.sinks + head), 1.0f));
        }
        for (int team = 0; team < int(blockDim.y); ++team) {
            for (int i = threadIdx.x; i < FATTN_DRAFT_PART / 4; i += width) {
                all.add(values[team][i], make_float2(metas[team].x, i < width ? metas[team].y : 0.0f));
            }
        }
        ((float4 *) a.dst)[(size_t(token) * a.n_head + head) * width + threadIdx.x] =
            fattn_decode_finish(all.values, all.total, a.hadamard, gates);
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

template <int D, int RUNS>
static void fattn_draft_launch(ggml_backend_cuda_context & ctx, fattn_draft_args & a) {
    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);

    const int shmem = sizeof(fattn_draft_shared<D, RUNS>) + FATTN_DRAFT_STEP * (a.format_k.pitch + a.format_v.pitch);

    // The system takes 1 KiB for each block. Rounding up can give every sequence but one a block beyond its share.
    const int per_sm    = std::clamp((card.shared + 1024) / (shmem + 1024), 1, FATTN_DRAFT_BLOCKS);
    const int per_group = std::max(1, per_sm * card.nsm / a.n_groups);

    a.n_slots = std::max(per_group - (a.n_seqs - 1), (per_group + 1) / 2);

    const dim3   grid(a.n_groups, a.n_slots + a.n_seqs - 1);
    const size_t n_parts = size_t(grid.x) * grid.y * a.block_queries;

    ggml_cuda_pool_alloc<float>  parts(ctx.pool(), n_parts * FATTN_DRAFT_PART);
    ggml_cuda_pool_alloc<float2> parts_meta(ctx.pool(), n_parts);
    a.parts      = parts.ptr;
    a.parts_meta = parts_meta.ptr;

    const dim3 teams(FATTN_DRAFT_PART / 4, std::clamp(a.n_slots / a.n_seqs / 4, 1, FATTN_DRAFT_TEAMS));

    ggml_cuda_launch_early<flash_attn_draft<D, RUNS>>(ctx, grid, dim3(WARP_SIZE, FATTN_DRAFT_NWARPS), shmem, true, a);
    ggml_cuda_launch_early<flash_attn_draft_combine>(ctx, dim3(a.n_head, a.n_tokens), teams, 0, true, a);
}

template <int D>
static void fattn_draft_launch(ggml_backend_cuda_context & ctx, fattn_draft_args & a) {
    switch (a.block_queries / 8) {
        case 2:
            return fattn_draft_launch<D, 2>(ctx, a);
        case 3:
            return fattn_draft_launch<D, 3>(ctx, a);
        default:
            return fattn_draft_launch<D, FATTN_DRAFT_RUNS>(ctx, a);
    }
}

void ggml_cuda_fattn_draft(ggml_backend_cuda_context & ctx, const fattn_decode_args & args, const int head_size) {
    fattn_draft_args a = {};

    static_cast<fattn_decode_args &>(a) = args;

    const int n_runs = (a.scan.n_queries * a.gqa_ratio + 7) / 8;

    a.gqa           = init_fastdiv_values(a.gqa_ratio);
    a.n_seqs        = a.n_tokens / a.scan.n_queries;
    a.n_queries     = a.scan.n_queries * a.gqa_ratio;
    a.head_blocks   = (n_runs + FATTN_DRAFT_RUNS - 1) / FATTN_DRAFT_RUNS;
    a.block_queries = 8 * std::max(2, (n_runs + a.head_blocks - 1) / a.head_blocks);
    a.n_groups      = a.n_head / a.gqa_ratio * a.head_blocks;
    a.head_size     = head_size;
    a.format_v      = fattn_decode_format_of(a.format_v.type, head_size);

    switch (head_size) {
        case 64:
            return fattn_draft_launch<64>(ctx, a);
        case 128:
            return fattn_draft_launch<128>(ctx, a);
        case 256:
            return fattn_draft_launch<256>(ctx, a);
        default:
            GGML_ABORT("unsupported head size");
    }
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
