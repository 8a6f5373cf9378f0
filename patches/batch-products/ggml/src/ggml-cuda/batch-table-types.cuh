#pragma once

// The decoders of the types that look their values up in a table, which the kernel keeps in shared memory.
//
// A thread's four columns are half of an entry of eight, or one entry of four. Signs go into the codes.

#include "batch-types.cuh"

template <typename block, int run_columns, int table_bytes_>
struct batch_table_layout : batch_layout<block, 256, 2, run_columns> {
    static constexpr int table_bytes = table_bytes_;
};

// Four bytes as codes, with the lowest four of these signs.
static __device__ __forceinline__ uint2 batch_signed_bytes(const uint32_t bytes, const uint32_t signs) {
    const uint2    codes  = batch_spread_bytes(bytes);
    const uint32_t spread = (signs & 0xF) * 0x10004000;
    return make_uint2(codes.x | (2 * spread & 0x80008000), codes.y | (spread & 0x80008000));
}

// This thread's of eight signs, of which the last is implied by the lowest seven.
static __device__ __forceinline__ uint32_t batch_even_signs(const batch_row<2> & r, const uint32_t bits) {
    const uint32_t seven = bits & 0x7F;
    return (seven | __popc(seven) << 7) >> r.quarter % 2 * 4;
}

// The same for a step, from a word with those of a run of 32.
static __device__ __forceinline__ uint32_t batch_run_signs(const batch_row<2> & r, const int offset, const int step) {
    const uint32_t word = r.get<uint16_t>(offset) | r.get<uint16_t>(offset + 2) << 16;
    return batch_even_signs(r, word >> (step % 2 * 14 + r.quarter / 2 * 7));
}

// The scale of a run, from two nibbles a byte.
static __device__ __forceinline__ float2 batch_odd_scale(const batch_row<2> & r, const int offset, const int nibble,
                                                         const float unit) {
    return make_float2(r.half_at(0) * unit * (2 * (r.get<uint8_t>(offset + nibble / 2) >> nibble % 2 * 4 & 0xF) + 1),
                       0.0f);
}

template <>
struct batch_decoder<GGML_TYPE_IQ2_XXS> : batch_table_layout<block_iq2_xxs, 32, 2048> {
    static __device__ const void * table() { return iq2xxs_grid; }

    static __device__ uint2 codes(const row & r, const int step) {
        const int entry = r.get<uint8_t>(2 + step / 2 * 8 + step % 2 * 2 + r.quarter / 2);
        return batch_signed_bytes(r.look_up(2 * entry + r.quarter % 2), batch_run_signs(r, 6 + step / 2 * 8, step));
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_odd_scale(r, 9 + 16 * r.quarter + 8 * i, 1, 0.125f);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ2_XS> : batch_table_layout<block_iq2_xs, 16, 4096> {
    static __device__ const void * table() { return iq2xs_grid; }

    static __device__ uint2 codes(const row & r, const int step) {
        const uint32_t both = r.get<uint16_t>(2 + 4 * step + r.quarter / 2 * 2);
        return batch_signed_bytes(r.look_up(2 * (both & 511) + r.quarter % 2), batch_even_signs(r, both >> 9));
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_odd_scale(r, 66 + 2 * r.quarter, i, 0.125f);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ2_S> : batch_table_layout<block_iq2_s, 16, 8192> {
    static __device__ const void * table() { return iq2s_grid; }

    static __device__ uint2 codes(const row & r, const int step) {
        const int high  = r.get<uint8_t>(66 + step / 2) >> (step % 2 * 4 + r.quarter / 2 * 2) & 3;
        const int entry = r.get<uint8_t>(2 + 2 * step + r.quarter / 2) + 256 * high;
        return batch_signed_bytes(r.look_up(2 * entry + r.quarter % 2),
                                  r.get<uint16_t>(34 + 2 * step) >> 4 * r.quarter);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_odd_scale(r, 74 + 2 * r.quarter, i, 0.125f);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ3_XXS> : batch_table_layout<block_iq3_xxs, 32, 1024> {
    static __device__ const void * table() { return iq3xxs_grid; }

    static __device__ uint2 codes(const row & r, const int step) {
        return batch_signed_bytes(r.look_up(r.get<uint8_t>(2 + 4 * step + r.quarter)),
                                  batch_run_signs(r, 66 + step / 2 * 4, step));
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_odd_scale(r, 69 + 8 * r.quarter + 4 * i, 1, 0.25f);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ3_S> : batch_table_layout<block_iq3_s, 32, 2048> {
    static __device__ const void * table() { return iq3s_grid; }

    static __device__ uint2 codes(const row & r, const int step) {
        const int high = r.get<uint8_t>(66 + step / 2) >> (step % 2 * 4 + r.quarter) & 1;
        return batch_signed_bytes(r.look_up(r.get<uint8_t>(2 + 4 * step + r.quarter) + 256 * high),
                                  r.get<uint16_t>(74 + 2 * step) >> 4 * r.quarter);
    }

    static __device__ float2 scale(const row & r, const int i) { return batch_odd_scale(r, 106 + r.quarter, i, 1.0f); }
};

// The values of IQ1 are -1, 0 and 1, moved up or down by an eighth. As codes they count in eighths, from -9.
static __device__ __forceinline__ uint2 batch_ternary(const batch_row<2> & r, const int entry, const bool down) {
    const uint32_t values = r.look_up(entry) >> r.quarter % 2 * 4 & 0x03030303;
    return batch_spread_bytes(8 * values + (down ? 0 : 0x02020202));
}

static __device__ __forceinline__ float2 batch_ternary_scale(const float of_block, const uint32_t bits) {
    const float eighth = of_block / 8 * (2 * (bits & 7) + 1);
    return batch_with_minimum(eighth, 9 * eighth, 9.0f);
}

template <>
struct batch_decoder<GGML_TYPE_IQ1_S> : batch_table_layout<block_iq1_s, 32, 8192> {
    static __device__ const void * table() { return iq1s_grid_gpu; }

    static __device__ uint2 codes(const row & r, const int step) {
        const uint32_t run  = r.get<uint16_t>(34 + step / 2 * 2);
        const int      high = run >> (step % 2 * 6 + r.quarter / 2 * 3) & 7;
        return batch_ternary(r, r.get<uint8_t>(2 + 2 * step + r.quarter / 2) + 256 * high, run & 0x8000);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_ternary_scale(r.half_at(0), r.get<uint16_t>(34 + 4 * r.quarter + 2 * i) >> 12);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ1_M> : batch_table_layout<block_iq1_m, 16, 8192> {
    static __device__ const void * table() { return iq1s_grid_gpu; }

    static __device__ uint2 codes(const row & r, const int step) {
        const uint32_t high = r.get<uint8_t>(32 + step) >> r.quarter / 2 * 4;
        return batch_ternary(r, r.get<uint8_t>(2 * step + r.quarter / 2) + 256 * (high & 7), high & 8);
    }

    // the block's scale is spread over the top nibbles of those of its runs
    static __device__ float2 scale(const row & r, const int i) {
        uint16_t bits = 0;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            bits |= r.get<uint16_t>(48 + 2 * k) >> 12 << 4 * k;
        }
        return batch_ternary_scale(__half2float(__ushort_as_half(bits)), r.get<uint16_t>(48 + 2 * r.quarter) >> 3 * i);
    }
};
