#pragma once

#include "early-launch.cuh"
#include "mmv-half.cuh"
#include "mmv-stream.h"
#include "mmv-stream-types.cuh"

// Every block of mul_mat_vec_stream norms and stages the whole input for itself, which is cheaper than a launch.
// The exception is a wide input of several tokens.

constexpr int MMV_STREAM_THREADS = 512;

extern __shared__ __align__(128) char mmv_stream_shared[];

// A pointer for an address in shared memory. With __cvta_shared_to_generic, nvcc 13.0 never finishes.
template <typename T>
static __device__ __forceinline__ T * mmv_stream_at(const uint32_t address) {
    return (T *) (mmv_stream_shared + int(address - uint32_t(__cvta_generic_to_shared(mmv_stream_shared))));
}

// Without a branch, which would keep the work before it from overlapping with the work after it.
static __device__ __forceinline__ void mmv_stream_store_if(const bool condition, const uint32_t address, const uint32_t value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.u32 [%1], %2; }" :: "r"(uint32_t(condition)), "r"(address), "r"(value) : "memory");
}

// The quantized input in shared memory: 8 bits for each column, then a scale for each 32.
struct mmv_stream_staged {
    uint32_t address; // aligned to 128 bytes
    uint32_t ncols;   // of all the tokens or experts

    static constexpr __host__ __device__ int size(const int ncols) { return GGML_PAD(ncols, 128) + GGML_PAD(ncols/8, 16); }

    // the order of the chunks of 16 columns spreads the threads of a warp over the banks
    __device__ uint32_t chunk(const uint32_t i) const { return address + 16*(i ^ ((i >> 3) & 3)); }
    __device__ uint32_t scale(const uint32_t i) const { return address + GGML_PAD(ncols, 128) + 4*(i/2); }

    // The first chunk of a unit. With quarters its chunks are every other one, else they are adjacent.
    static __device__ uint32_t first_chunk(const uint32_t unit, const bool quarters) { return quarters ? 8*(unit/2) + unit%2 : 4*unit; }
};

// A unit of the staged input, times factor.
template <typename unit>
static __device__ __forceinline__ void mmv_stream_get(mmv_stream_x & x, const uint32_t chunk, const uint32_t scale, const float factor) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const int4 q = *mmv_stream_at<int4>(chunk ^ (unit::quarters ? 32*j : 16*j));
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            x.q[4*j + k] = (&q.x)[k];
        }
    }
#pragma unroll
    for (int j = 0; j < (unit::quarters ? 4 : 2); ++j) {
        x.s[j] = mmv_stream_at<float>(scale)[j]*factor;
    }
    if (unit::interleaved) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            int * q = x.q + 8*(j/4) + j%4;

            const int first = q[0];
            q[0] = __byte_perm(first, q[4], 0x5140);
            q[4] = __byte_perm(first, q[4], 0x7362);
        }
    }
    if (unit::order != mmv_stream_defaults<false>::order) {
#pragma unroll
        for (int j = 0; j < 16; j += 2) {
            const int first = x.q[j];
            x.q[j + 0] = __byte_perm(first, x.q[j + 1], unit::order & 0xFFFF);
            x.q[j + 1] = __byte_perm(first, x.q[j + 1], unit::order >> 16);
        }
    }
    if (unit::minima) {
        int sums[2] = {};
#pragma unroll
        for (int j = 0; j < 16; ++j) {
            sums[j/8] = ggml_cuda_dp4a(x.q[j], 0x01010101, sums[j/8]);
        }
        x.s[2] = x.s[0]*sums[0];
        x.s[3] = x.s[1]*sums[1];
    }
}

