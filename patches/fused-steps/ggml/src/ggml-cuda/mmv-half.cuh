#pragma once

// F16 and BF16 weights times the floats of one token, which are not rounded.

#include "common.cuh"

// A chunk is 8 columns, or 16 bytes of a row. A thread of mul_mat_vec_stream has so many of them, and twice as many if
// a row is too wide for that.
constexpr int MMV_HALF_CHUNKS = 4;

template <ggml_type type>
static __device__ __forceinline__ float4 mmv_half_unpack(const uint32_t low, const uint32_t high) {
    const auto value = [](const uint32_t bits, const int half) {
        return type == GGML_TYPE_F16 ? __half2float(__ushort_as_half(bits >> (16 * half))) :
                                       __uint_as_float(half ? bits & 0xFFFF0000 : bits << 16);
    };
    return make_float4(value(low, 0), value(low, 1), value(high, 0), value(high, 1));
}

static __device__ __forceinline__ float mmv_half_dot(const float4 a, const float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Where the staged input has these four columns: of eight chunks come the first halves, and then the second.
static __device__ __forceinline__ uint32_t mmv_half_place(const uint32_t i) {
    return i / 16 * 16 + i % 2 * 8 + i % 16 / 2;
}

// The columns of the input that one thread multiplies. Eight threads take adjacent chunks in turn, so that they read
// different banks.
template <int CHUNKS>
struct mmv_half_input {
    const int first;  // chunk
    const int count;  // of those that lie within the row

    float4 x[2 * CHUNKS];

    __device__ mmv_half_input(const int lane, const int ncols) :
        first(lane / 8 * 8 * CHUNKS + lane % 8), count(ncols / 64 - lane / 8 * CHUNKS) {}

    // From a row of the staged input.
    __device__ void load(const float4 * row) {
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; ++i) {
            x[i] = i / 2 < count ? row[mmv_half_place(2 * first) + 8 * i] : float4{};
        }
    }

    // With the weights of a row, from the thread's first chunk on.
    template <ggml_type type>
    __device__ float dot(const uint4 * weights) const {
        float sum = 0.0f;
#pragma unroll
        for (int j = 0; j < CHUNKS; ++j) {
            const uint4 w = j < count ? weights[8 * j] : uint4{};

            sum += mmv_half_dot(mmv_half_unpack<type>(w.x, w.y), x[2 * j]) +
                   mmv_half_dot(mmv_half_unpack<type>(w.z, w.w), x[2 * j + 1]);
        }
        return sum;
    }
};
