#include "fattn-decode.h"

#include "common.cuh"
#include "ggml-fattn-hint.h"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "fattn-decode-share.cuh"
#include "fattn-draft.cuh"
#include "fattn-qkv.cuh"

// A scan of the mask finds the columns that each token can see. The blocks are divided among the tokens by those
// lengths, and a tile whose mask is all -INF is skipped, so neither the work nor the result depends on the padding.
// Of the blocks that share a token and its heads, the last to finish combines their parts, in a fixed order.
// The tokens are numbered consecutively, sequence by sequence. Those of one sequence each read its cache for themselves.

static constexpr int FATTN_DECODE_HEADS  = 8; // Q heads per block
static constexpr int FATTN_DECODE_NWARPS = 4; // or half as many, if the tokens' blocks would not all run at once

// Larger heads leave no room in L2 for a tile ahead, or in shared memory for narrow blocks.
static constexpr int FATTN_DECODE_SMALL_HEAD = 256;

// Beyond these, the tokens of a draft are better served by a kernel that reads the cache once for all of them:
// fattn-draft.cu if it can, and else upstream's.
static constexpr int FATTN_DECODE_DRAFT_TOKENS   = 4;    // of a sequence
static constexpr int FATTN_DECODE_DRAFT_COLUMNS  = 2048; // of all sequences together
static constexpr int FATTN_DECODE_MOST_COLUMNS   = 3072;

// More K/V heads than this in all sequences together fill a card anyway, and their parts would take much memory.
static constexpr int FATTN_DECODE_DRAFT_HEADS = 256;

// Heads of 256 in F16 make this kernel read K twice. Beyond this length, that costs more than two more launches.
static constexpr int FATTN_DECODE_SINGLE_COLUMNS = 16384;

// The warps that an SM has registers for.
static constexpr int fattn_decode_sm_warps(const int D, const bool quantized) {
    return D <= (quantized ? 128 : 64) ? 12 : 8;
}

// grid: tokens
static __global__ void flash_attn_decode_scan(const fattn_decode_scan_args a) {
    __shared__ int2 seen;

    ggml_cuda_pdl_lc();
    if (threadIdx.x == 0) {
        seen = make_int2(INT_MAX, 0);
    }
    __syncthreads();
    ggml_cuda_pdl_sync();

    const half * mask = fattn_decode_mask(a, blockIdx.x);
    const int    wide = uintptr_t(mask) % 16 == 0 ? a.n_kv/8 : 0;

    int2 mine = make_int2(INT_MAX, 0);

    const auto see = [&](const int col, const bool visible) {
        mine.x = visible ? min(mine.x, col/FATTN_DECODE_TILE)     : mine.x;
        mine.y = visible ? max(mine.y, col/FATTN_DECODE_TILE + 1) : mine.y;
    };

    constexpr uint32_t hidden = 0xFC00FC00; // -INF twice
#pragma unroll 4
    for (int i = threadIdx.x; i < wide; i += blockDim.x) {
        const uint4 v = __ldcg((const uint4 *) mask + i);
        see(8*i, v.x != hidden || v.y != hidden || v.z != hidden || v.w != hidden);
    }
    for (int col = 8*wide + threadIdx.x; col < a.n_kv; col += blockDim.x) {
        // __ldcg of a half is not volatile, and could move above the wait
        see(col, __ldcg((const unsigned short *) mask + col) != uint16_t(hidden));
    }
    if (mine.y > 0) {
        atomicMin(&seen.x, mine.x);
        atomicMax(&seen.y, mine.y);
    }
    for (int i = threadIdx.x; i < a.n_groups; i += blockDim.x) {
        a.counts[blockIdx.x*a.n_groups + i] = 0;
    }
    __syncthreads();

    if (threadIdx.x == 0) {
        a.tiles[blockIdx.x] = seen.y > 0 ? seen : make_int2(0, 0);
    }
}

