#pragma once

#include "common.cuh"

// A warp attends to 16 columns of the cache at a time: a tile. K and V become the B operands of m16n8k16, and the rows
// of its A and C are the Q heads that share a K/V head. With g = lane/4 and t = lane%4, a thread holds head g and the
// tile's columns 2t, 2t+1, 2t+8 and 2t+9.

constexpr int FATTN_DECODE_TILE = 16;

#ifdef AMPERE_MMA_AVAILABLE

// c += a*b for the upper 8 rows
static __device__ __forceinline__ void fattn_decode_mma(float2 & c, const uint32_t a0, const uint32_t a1, const uint32_t b0, const uint32_t b1) {
    [[maybe_unused]] float2 lower;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %9, %9};"
        : "+f"(c.x), "+f"(c.y), "=f"(lower.x), "=f"(lower.y)
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1), "r"(0), "f"(0.0f));
}

static __device__ __forceinline__ uint32_t fattn_decode_bits(const half2 h) {
    return *(const uint32_t *) &h;
}

// 64 dimensions of V, of which a thread has 8g to 8g + 7 of its columns. VKQ[j] holds the dimensions 16t + j and 16t + 8 + j.
static __device__ __forceinline__ void fattn_decode_add_v(float2 (&VKQ)[8], const float (&P)[4], const uint4 (&V)[4]) {
    const uint32_t P0 = fattn_decode_bits(__floats2half2_rn(P[0], P[1]));
    const uint32_t P1 = fattn_decode_bits(__floats2half2_rn(P[2], P[3]));
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const auto pair = [&](const int c) { return __byte_perm((&V[c].x)[j/2], (&V[c + 1].x)[j/2], j%2 ? 0x7632 : 0x5410); };

        fattn_decode_mma(VKQ[j], P0, P1, pair(0), pair(2));
    }
}

// One head of the caches. With V it starts at the block's first dimension.
struct fattn_decode_cache {
    const char * K;
    const char * V;
    int64_t      nb_k;
    int64_t      nb_v;
};

// An F16 tile goes from global memory straight into registers. A dot product may be summed in any order, so a thread
// takes 8 adjacent values of K, and of V.
template <int D, int DV>
struct fattn_decode_tile_f16 {
    static constexpr int DK = D < 256 ? D : 256; // of K at a time

    uint4        K[2][DK/32];
    uint4        V[4][DV/64];
    const char * K_rows[2];

    __device__ __forceinline__ void load_k(const int d0) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
#pragma unroll
            for (int i = 0; i < DK/32; ++i) {
                K[n][i] = __ldcg((const uint4 *) K_rows[n] + d0/8 + 4*i + threadIdx.x % 4);
            }
        }
    }

    // lane c has the row of column c
    __device__ __forceinline__ void load(const fattn_decode_cache & cache, const int row) {
        const int g = threadIdx.x / 4;
        const int t = threadIdx.x % 4;
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            K_rows[n] = cache.K + __shfl_sync(0xFFFFFFFF, row, 8*n + g)*cache.nb_k;
        }
        load_k(0);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            const uint4 * src = (const uint4 *) (cache.V + __shfl_sync(0xFFFFFFFF, row, 8*(c/2) + 2*t + c%2)*cache.nb_v);
#pragma unroll
            for (int i = 0; i < DV/64; ++i) {
                V[c][i] = __ldcg(src + 8*i + g);
            }
        }
    }

    // Asks L2 for a later tile, of which lanes c and 16 + c have the row of column c. Then fewer warps fill the bus.
    __device__ __forceinline__ static void prefetch(const fattn_decode_cache & cache, const int row) {
        const bool   is_k  = threadIdx.x < FATTN_DECODE_TILE;
        const char * from  = is_k ? cache.K + row*cache.nb_k : cache.V + row*cache.nb_v;
#pragma unroll
        for (int d = 0; d < D; d += 64) {
            if (is_k || d < DV) {
                asm volatile("prefetch.global.L2 [%0];" :: "l"(from + d*sizeof(half)));
            }
        }
    }

    __device__ __forceinline__ void dot_k(float2 (&dot)[2], const half * Q) {
#pragma unroll
        for (int d0 = 0; d0 < D; d0 += DK) {
            if (d0 > 0) {
                load_k(d0);
            }
#pragma unroll
            for (int i = 0; i < DK/32; ++i) {
                const uint4 q = ((const uint4 *) (Q + d0))[4*i + threadIdx.x % 4];
#pragma unroll
                for (int n = 0; n < 2; ++n) {
                    fattn_decode_mma(dot[n], q.x, q.y, K[n][i].x, K[n][i].y);
                    fattn_decode_mma(dot[n], q.z, q.w, K[n][i].z, K[n][i].w);
                }
            }
        }
    }

    __device__ __forceinline__ void add_v(float2 (&VKQ)[DV/64][8], const float (&P)[4]) {
#pragma unroll
        for (int i = 0; i < DV/64; ++i) {
            fattn_decode_add_v(VKQ[i], P, {V[0][i], V[1][i], V[2][i], V[3][i]});
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE
