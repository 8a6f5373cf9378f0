#pragma once

// The decoders. To the product, every type is codes with a scale and an offset for each run of 16 or 32:
//
//   weight = scale * code + offset
//
// Four threads share 256 columns of a row, in 16 steps of 16 columns. A decoder has two functions:
//
//   codes(row, step)   columns 16 * step + 4 * row.quarter + { 0, 2 } and { 1, 3 }, as two pairs of bfloat16
//   scale(row, i)      the scale and the offset of run runs / 4 * row.quarter + i
//
// Codes count in units of 2^-133, the smallest bfloat16. So an unsigned byte is its own code, with no conversion.
// A type with no runs has no scale(), and its codes are the weights.

#include "batch-args.cuh"
#include "vecdotq.cuh"

// 256 columns of one row in shared memory, as GGUF stores them, at an address that is a multiple of align.
template <int align>
struct batch_row {
    const char * shared;
    int          start;
    int          quarter;
    int          table_at;  // for the types that have one

    // Steps that share a word load it once. All offsets are constants, so this is only a few registers.
    mutable uint32_t kept[17];
    mutable uint32_t loaded = 0;

    template <typename T>
    __device__ T get(const int offset) const {
        return *(const T *) (shared + start + offset);
    }

    __device__ uint32_t look_up(const int index) const { return ((const uint32_t *) (shared + table_at))[index]; }

    __device__ float half_at(const int offset) const { return __half2float(get<half>(offset)); }

    // This thread's four of the 16 bytes at this offset.
    __device__ __forceinline__ uint32_t word(const int offset) const {
        if (!(loaded >> offset / 16 & 1)) {
            const int        odd   = align >= 4 ? offset % 4 : start % 4u + offset % 4;
            const int        first = align >= 4 ? start : (start & ~3) + (odd & 4);
            const uint32_t * words = (const uint32_t *) (shared + first) + offset / 4 + quarter;

            kept[offset / 16] = align >= 4 && odd == 0 ? words[0] : __funnelshift_r(words[0], words[1], 8 * odd);
            loaded |= 1 << offset / 16;
        }
        return kept[offset / 16];
    }

    __device__ uint32_t nibbles(const int offset, const int high) const {
        return word(offset) >> 4 * high & 0x0F0F0F0F;
    }
};

// align holds for every row whose width is a multiple of 64 columns.
template <typename block, int block_columns, int align_, int run_columns = 32>
struct batch_layout {
    static constexpr int  bytes  = BATCH_COLUMNS / block_columns * sizeof(block);
    static constexpr int  align  = align_;
    static constexpr int  runs   = BATCH_COLUMNS / run_columns;
    static constexpr bool ragged = block_columns < BATCH_COLUMNS;  // a row may end within a unit

    static constexpr int table_bytes = 0;

    using row = batch_row<align>;
};

// The same bits of each byte of a word, as codes.
static __device__ __forceinline__ uint2 batch_mask_bytes(const uint32_t word, const uint32_t mask) {
    return make_uint2(word & 0x00010001 * mask, word >> 8 & 0x00010001 * mask);
}

// Whole bytes as codes.
static __device__ __forceinline__ uint2 batch_spread_bytes(const uint32_t bytes) {
    return make_uint2(bytes & 0x00FF00FF, __byte_perm(bytes, 0, 0x4341));
}

static __device__ __forceinline__ float2 batch_centred(const float scale, const int zero) {
    return make_float2(scale, -zero * scale);
}

// The scale will be rounded to bfloat16, which would move all the weights of a run the same way. An input whose mean is
// not 0 adds that up. So the offset takes the error back at the middle code.
static __device__ __forceinline__ float2 batch_with_minimum(const float scale, const float minimum,
                                                            const float middle) {
    const float rounded = __bfloat162float(__float2bfloat16_rn(scale));
    return make_float2(rounded, middle * (scale - rounded) - minimum);
}

// Moves one or two bits of each byte of a word.
static __device__ __forceinline__ uint32_t batch_move_bits(const uint32_t word, const int from, const int to,
                                                           const int count) {
    return (from < to ? word << (to - from) : word >> (from - to)) & 0x01010101 * ((1 << count) - 1) << to;
}

template <ggml_type type>
struct batch_decoder;