#ifdef AMPERE_MMA_AVAILABLE
// The last block of a token and group adds up the parts. They start at parts and meta, a row of the grid apart.
// BATCH loads are in flight.
template <int DV, int BATCH, int NWARPS>
static __device__ __forceinline__ void fattn_decode_combine(
        const float * parts, const float2 * meta, const int n_parts, const int n_heads, float * dst, const int D,
        const bool hadamard, const float * gate, const int gate_stride) {
#pragma unroll 1
    for (int item = threadIdx.y*WARP_SIZE + threadIdx.x; item < n_heads*DV/4; item += NWARPS*WARP_SIZE) {
        const int head = item / (DV/4);

        const float4 gates = fattn_decode_gates(gate, head*gate_stride + 4*(item % (DV/4)));

        float4 sum   = {};
        float2 total = make_float2(-FLT_MAX/2.0f, 0.0f);

#pragma unroll 1
        for (int p0 = 0; p0 < n_parts; p0 += BATCH) {
            float4 x[BATCH];
            float2 m[BATCH];
#pragma unroll
            for (int p = 0; p < BATCH; ++p) {
                const int  at    = (p0 + p)*gridDim.x*FATTN_DECODE_HEADS;
                const bool valid = p0 + p < n_parts;
                x[p] = valid ? __ldcg((const float4 *) parts + at*(DV/4) + item) : float4{};
                m[p] = valid ? __ldcg(meta + at + head) : make_float2(-FLT_MAX/2.0f, 0.0f);
            }

            float top = total.x;
#pragma unroll
            for (int p = 0; p < BATCH; ++p) {
                top = fmaxf(top, m[p].x);
            }
            const float rescale = expf(total.x - top);
            total = make_float2(top, total.y*rescale);
            sum   = make_float4(sum.x*rescale, sum.y*rescale, sum.z*rescale, sum.w*rescale);
#pragma unroll
            for (int p = 0; p < BATCH; ++p) {
                const float weight = expf(m[p].x - top);
                total.y += weight*m[p].y;
                sum = make_float4(sum.x + weight*x[p].x, sum.y + weight*x[p].y, sum.z + weight*x[p].z, sum.w + weight*x[p].w);
            }
        }

        ((float4 *) (dst + head*D))[item % (DV/4)] = fattn_decode_finish(sum, total.y, hadamard, gates);
    }
}
#endif // AMPERE_MMA_AVAILABLE

// The shared memory of a block before its first tile, and after its last. In between it holds quantized tiles.
template <int D, int DV, int NWARPS>
union fattn_decode_shared {
    float2 mix[3][D]; // fattn_head_mix of Q, K and V

    float4 VKQ[NWARPS][FATTN_DECODE_HEADS][DV/4 + 1];
};