// Quantizes 4 columns, of a block of 32 that 8 threads share. All the threads of a warp must call this.
static __device__ __forceinline__ uint32_t mmv_stream_quantize(const float4 v, float & scale) {
    const float top    = warp_reduce_max<8>(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    const float to_int = 127.0f/fmaxf(top, 1e-30f);

    // adding 1.5*2^23 leaves the rounded value in the lowest byte
    const auto byte = [&](const float f) { return __float_as_uint(fmaf(f, to_int, 12582912.0f)); };

    scale = top*(1.0f/127.0f);
    return __byte_perm(__byte_perm(byte(v.x), byte(v.y), 0x0040), __byte_perm(byte(v.z), byte(v.w), 0x0040), 0x5410);
}

static __device__ __forceinline__ float mmv_stream_squares(const float4 v) {
    return v.x*v.x + v.y*v.y + v.z*v.z + v.w*v.w;
}

// The threads are divided among NT tokens, and each warp has left a sum of squares.
template <int NT>
static __device__ __forceinline__ float mmv_stream_rms_factor(const uint32_t squares, const int token, const int ncols, const float eps) {
    constexpr int n = MMV_STREAM_THREADS/WARP_SIZE/NT/4;

    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < n; ++i) {
        const float4 v = mmv_stream_at<float4>(squares)[token*n + i];
        sum += (v.x + v.y) + (v.z + v.w);
    }
    return rsqrtf(sum/ncols + eps);
}

struct mmv_stream_quantize_args {
    const float4 * x;
    char         * staged;
    int            ncols; // of all the tokens
};

// Leaves in global memory what a block would stage for an input with no norm.
static __global__ void mmv_stream_quantize_input(const mmv_stream_quantize_args a) {
    ggml_cuda_pdl_lc();

    const mmv_stream_staged staged = {0, uint32_t(a.ncols)};
    const int               i      = blockIdx.x*blockDim.x + threadIdx.x;

    ggml_cuda_pdl_sync();

    float          scale;
    const uint32_t word = mmv_stream_quantize(i < a.ncols/4 ? __ldcg(a.x + i) : float4{}, scale);

    if (i < a.ncols/4) {
        ((uint32_t *) (a.staged + staged.chunk(i/4)))[i%4] = word;
        *(float *) (a.staged + staged.scale(i/4))          = scale;
    }
}

#ifdef AMPERE_MMA_AVAILABLE
// Stages an input that mmv_stream_quantize_input has left at from. wait() and asked() are as below.
template <typename Wait, typename Asked>
static __device__ __forceinline__ void mmv_stream_stage_copy(const mmv_stream_staged & staged, const char * from, const Wait & wait, const Asked & asked) {
    const int size = ggml_cuda_pin(mmv_stream_staged::size(staged.ncols));

    wait();
    for (int i = 16*threadIdx.x; i < size; i += 16*MMV_STREAM_THREADS) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(staged.address + i), "l"(from + i) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    asked();
    asm volatile("cp.async.wait_group 0;" ::: "memory");
}
#endif // AMPERE_MMA_AVAILABLE