template <>
struct batch_decoder<GGML_TYPE_Q4_0> : batch_layout<block_q4_0, 32, 4> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_mask_bytes(r.word(step / 2 * 18 + 2) >> step % 2 * 4, 0x0F);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_centred(r.half_at(36 * r.quarter + 18 * i), 8);
    }
};

template <>
struct batch_decoder<GGML_TYPE_Q5_0> : batch_layout<block_q5_0, 32, 4> {
    static __device__ uint2 codes(const row & r, const int step) {
        const uint32_t fifth = r.get<uint16_t>(step / 2 * 22 + 2 + step % 2 * 2) >> 4 * r.quarter & 0xF;
        return batch_spread_bytes(r.nibbles(step / 2 * 22 + 6, step % 2) | (fifth * 0x02040810 & 0x10101010));
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_centred(r.half_at(44 * r.quarter + 22 * i), 16);
    }
};

template <>
struct batch_decoder<GGML_TYPE_Q8_0> : batch_layout<block_q8_0, 32, 4> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_bytes(r.word(step / 2 * 34 + 2 + step % 2 * 16) ^ 0x80808080);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_centred(r.half_at(68 * r.quarter + 34 * i), 128);
    }
};

template <>
struct batch_decoder<GGML_TYPE_Q2_K> : batch_layout<block_q2_K, 256, 4, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_mask_bytes(r.word(16 + step / 8 * 32 + step % 2 * 16) >> step % 8 / 2 * 2, 3);
    }

    static __device__ float2 scale(const row & r, const int i) {
        const uint32_t both = r.word(0) >> 8 * i;
        return batch_with_minimum(r.half_at(80) * (both & 0xF), r.half_at(82) * (both >> 4 & 0xF), 1.5f);
    }
};

template <>
struct batch_decoder<GGML_TYPE_Q3_K> : batch_layout<block_q3_K, 256, 2, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_bytes(batch_move_bits(r.word(32 + step / 8 * 32 + step % 2 * 16), step % 8 / 2 * 2, 0, 2) |
                                  batch_move_bits(r.word(step % 2 * 16), step / 2, 2, 1));
    }

    static __device__ float2 scale(const row & r, const int i) {
        const int low  = r.get<uint8_t>(96 + r.quarter % 2 * 4 + i) >> r.quarter / 2 * 4 & 0xF;
        const int high = r.get<uint8_t>(104 + i) >> 2 * r.quarter & 3;
        return batch_centred(r.half_at(108) * (16 * high + low - 32), 4);
    }
};

// The 6-bit scales and minima of Q4_K and Q5_K.
static __device__ __forceinline__ float2 batch_scale_k(const batch_row<16> & r, const int i, const float middle) {
    const uint4    head  = r.get<uint4>(0);
    const uint32_t pick  = r.quarter % 2 ? 0x7632 : 0x5410;  // two scales, then two minima
    const uint32_t first = __byte_perm(head.y, head.z, pick);
    const uint32_t later = (__byte_perm(head.w, head.w >> 4, pick) & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    const uint32_t six   = r.quarter < 2 ? first & 0x3F3F3F3F : later;

    return batch_with_minimum(__half2float(__ushort_as_half(head.x)) * __byte_perm(six, 0, 0x4440 + i),
                              __half2float(__ushort_as_half(head.x >> 16)) * __byte_perm(six, 0, 0x4442 + i), middle);
}

// High nibbles stay where they are, as codes that are 16 times as large.
template <>
struct batch_decoder<GGML_TYPE_Q4_K> : batch_layout<block_q4_K, 256, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_mask_bytes(r.word(16 + step / 4 * 32 + step % 2 * 16), step / 2 % 2 ? 0xF0 : 0x0F);
    }

    static __device__ float2 scale(const row & r, const int i) {
        const float2 s = batch_scale_k(r, i, 7.5f);
        return make_float2(i ? s.x / 16 : s.x, s.y);
    }
};

template <>
struct batch_decoder<GGML_TYPE_Q5_K> : batch_layout<block_q5_K, 256, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_bytes(r.nibbles(48 + step / 4 * 32 + step % 2 * 16, step / 2 % 2) |
                                  batch_move_bits(r.word(16 + step % 2 * 16), step / 2, 4, 1));
    }

    static __device__ float2 scale(const row & r, const int i) { return batch_scale_k(r, i, 15.5f); }
};

template <>
struct batch_decoder<GGML_TYPE_Q6_K> : batch_layout<block_q6_K, 256, 2, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_bytes(r.nibbles(step / 8 * 64 + step % 4 * 16, step / 4 % 2) |
                                  batch_move_bits(r.word(128 + step / 8 * 32 + step % 2 * 16), step % 8 / 2 * 2, 4, 2));
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_centred(r.half_at(208) * r.get<int8_t>(192 + 4 * r.quarter + i), 32);
    }
};

static __device__ __forceinline__ uint2 batch_look_up_iq4(const uint32_t word, const int high) {
    const int2 values = get_int_from_table_16(word, kvalues_iq4nl);
    return batch_spread_bytes((high ? values.y : values.x) ^ 0x80808080);
}

template <>
struct batch_decoder<GGML_TYPE_IQ4_NL> : batch_layout<block_iq4_nl, 32, 4> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_look_up_iq4(r.word(step / 2 * 18 + 2), step % 2);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return batch_centred(r.half_at(36 * r.quarter + 18 * i), 128);
    }
};

template <>
struct batch_decoder<GGML_TYPE_IQ4_XS> : batch_layout<block_iq4_xs, 256, 8> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_look_up_iq4(r.word(8 + step / 2 * 16), step % 2);
    }

    static __device__ float2 scale(const row & r, const int i) {
        const uint2 head = r.get<uint2>(0);
        const int   run  = 2 * r.quarter + i;
        const int   six  = (head.y >> 4 * run & 0xF) | (head.x >> (16 + 2 * run) & 3) << 4;
        return batch_centred(__half2float(__ushort_as_half(head.x)) * (six - 32), 128);
    }
};

// A nibble is a small float. With its sign at bit 15 and the rest at bits 6 to 8, it is a code 128 times as large.
static __device__ __forceinline__ uint2 batch_spread_fp4(const uint32_t word, const int high) {
    const uint2 pairs = batch_mask_bytes(word >> high * 4, 0x0F);
    return make_uint2(pairs.x * 0x1040 & 0x81C081C0, pairs.y * 0x1040 & 0x81C081C0);
}

template <>
struct batch_decoder<GGML_TYPE_MXFP4> : batch_layout<block_mxfp4, 32, 2> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_fp4(r.word(step / 2 * 17 + 1), step % 2);
    }

    static __device__ float2 scale(const row & r, const int i) {
        return make_float2(__uint_as_float(r.get<uint8_t>(34 * r.quarter + 17 * i) << 23) / 128, 0.0f);
    }
};

// The low nibbles of a run are its first 8 weights.
template <>
struct batch_decoder<GGML_TYPE_NVFP4> : batch_layout<block_nvfp4, 64, 4, 16> {
    static __device__ uint2 codes(const row & r, const int step) {
        return batch_spread_fp4(r.get<uint32_t>(step / 4 * 36 + 4 + step % 4 * 8 + r.quarter % 2 * 4), r.quarter / 2);
    }

    // moved into a half, the 7 bits are 2^-8 of their value
    static __device__ float2 scale(const row & r, const int i) {
        const uint32_t bits = r.get<uint32_t>(36 * r.quarter) >> 8 * i & 0x7F;
        return make_float2(bits == 0x7F ? 0.0f : 2 * __half2float(__ushort_as_half(bits << 7)), 0.0f);
    }
};

struct batch_halves : batch_layout<uint16_t, 1, 16> {
    static constexpr int runs = 0;
};

template <>
struct batch_decoder<GGML_TYPE_BF16> : batch_halves {
    static __device__ uint2 codes(const row & r, const int step) {
        const uint2 four = r.get<uint2>(32 * step + 8 * r.quarter);
        return make_uint2(__byte_perm(four.x, four.y, 0x5410), __byte_perm(four.x, four.y, 0x7632));
    }
};

// These are rounded as the input is. Most come from bfloat16, and so lose nothing.
template <>
struct batch_decoder<GGML_TYPE_F16> : batch_halves {
    static __device__ uint32_t rounded(const uint32_t pair) {
        const nv_bfloat162 both = __float22bfloat162_rn(__half22float2((const half2 &) pair));
        return (const uint32_t &) both;
    }

    static __device__ uint2 codes(const row & r, const int step) {
        const uint2 pairs = batch_decoder<GGML_TYPE_BF16>::codes(r, step);
        return make_uint2(rounded(pairs.x), rounded(pairs.y));
    }
};