#ifdef AMPERE_MMA_AVAILABLE
template <int D, int DV, bool quantized, int NWARPS>
static __device__ __forceinline__ void fattn_decode_attend(const fattn_decode_args & a, const fattn_decode_share & share) {
    constexpr int TILE    = FATTN_DECODE_TILE;
    constexpr int HEADS   = FATTN_DECODE_HEADS;
    constexpr int THREADS = NWARPS*WARP_SIZE;
    constexpr int ROUNDS  = (HEADS + 2 + NWARPS - 1) / NWARPS;

    // the Q heads, then K and V of the new token
    __shared__ __align__(16) half vectors[HEADS + 2][D + 32];

    extern __shared__ __align__(16) char fattn_decode_memory[];

    auto & shared = *(fattn_decode_shared<D, DV, NWARPS> *) fattn_decode_memory;

    __shared__ float2 meta_shared[HEADS][NWARPS];
    __shared__ float  new_KQ[HEADS];
    __shared__ float  new_bias;
    __shared__ bool   is_last;

    const int lane   = threadIdx.x;
    const int warp   = threadIdx.y;
    const int thread = warp*WARP_SIZE + lane;
    const int g      = lane / 4;
    const int t      = lane % 4;

    const int v_run   = blockIdx.x % (D/DV);
    const int n_runs  = (a.gqa_ratio + HEADS - 1) / HEADS;
    const int run     = blockIdx.x / (D/DV) % n_runs;
    const int head_kv = blockIdx.x / (D/DV) / n_runs;
    const int head0   = head_kv*a.gqa_ratio + run*HEADS;
    const int n_heads = min(HEADS, a.gqa_ratio - run*HEADS);

    const int sequence = share.token / a.scan.n_queries;
    const int query    = share.token % a.scan.n_queries;

    const fattn_decode_cache cache = {
        a.K + sequence*a.nb13 + head_kv*a.nb12,
        a.V + sequence*a.nb23 + head_kv*a.nb22 + v_run*a.v_offset, a.nb11, a.nb21};

    const half * mask = fattn_decode_mask(a.scan, share.token);
    const int  * rows = a.rows ? a.rows + int64_t(sequence)*a.scan.n_kv : nullptr;

    // Each half of the warp reads the mask, two tiles ahead. To convert it at once would be to wait for that load.
    struct column {
        half bias;
        int  row;
    };
    const auto column_of = [&](const int tile) -> column {
        const int  col    = tile*TILE + lane%TILE;
        const bool inside = tile < share.tile_end && col < a.scan.n_kv;
        return {inside ? __ldcg(mask + col) : half(-INFINITY), inside && rows ? __ldcg(rows + col) : col};
    };
    const int tile_step = share.tile_step;

    int    tile_next = share.tile_begin + warp;
    column next      = column_of(tile_next);
    column after     = column_of(tile_next + tile_step);

    // The new token's K and V are not in the cache yet. Its column is left out of the tiles, and added at the end.
    const bool fused = !quantized && !a.Q;

    char *  new_k   = nullptr;
    char *  new_v   = nullptr;
    int64_t new_row = -1;

    if (fused) {
        const fattn_heads * heads = a.qkv.heads;

        new_k = heads[1].dst + __ldcg(heads[1].rows + share.token)*heads[1].row_size + head_kv*D*sizeof(half);
        new_v = heads[2].dst + __ldcg(heads[2].rows + share.token)*heads[2].row_size + head_kv*D*sizeof(half);

#pragma unroll 1
        for (int d = thread; d < D; d += THREADS) {
            const fattn_partner partner = fattn_rope_partner(a.qkv.rope, d);
            const float2        angle   = partner.index != d ? fattn_rope_angle(a.qkv.rope, partner.pair, share.token, a.n_tokens) : make_float2(1.0f, 0.0f);
#pragma unroll
            for (int i = 0; i < 3; ++i) {
                shared.mix[i][d] = fattn_head_mix(heads[i], i == 0 ? heads[i].scale*a.scale : heads[i].scale, d, partner.index, angle);
            }
        }
        new_row = (new_k - cache.K) / a.nb11;
    }
    if (thread == 0) {
        new_bias = -INFINITY;
    }

    float KQ_max = -FLT_MAX/2.0f;
    float KQ_sum = 0.0f;
    if (a.sinks && share.part == 0 && warp == 0) {
        KQ_max = a.sinks[head0 + min(g, n_heads - 1)];
        KQ_sum = t == 0 ? 1.0f : 0.0f;
    }
    __syncthreads();

    std::conditional_t<quantized, fattn_decode_tile_staged<D, DV>, fattn_decode_tile_f16<D, DV>> tile;
    if constexpr (quantized) {
        tile.place(fattn_decode_memory, a.format_k, a.format_v);
    }
    float bias;

    const auto load_tile = [&] {
        while (tile_next < share.tile_end) {
            const int row = next.row;

            bias       = float(next.bias);
            tile_next += tile_step;
            next       = after;
            after      = column_of(tile_next + tile_step);

            if (row == new_row && bias != -INFINITY) {
                if (lane < TILE) {
                    new_bias = bias;
                }
                bias = -INFINITY;
            }

            // a masked column reads a visible row instead of its own, which may be padding or hold anything
            if (const uint32_t visible = __ballot_sync(0xFFFFFFFF, bias != -INFINITY)) {
                tile.load(cache, __shfl_sync(0xFFFFFFFF, row, bias != -INFINITY ? lane : __ffs(visible) - 1));
                if constexpr (!quantized && D <= FATTN_DECODE_SMALL_HEAD) {
                    if (a.prefetches && float(next.bias) != -INFINITY) {
                        tile.prefetch(cache, next.row);
                    }
                }
                return true;
            }
        }
        return false;
    };

    const int slot = share.slot*gridDim.x + blockIdx.x;
    float *   dst  = a.dst + (int64_t(share.token)*a.n_head + head0)*D + v_run*DV;

    const bool    hadamard = quantized && a.hadamard;
    const float * gate     = a.gate ? a.gate + share.token*a.gate_token_stride + head0*a.gate_head_stride + v_run*DV : nullptr;

    if (!a.settled) {
        ggml_cuda_pdl_sync();
    }
    bool loaded = load_tile();
    if constexpr (quantized) {
        if (loaded) {
            tile.load_v(cache);
        }
    }

    if (fused) {
        // Vector i is a Q head, K or V, and warp i % NWARPS makes it. A round beyond the last repeats it for nothing.
        const float * from[ROUNDS];
        int           which[ROUNDS];
        int           to[ROUNDS];
        int           partners[D/WARP_SIZE];
#pragma unroll
        for (int r = 0; r < ROUNDS; ++r) {
            const int i = r*NWARPS + warp;

            which[r] = ggml_cuda_pin(min(max(0, i - n_heads + 1), 2));
            to[r]    = ggml_cuda_pin(i < n_heads ? i : HEADS + i - n_heads);

            const fattn_heads & heads = a.qkv.heads[which[r]];
            from[r] = ggml_cuda_pin(heads.x + share.token*heads.token_stride + (i < n_heads ? head0 + i : head_kv)*heads.head_stride);
        }
#pragma unroll
        for (int j = 0; j < D/WARP_SIZE; ++j) {
            partners[j] = ggml_cuda_pin(fattn_rope_partner(a.qkv.rope, j*WARP_SIZE + lane).index);
        }

        ggml_cuda_pdl_sync();

        // the registers hold all the rounds of a small head, so that they wait for their loads together
        constexpr int AT_ONCE = ROUNDS*D <= 768 ? ROUNDS : 1;
#pragma unroll
        for (int r0 = 0; r0 < ROUNDS; r0 += AT_ONCE) {
            float own[AT_ONCE][D/WARP_SIZE];
            float other[AT_ONCE][D/WARP_SIZE];
#pragma unroll
            for (int r = 0; r < AT_ONCE; ++r) {
#pragma unroll
                for (int j = 0; j < D/WARP_SIZE; ++j) {
                    own[r][j]   = __ldcg(from[r0 + r] + j*WARP_SIZE + lane);
                    other[r][j] = __ldcg(from[r0 + r] + partners[j]);
                }
            }

            float factors[AT_ONCE];
#pragma unroll
            for (int r = 0; r < AT_ONCE; ++r) {
                factors[r] = fattn_head_factor<D>(own[r], a.qkv.heads[which[r0 + r]].eps);
            }
#pragma unroll
            for (int r = 0; r < AT_ONCE; ++r) {
                if (to[r0 + r] < HEADS + 2) {
#pragma unroll
                    for (int j = 0; j < D/WARP_SIZE; ++j) {
                        const float2 mix = shared.mix[which[r0 + r]][j*WARP_SIZE + lane];

                        vectors[to[r0 + r]][j*WARP_SIZE + lane] = __float2half(factors[r]*(own[r][j]*mix.x + other[r][j]*mix.y));
                    }
                }
            }
        }
    } else {
        ggml_cuda_pdl_sync();
#pragma unroll
        for (int i0 = 0; i0 < HEADS*D/4; i0 += THREADS) {
            const int head = (i0 + thread) / (D/4);
            const int i    = (i0 + thread) % (D/4);
            if (head < n_heads) {
                const float4 q = __ldcg((const float4 *) (a.Q + sequence*a.nb03 + query*a.nb01 + (head0 + head)*a.nb02) + i);
                ((half2 *) vectors[head])[2*i + 0] = __floats2half2_rn(q.x*a.scale, q.y*a.scale);
                ((half2 *) vectors[head])[2*i + 1] = __floats2half2_rn(q.z*a.scale, q.w*a.scale);
            }
        }
    }
    __syncthreads();

    const auto soften = [&](const float KQ) { return a.logit_softcap != 0.0f ? a.logit_softcap*tanhf(KQ) : KQ; };

    if (fused) {
        constexpr int TEAM = THREADS/HEADS;

        float dot = 0.0f;
#pragma unroll
        for (int i = 0; i < D/2; i += TEAM) {
            const float2 q = __half22float2(((const half2 *) vectors[min(thread/TEAM, n_heads - 1)])[i + thread%TEAM]);
            const float2 k = __half22float2(((const half2 *) vectors[HEADS])[i + thread%TEAM]);
            dot += q.x*k.x + q.y*k.y;
        }
        new_KQ[thread/TEAM] = soften(warp_reduce_sum<TEAM>(dot));

        static_assert(2*D/8 <= THREADS);
        if (share.part + run + v_run == 0 && thread < 2*D/8) {
            ((uint4 *) (thread < D/8 ? new_k : new_v))[thread % (D/8)] = ((const uint4 *) vectors[HEADS + thread/(D/8)])[thread % (D/8)];
        }
    }

    float2 VKQ[DV/64][8] = {};

    while (loaded) {
        float2 dot[2] = {};
        tile.dot_k(dot, vectors[min(g, n_heads - 1)]);

        float KQ[4] = {dot[0].x, dot[0].y, dot[1].x, dot[1].y};
        float KQ_max_new = KQ_max;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            KQ[c]      = soften(KQ[c]) + __shfl_sync(0xFFFFFFFF, bias, 8*(c/2) + 2*t + c%2);
            KQ_max_new = fmaxf(KQ_max_new, KQ[c]);
        }

        // the next K arrives during the work on this V, and the next V during that on K
        if constexpr (quantized) {
            loaded = load_tile();
        }

        KQ_max_new = warp_reduce_max<4>(KQ_max_new);

        const float rescale = expf(KQ_max - KQ_max_new);
        KQ_max  = KQ_max_new;
        KQ_sum *= rescale;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            KQ[c]   = expf(KQ[c] - KQ_max);
            KQ_sum += KQ[c];
        }
#pragma unroll
        for (int i = 0; i < DV/8; ++i) {
            VKQ[i/8][i%8].x *= rescale;
            VKQ[i/8][i%8].y *= rescale;
        }

        if constexpr (quantized) {
            tile.add_v(VKQ, KQ, loaded);
            if (loaded) {
                tile.load_v(cache);
            }
        } else {
            tile.add_v(VKQ, KQ);
            loaded = load_tile();
        }
    }

    // combine the warps and the new token
    if constexpr (quantized) {
        __syncthreads();
    }
    KQ_sum = warp_reduce_sum<4>(KQ_sum);
    if (t == 0) {
        meta_shared[g][warp] = make_float2(KQ_max, KQ_sum);
    }
    if (g < n_heads) {
#pragma unroll
        for (int i = 0; i < DV/64; ++i) {
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const float2 * x = &VKQ[i][4*j];
                shared.VKQ[warp][g][16*i + 4*t + j + 0] = make_float4(x[0].x, x[1].x, x[2].x, x[3].x);
                shared.VKQ[warp][g][16*i + 4*t + j + 2] = make_float4(x[0].y, x[1].y, x[2].y, x[3].y);
            }
        }
    }
    __syncthreads();

#pragma unroll 1
    for (int item = thread; item < n_heads*DV/4; item += THREADS) {
        const int head = item / (DV/4);
        const int i    = item % (DV/4);

        const bool has_new = new_bias != -INFINITY;

        float top = has_new ? new_bias + new_KQ[head] : -INFINITY;

        const float last = top;
#pragma unroll
        for (int w = 0; w < NWARPS; ++w) {
            top = fmaxf(top, meta_shared[head][w].x);
        }

        float  total = expf(last - top);
        float4 sum   = {};
        if (has_new) {
            const half2 * v = (const half2 *) (vectors[HEADS + 1] + v_run*DV) + 2*i;
            sum = make_float4(total*__low2float(v[0]), total*__high2float(v[0]), total*__low2float(v[1]), total*__high2float(v[1]));
        }
#pragma unroll
        for (int w = 0; w < NWARPS; ++w) {
            const float  weight = expf(meta_shared[head][w].x - top);
            const float4 x      = shared.VKQ[w][head][i];

            total += weight*meta_shared[head][w].y;
            sum    = make_float4(sum.x + weight*x.x, sum.y + weight*x.y, sum.z + weight*x.z, sum.w + weight*x.w);
        }

        if (share.n_parts > 1) {
            ((float4 *) a.parts)[slot*HEADS*(DV/4) + item] = sum;
            a.parts_meta[slot*HEADS + head]                = make_float2(top, total);
        } else {
            ((float4 *) (dst + head*D))[i] = fattn_decode_finish(sum, total, hadamard, fattn_decode_gates(gate, head*a.gate_head_stride + 4*i));
        }
    }

    if (share.n_parts == 1) {
        return;
    }

    __syncthreads();
    if (thread == 0) {
        // the count wraps to 0 for the next layer
        uint32_t finished;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
            : "=r"(finished) : "l"(a.scan.counts + share.token*gridDim.x + blockIdx.x), "r"(share.n_parts - 1) : "memory");
        is_last = int(finished) == share.n_parts - 1;
    }
    __syncthreads();

    if (is_last) {
        const int first = (slot - share.part*gridDim.x)*HEADS;
        if (share.n_parts <= 8) {
            fattn_decode_combine<DV,  8, NWARPS>(a.parts + first*DV, a.parts_meta + first, share.n_parts, n_heads, dst, D, hadamard, gate, a.gate_head_stride);
        } else {
            fattn_decode_combine<DV, 16, NWARPS>(a.parts + first*DV, a.parts_meta + first, share.n_parts, n_heads, dst, D, hadamard, gate, a.gate_head_stride);
        }
    }
}
#endif // AMPERE_MMA_AVAILABLE