// Stages an input that has this many norms: none, that of gain, or that of pre_gain too. The factor of the last norm is
// left for later, as sums at squares, which has room for two sums of each warp.
//
// The input begins at column skipped. Only gains are read before wait(). asked() is called once the first loads are on their way.
// With FLOATS nothing is quantized, and the order is that of mmv_half_place.
template <int NT, int LOADS, int NORMS, bool FLOATS, typename Wait, typename Asked>
static __device__ __forceinline__ void mmv_stream_stage(
        const mmv_stream_staged & staged, const mmv_stream_input & in, const uint32_t skipped, const uint32_t squares, const Wait & wait, const Asked & asked) {
    constexpr int BATCH  = LOADS >> NORMS;
    constexpr int STRIDE = MMV_STREAM_THREADS/(NORMS ? NT : 1);
    constexpr int WARPS  = MMV_STREAM_THREADS/WARP_SIZE;

    const int      token = threadIdx.x / STRIDE;
    const int      first = threadIdx.x % STRIDE;
    const int      n     = !NORMS ? staged.ncols/4 : token < in.ntokens ? uint32_t(in.ncols)/4 : 0;
    const uint32_t i0    = token*n + first;

    // these advance by a batch
    int      left     = ggml_cuda_pin(n - first);
    uint32_t to_word  = ggml_cuda_pin(FLOATS ? staged.address + 16*mmv_half_place(i0) : staged.chunk(i0/4) + 4*(i0%4));
    uint32_t to_scale = ggml_cuda_pin(staged.scale(i0/4));

    const float4 * from_x        = ggml_cuda_pin((const float4 *) in.x + (skipped/4 + i0));
    const float4 * from_residual = (const float4 *) in.residual + (skipped/4 + i0);
    const float4 * from_gain     = (const float4 *) in.gain     + first;
    const float4 * from_pre_gain = (const float4 *) in.pre_gain + first;
    float4       * to_sum        = (float4 *) in.sum + (skipped/4 + i0);

    float4 x[BATCH], residual[BATCH], gain[BATCH], pre_gain[BATCH];

    const auto load = [&](float4 (&out)[BATCH], const float4 * from, const int norms) {
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            out[j] = NORMS >= norms && j*STRIDE < left ? __ldcg(from + j*STRIDE) : float4{};
        }
    };
    const auto share = [&](const int set, const float sum) {
        mmv_stream_at<float>(squares)[set*WARPS + threadIdx.x/WARP_SIZE] = warp_reduce_sum(sum);
    };

    load(gain,     from_gain,     1);
    load(pre_gain, from_pre_gain, 2);
    if constexpr (NORMS > 0) {
#pragma unroll 1
        for (int i = BATCH*STRIDE; i < left; i += STRIDE) {
            asm volatile("prefetch.global.L2 [%0];" :: "l"(from_gain + i));
        }
    }

    wait();
    load(x,        from_x,        0);
    load(residual, from_residual, 2);
    asked();

    float pre_factor = 0.0f;
    if constexpr (NORMS == 2) {
        float sum = 0.0f;
#pragma unroll 1
        for (int i = BATCH*STRIDE; i < left; i += STRIDE) {
            sum += mmv_stream_squares(__ldcg(from_x + i));
        }
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            sum += mmv_stream_squares(x[j]);
        }
        share(1, sum);
        __syncthreads();
        pre_factor = mmv_stream_rms_factor<NT>(squares + 4*WARPS, token, in.ncols, in.pre_eps);
    }

    float sum = 0.0f;
    while (true) {
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            // the shuffles of two loads overlap
            if (j % 2 == 0 && j > 0 && !__any_sync(0xFFFFFFFF, j*STRIDE < left)) {
                break;
            }

            float4 v = x[j];
            if constexpr (NORMS == 2) {
                v = make_float4(residual[j].x + v.x*pre_factor*pre_gain[j].x, residual[j].y + v.y*pre_factor*pre_gain[j].y,
                                residual[j].z + v.z*pre_factor*pre_gain[j].z, residual[j].w + v.w*pre_factor*pre_gain[j].w);
                if (in.sum && blockIdx.x == 0 && j*STRIDE < left) {
                    to_sum[j*STRIDE] = v;
                }
            }
            if constexpr (NORMS > 0) {
                sum += mmv_stream_squares(v);
                v    = make_float4(v.x*gain[j].x, v.y*gain[j].y, v.z*gain[j].z, v.w*gain[j].w);
            }

            if constexpr (!FLOATS) {
                float          scale;
                const uint32_t word = mmv_stream_quantize(v, scale);

                mmv_stream_store_if(j*STRIDE < left, to_word  + 4*j*STRIDE, word);
                mmv_stream_store_if(j*STRIDE < left, to_scale + j*STRIDE/2, __float_as_uint(scale));
            } else if (j*STRIDE < left) {
                mmv_stream_at<float4>(to_word)[j*STRIDE] = v;
            }
        }

        left -= BATCH*STRIDE;
        if (!__any_sync(0xFFFFFFFF, left > 0)) {
            break;
        }
        to_word  += BATCH*STRIDE*(FLOATS ? 16 : 4);
        to_scale += BATCH*STRIDE/2;
        to_sum   += BATCH*STRIDE;
        load(x,        from_x        += BATCH*STRIDE, 0);
        load(gain,     from_gain     += BATCH*STRIDE, 1);
        load(residual, from_residual += BATCH*STRIDE, 2);
        load(pre_gain, from_pre_gain += BATCH*STRIDE, 2);
    }
    if constexpr (NORMS > 0) {
        share(0, sum);
    }
}
