#pragma once

#include "early-launch.cuh"
#include "fattn-decode-tile.cuh"

// The rows of a quantized cache are not aligned, so a warp copies its tile to shared memory and converts it from there.

struct fattn_decode_format {
    ggml_type type;
    int       size;  // bytes of a head
    int       pitch; // the same in shared memory
};

static inline fattn_decode_format fattn_decode_format_of(const ggml_type type, const int n) {
    const int size = ggml_row_size(type, n);

    // a row starts up to 12 bytes into its place, and an odd multiple of 16 spreads the rows over the banks
    return {type, size, GGML_PAD(size + 16, 16) | 16};
}

#ifdef AMPERE_MMA_AVAILABLE

// Values 8*i to 8*i + 7 of a row in shared memory, as F16.
template <ggml_type type>
static __device__ __forceinline__ uint4 fattn_decode_convert(const char * row, const int i) {
    if constexpr (type == GGML_TYPE_F16) {
        return ((const uint4 *) row)[i];
    } else {
        constexpr bool bytes = type == GGML_TYPE_Q8_0;

        const char * block = row + i/4*(bytes ? sizeof(block_q8_0) : sizeof(block_q4_0));
        const half2  d     = __half2half2(*(const half *) block);

        // the values of every other block are aligned to 4 bytes
        const int        odd   = i/4 % 2 ? 0 : 2;
        const uint32_t * words = (const uint32_t *) (block + 2 + 8*(i % (bytes ? 4 : 2)) - odd);

        uint32_t result[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t raw    = __funnelshift_r(words[j/2], words[j/2 + 1], 8*odd);
            const uint32_t values = bytes ? raw ^ 0x80808080 : (raw >> (i & 2 ? 4 : 0)) & 0x0F0F0F0F;

            // a byte under 0x64 is the F16 number 1024 + byte
            const uint32_t bits = __byte_perm(values, 0x64646464, j % 2 ? 0x4342 : 0x4140);

            result[j] = fattn_decode_bits((*(const half2 *) &bits - __float2half2_rn(bytes ? 1152.0f : 1032.0f))*d);
        }
        return make_uint4(result[0], result[1], result[2], result[3]);
    }
}

// The rows of K or of V in a warp's tile.
struct fattn_decode_rows {
    fattn_decode_format format;

    char * memory;
    int    start; // lane c has that of column c

    // 8 threads copy a row of N values. With its skew it is never longer than in F16.
    template <int N>
    __device__ __forceinline__ void load(const char * cache, const int64_t nb, const int row) {
        __syncwarp();

        const uintptr_t mine = uintptr_t(cache + row*nb);

        start = threadIdx.x % FATTN_DECODE_TILE*format.pitch + mine % 16;
#pragma unroll
        for (int c0 = 0; c0 < FATTN_DECODE_TILE; c0 += 4) {
            const int       c     = c0 + threadIdx.x/8;
            const int       first = 16*(threadIdx.x % 8);
            const uintptr_t at    = __shfl_sync(0xFFFFFFFF, mine, c) + first;
            const int       left  = ggml_cuda_pin<int>(at % 16 + format.size - first);
            const char *    from  = ggml_cuda_pin((const char *) (at - at % 16));
            const uint32_t  to    = __cvta_generic_to_shared(memory) + c*format.pitch + first;
#pragma unroll
            for (int i = 0; i < N*int(sizeof(half)); i += 128) {
                // predicated, since a branch would keep the rows from overlapping
                asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                    :: "r"(to + i), "l"(from + i), "r"(i), "r"(left) : "memory");
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ __forceinline__ const char * column(const int c) const { return memory + __shfl_sync(0xFFFFFFFF, start, c); }

    template <typename F>
    __device__ __forceinline__ void with_type(const F & f) const {
        switch (format.type) {
            case GGML_TYPE_Q8_0: f(std::integral_constant<ggml_type, GGML_TYPE_Q8_0>()); break;
            case GGML_TYPE_Q4_0: f(std::integral_constant<ggml_type, GGML_TYPE_Q4_0>()); break;
            default:             f(std::integral_constant<ggml_type, GGML_TYPE_F16>());  break;
        }
    }
};

template <int D, int DV>
struct fattn_decode_tile_staged {
    fattn_decode_rows K;
    fattn_decode_rows V;
    int               last_row;

    __device__ __forceinline__ void place(char * memory, const fattn_decode_format & format_k, const fattn_decode_format & format_v) {
        K.format = format_k;
        V.format = format_v;
        K.memory = memory   + FATTN_DECODE_TILE*(format_k.pitch + format_v.pitch)*threadIdx.y;
        V.memory = K.memory + FATTN_DECODE_TILE*format_k.pitch;
    }

    // Starts the copy of K, which may follow dot_k of the tile before.
    __device__ __forceinline__ void load(const fattn_decode_cache & cache, const int row) {
        K.load<D>(cache.K, cache.nb_k, row);
        last_row = row;
    }

    // The same for that tile's V, which must follow add_v.
    __device__ __forceinline__ void load_v(const fattn_decode_cache & cache) { V.load<DV>(cache.V, cache.nb_v, last_row); }

    __device__ __forceinline__ void dot_k(float2 (&dot)[2], const half * Q) {
        const char * rows[2] = {K.column(threadIdx.x/4), K.column(threadIdx.x/4 + 8)};

        asm volatile("cp.async.wait_group 1;" ::: "memory");
        __syncwarp();

        K.with_type([&](auto type) {
#pragma unroll
            for (int i = 0; i < D/32; ++i) {
                const uint4 q = ((const uint4 *) Q)[4*i + threadIdx.x % 4];
#pragma unroll
                for (int n = 0; n < 2; ++n) {
                    const uint4 k = fattn_decode_convert<decltype(type)::value>(rows[n], 4*i + threadIdx.x % 4);
                    fattn_decode_mma(dot[n], q.x, q.y, k.x, k.y);
                    fattn_decode_mma(dot[n], q.z, q.w, k.z, k.w);
                }
            }
        });
    }

    __device__ __forceinline__ void add_v(float2 (&VKQ)[DV/64][8], const float (&P)[4], const bool k_follows) {
        const int    c       = 2*(threadIdx.x % 4);
        const char * rows[4] = {V.column(c), V.column(c + 1), V.column(c + 8), V.column(c + 9)};

        if (k_follows) {
            asm volatile("cp.async.wait_group 1;" ::: "memory");
        } else {
            asm volatile("cp.async.wait_group 0;" ::: "memory");
        }
        __syncwarp();

        V.with_type([&](auto type) {
#pragma unroll
            for (int i = 0; i < DV/64; ++i) {
                const auto get = [&](const int n) { return fattn_decode_convert<decltype(type)::value>(rows[n], 8*i + threadIdx.x/4); };

                fattn_decode_add_v(VKQ[i], P, {get(0), get(1), get(2), get(3)});
            }
        });
    }
};

#endif // AMPERE_MMA_AVAILABLE