// grid: groups, which are K/V heads times runs of their Q heads times runs of DV dimensions of V; their blocks
// The loop over shares costs registers and time, so it is only for several tokens.
template <int D, int DV, bool quantized, int NWARPS, bool several>
__launch_bounds__(NWARPS*WARP_SIZE, fattn_decode_sm_warps(D, quantized)/NWARPS)
static __global__ void flash_attn_ext_decode(const GGML_CUDA_GRID_CONSTANT fattn_decode_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    // the launches that follow may rely on the scan
    if (!a.scanned) {
        ggml_cuda_pdl_sync();
    }
    ggml_cuda_pdl_lc();

#pragma unroll 1
    for (int from = 0; ; __syncthreads()) {
        const fattn_decode_share share = fattn_decode_find_share<several>(a, NWARPS, from);
        if (share.token >= 0) {
            fattn_decode_attend<D, DV, quantized, NWARPS>(a, share);
        }
        if (!several || !share.more) {
            break;
        }
        from = share.token + 1;
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// The dimensions of V that a block takes. An F16 tile of 256 does not fit in registers beside K, but more than two
// runs would read K too often.
static constexpr int fattn_decode_dv(const int D, const bool quantized) {
    return D >= (quantized ? 512 : 256) ? D/2 : D;
}

static int fattn_decode_dv(const ggml_tensor * op) {
    return fattn_decode_dv(op->src[1]->ne[0], op->src[1]->type != GGML_TYPE_F16 || op->src[2]->type != GGML_TYPE_F16);
}

static int fattn_decode_n_groups(const ggml_tensor * op) {
    const ggml_tensor * Q = op->src[0];
    const ggml_tensor * K = op->src[1];

    return K->ne[2]*((Q->ne[2]/K->ne[2] + FATTN_DECODE_HEADS - 1) / FATTN_DECODE_HEADS)*(K->ne[0]/fattn_decode_dv(op));
}

size_t ggml_cuda_fattn_decode_scan_size(const ggml_tensor * op) {
    return op->src[0]->ne[1]*op->src[0]->ne[3]*(sizeof(int2) + fattn_decode_n_groups(op)*sizeof(int));
}

static bool fattn_decode_is_f16(const fattn_decode_args & a) {
    return a.format_k.type == GGML_TYPE_F16 && a.format_v.type == GGML_TYPE_F16;
}

template <int D, bool quantized, int NWARPS, bool several>
static void fattn_decode_launch_as(ggml_backend_cuda_context & ctx, const dim3 grid, const fattn_decode_args & a) {
    constexpr int DV = fattn_decode_dv(D, quantized);

    const size_t tiles = quantized ? NWARPS*FATTN_DECODE_TILE*(a.format_k.pitch + a.format_v.pitch) : 0;
    ggml_cuda_launch_early<flash_attn_ext_decode<D, DV, quantized, NWARPS, several>>(
        ctx, grid, dim3(WARP_SIZE, NWARPS), std::max(tiles, sizeof(fattn_decode_shared<D, DV, NWARPS>)), true, a);
}

template <int D>
static void fattn_decode_launch(ggml_backend_cuda_context & ctx, const dim3 grid, const int n_warps, const fattn_decode_args & a) {
    constexpr int WIDE   = FATTN_DECODE_NWARPS;
    constexpr int NARROW = D <= FATTN_DECODE_SMALL_HEAD ? WIDE/2 : WIDE;

    const bool several = a.n_tokens > 1;

    const auto launch = !fattn_decode_is_f16(a) ? (several ? fattn_decode_launch_as<D, true,  WIDE, true> : fattn_decode_launch_as<D, true,  WIDE, false>) :
                        n_warps == WIDE         ? (several ? fattn_decode_launch_as<D, false, WIDE, true> : fattn_decode_launch_as<D, false, WIDE, false>) :
                                                  fattn_decode_launch_as<D, false, NARROW, true>;
    launch(ctx, grid, a);
}

static bool fattn_decode_is_short(const ggml_tensor * op, const int columns) {
    const ggml_tensor * Q = op->src[0];

    return Q->ne[1] <= FATTN_DECODE_DRAFT_TOKENS && op->src[3]->ne[0]*Q->ne[3] <= columns;
}

bool ggml_cuda_fattn_decode_as_draft(const ggml_tensor * op) {
    static const bool enabled = !getenv("GGML_CUDA_FA_DRAFT") || atoi(getenv("GGML_CUDA_FA_DRAFT")) != 0;

    const ggml_tensor * Q = op->src[0];
    const ggml_tensor * K = op->src[1];

    // upstream's kernel is as fast for small heads in F16, but it converts all of a quantized cache in every step
    const bool quantized = K->type != GGML_TYPE_F16 || op->src[2]->type != GGML_TYPE_F16;
    const bool pays      = quantized || Q->ne[0] == FATTN_DRAFT_MAX_HEAD;

    if (!enabled || !pays || Q->ne[1] > FATTN_DRAFT_MAX_TOKENS || Q->ne[0] > FATTN_DRAFT_MAX_HEAD || Q->ne[3]*K->ne[2] > FATTN_DECODE_DRAFT_HEADS) {
        return false;
    }
    if (Q->ne[1] == 1) {
        return !quantized && op->src[3]->ne[0] > FATTN_DECODE_SINGLE_COLUMNS;
    }
    return !fattn_decode_is_short(op, FATTN_DECODE_DRAFT_COLUMNS);
}

void ggml_cuda_fattn_decode_step(ggml_backend_cuda_context & ctx, const fattn_decode_step & step) {
    const ggml_tensor * Q    = step.op->src[0];
    const ggml_tensor * K    = step.op->src[1];
    const ggml_tensor * V    = step.op->src[2];
    const ggml_tensor * mask = step.op->src[3];
    const ggml_tensor * rows = step.op->src[5];

    const int D  = K->ne[0];
    const int DV = fattn_decode_dv(step.op);

    fattn_decode_args a = {};

    a.n_tokens  = Q->ne[1]*Q->ne[3];
    a.n_head    = Q->ne[2];
    a.gqa_ratio = Q->ne[2] / K->ne[2];

    a.scan.mask      = step.mask;
    a.scan.tiles     = (int2 *) step.scan;
    a.scan.counts    = (int  *) (a.scan.tiles + a.n_tokens);
    a.scan.nb31      = mask->nb[1];
    a.scan.nb33      = mask->nb[3];
    a.scan.n_masks   = mask->ne[3];
    a.scan.n_queries = Q->ne[1];
    a.scan.n_kv      = rows ? rows->ne[0] : K->ne[1];
    a.scan.n_groups  = fattn_decode_n_groups(step.op);

    if (step.qkv) {
        GGML_ASSERT(Q->ne[1] == 1 && !ggml_cuda_fattn_decode_as_draft(step.op));
        a.qkv = *step.qkv;
    } else {
        a.Q = step.Q;
    }
    a.K       = (const char *) K->data;
    a.V       = (const char *) V->data;
    a.rows    = step.rows;
    a.sinks   = step.sinks;
    a.gate    = step.gate;
    a.dst     = step.dst;
    a.scanned = step.scanned;
    a.settled = step.settled;

    a.hadamard          = step.hadamard;
    a.gate_head_stride  = step.gate_head_stride;
    a.gate_token_stride = step.gate_token_stride;

    a.format_k = fattn_decode_format_of(K->type, D);
    a.format_v = fattn_decode_format_of(V->type, DV);

    a.logit_softcap = ggml_get_op_params_f32(step.op, 2);
    a.scale         = ggml_get_op_params_f32(step.op, 0) / (a.logit_softcap != 0.0f ? a.logit_softcap : 1.0f);

    a.nb01 = Q->nb[1]; a.nb02 = Q->nb[2]; a.nb03 = Q->nb[3];
    a.nb11 = K->nb[1]; a.nb12 = K->nb[2]; a.nb13 = rows ? 0 : K->nb[3];
    a.nb21 = V->nb[1]; a.nb22 = V->nb[2]; a.nb23 = rows ? 0 : V->nb[3];

    a.v_offset = ggml_row_size(V->type, DV);

    if (!step.scanned) {
        ggml_cuda_launch_early<flash_attn_decode_scan>(ctx, a.n_tokens, 512, 0, true, a.scan);
    }
    if (ggml_cuda_fattn_decode_as_draft(step.op)) {
        ggml_cuda_fattn_draft(ctx, a, D);
        return;
    }

    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);

    // Other cards have slower memory, which their warps keep busy anyway, and some have too small an L2.
    a.prefetches = card.bulk;

    // A few blocks that had to wait for the others would take almost as long again.
    const int  all_warps = fattn_decode_sm_warps(D, !fattn_decode_is_f16(a))*card.nsm;
    const bool crowded   = a.n_tokens*a.scan.n_groups*FATTN_DECODE_NWARPS > all_warps;
    const int  n_warps   = crowded && fattn_decode_is_f16(a) && D <= FATTN_DECODE_SMALL_HEAD ? FATTN_DECODE_NWARPS/2 : FATTN_DECODE_NWARPS;

    // Rounding up can give every token but one a block beyond its share.
    const int per_group = std::max(1, all_warps/n_warps / a.scan.n_groups);
    const int rounds    = (std::min(a.gqa_ratio, FATTN_DECODE_HEADS)*DV/4 - 1) / (n_warps*WARP_SIZE) + 1; // of fattn_decode_combine

    a.n_slots      = std::max(per_group - (a.n_tokens - 1), (per_group + 1)/2);
    a.n_resident   = per_group;
    a.n_places     = all_warps/n_warps;
    a.token_cost   = FATTN_DECODE_TOKEN_COST*n_warps;
    a.parts_factor = 8.0f/rounds;

    const dim3 grid(a.scan.n_groups, a.n_slots + a.n_tokens - 1);

    const size_t n_parts = size_t(grid.x)*(per_group + a.n_tokens - 1)*FATTN_DECODE_HEADS;

    ggml_cuda_pool_alloc<float>  parts     (ctx.pool(), n_parts*DV);
    ggml_cuda_pool_alloc<float2> parts_meta(ctx.pool(), n_parts);
    a.parts      = parts.ptr;
    a.parts_meta = parts_meta.ptr;

    switch (D) {
        case  64: fattn_decode_launch< 64>(ctx, grid, n_warps, a); break;
        case 128: fattn_decode_launch<128>(ctx, grid, n_warps, a); break;
        case 256: fattn_decode_launch<256>(ctx, grid, n_warps, a); break;
        case 512: fattn_decode_launch<512>(ctx, grid, n_warps, a); break;
        default:  GGML_ABORT("unsupported head size");
    }
}

void ggml_cuda_flash_attn_ext_decode(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const auto data = [&](const int i) { return dst->src[i] ? dst->src[i]->data : nullptr; };

    ggml_cuda_pool_alloc<char> scan(ctx.pool(), ggml_cuda_fattn_decode_scan_size(dst));

    fattn_decode_step step = {};
    step.op    = dst;
    step.Q     = (const char  *) data(0);
    step.mask  = (const char  *) data(3);
    step.sinks = (const float *) data(4);
    step.rows  = (const int   *) data(5);
    step.dst   = (float *) dst->data;
    step.scan  = scan.ptr;
    ggml_cuda_fattn_decode_step(ctx, step);
}

// 0: never, 1: wherever it can, not set: where the graph hints at a long masked tail
static int fattn_decode_mode() {
    static const int mode = getenv("GGML_CUDA_FA_DECODE") ? atoi(getenv("GGML_CUDA_FA_DECODE")) : -1;
    return mode;
}

bool ggml_cuda_flash_attn_ext_decode_supported(int device, ggml_type type_k, ggml_type type_v, int64_t head_k, int64_t head_v) {
#ifdef FLASH_ATTN_AVAILABLE
    const bool enabled = fattn_decode_mode() != 0;
#else
    const bool enabled = false;
#endif // FLASH_ATTN_AVAILABLE

    const auto known = [](const ggml_type type) { return type == GGML_TYPE_F16 || type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0; };

    return enabled && ampere_mma_available(ggml_cuda_info().devices[device].cc) && known(type_k) && known(type_v) &&
        head_k == head_v && (head_k == 64 || head_k == 128 || head_k == 256 || head_k == 512);
}

bool ggml_cuda_flash_attn_ext_decode_applies(int device, const ggml_tensor * dst) {
    const ggml_tensor * Q    = dst->src[0];
    const ggml_tensor * K    = dst->src[1];
    const ggml_tensor * V    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];
    const ggml_tensor * rows = dst->src[5];

    if ((fattn_decode_mode() < 0 && !ggml_fattn_get_long_tail(dst)) ||
            !ggml_cuda_flash_attn_ext_decode_supported(device, K->type, V->type, K->ne[0], V->ne[0])) {
        return false;
    }

    const bool alibi  = ggml_get_op_params_f32(dst, 1) != 0.0f;
    const bool sparse = ggml_get_op_params_i32(dst, 4) != 0;

    if (!mask || mask->ne[2] != 1 || alibi || sparse ||
            K->ne[2] != V->ne[2] || (!rows && (K->ne[3] != Q->ne[3] || V->ne[3] != Q->ne[3]))) {
        return false;
    }

    if (Q->ne[1] > 1 && !ggml_cuda_fattn_decode_as_draft(dst) && !fattn_decode_is_short(dst, FATTN_DECODE_MOST_COLUMNS)) {
        return false;
    }

    for (const ggml_tensor * t : {Q, K, V, dst}) {
        if (((uintptr_t) t->data | t->nb[1] | t->nb[2] | t->nb[3]) % (ggml_is_quantized(t->type) ? 4 : 16) != 0) {
            return false;
        }
    }
    return true;
}

#else

bool ggml_cuda_flash_attn_ext_decode_supported(int, ggml_type, ggml_type, int64_t, int64_t) {
    return false;
}

bool ggml_cuda_flash_attn_ext_decode_applies(int, const ggml_tensor *) {
    return false;
}

bool ggml_cuda_fattn_decode_as_draft(const ggml_tensor *) {
    return false;
}

void ggml_cuda_flash_attn_ext_decode(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported");
}

size_t ggml_cuda_fattn_decode_scan_size(const ggml_tensor *) {
    GGML_ABORT("not supported");
}

void ggml_cuda_fattn_decode_step(ggml_backend_cuda_context &, const fattn_decode_step &) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
