#pragma once

#include "mmv-stream-types.cuh"

// The units of the rarer types. All but NVFP4 have one to three bits a weight, and blocks of 256, of which `part` is a
// quarter.
//
// In the IQ types, a group of 4 or 8 weights is an entry of a table. The threads of a warp ask for entries at random,
// which shared memory serves far faster than L1 does. So a block copies its type's table to the start of its own.

extern __shared__ __align__(128) char mmv_stream_shared[];

template <typename T>
static __device__ __forceinline__ T mmv_stream_entry(const uint32_t index) {
    return ((const T *) mmv_stream_shared)[index];
}

static __device__ __forceinline__ uint32_t mmv_stream_u16(const char * p) {
    return *(const uint16_t *) p;
}

// Byte i of an array of words.
static __device__ __forceinline__ uint32_t mmv_stream_byte(const uint32_t * words, const int i) {
    return __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
}

// Negates byte i if bit i of the signs is set. No magnitude is 0, so nothing carries into the next byte.
static __device__ __forceinline__ int mmv_stream_signed(const uint32_t magnitudes, const uint32_t signs) {
    const uint32_t ones = ((signs & 0xF) * 0x00204081) & 0x01010101;
    return (magnitudes ^ (ones * 0xFF)) + ones;
}

static __device__ __forceinline__ void mmv_stream_signed_group(int * q, const uint2 magnitudes, const uint32_t signs) {
    q[0] = mmv_stream_signed(magnitudes.x, signs);
    q[1] = mmv_stream_signed(magnitudes.y, signs >> 4);
}

// Seven signs are stored, and the eighth makes the number of negative weights even.
static __device__ __forceinline__ uint32_t mmv_stream_eight_signs(const uint32_t bits) {
    return (bits & 0x7F) | (__popc(bits & 0x7F) << 7);
}

// Eight weights of -1, 0 or 1, all shifted up or down by an eighth. The bytes are in eighths.
static __device__ __forceinline__ void mmv_stream_ternary_group(int * q, const uint32_t index, const bool down) {
    const uint32_t entry  = mmv_stream_entry<uint32_t>(index);  // nibbles of the weight plus 1
    const uint32_t offset = down ? 0x77777777 : 0x79797979;     // 128 - 8, and the shift

    q[0] = ((entry & 0x0F0F0F0F) * 8 + offset) ^ 0x80808080;
    q[1] = (((entry >> 4) & 0x0F0F0F0F) * 8 + offset) ^ 0x80808080;
}

// The scales of a unit, from fields of `bits` bits that each stand for an odd number.
template <int n, int bits = 4>
static __device__ __forceinline__ void mmv_stream_odd_scales(mmv_stream_w & w, const float d, const uint32_t fields) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
        w.s[i] = d * (2 * ((fields >> (bits * i)) % (1 << bits)) + 1);
    }
}

// As in Q6_K, a unit is the four runs of 16 columns that share 16 bytes.
template <>
struct mmv_stream_unit<GGML_TYPE_Q2_K> : mmv_stream_defaults<false> {
    static constexpr bool quarters       = true;
    static constexpr bool quarter_minima = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t pairs[4], fields[2], factors[1];
        mmv_stream_load_b4(fields, p + 8 * (part / 2));
        mmv_stream_load_b4(pairs, p + 16 + 16 * part);
        mmv_stream_load_b4(factors, p + 80);

        // a byte for each run, with its scale below its minimum
        const uint32_t mine = __byte_perm(fields[0], fields[1], 0x6420 + 0x1111 * (part % 2));
#pragma unroll
        for (int run = 0; run < 4; ++run) {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                w.q[4 * run + j] = (pairs[j] >> (2 * run)) & 0x03030303;
            }
            w.s[run] = mmv_stream_half(factors[0]) * ((mine >> (8 * run)) & 0xF);
        }
        w.minima         = (mine >> 4) & 0x0F0F0F0F;
        w.minimum_factor = -mmv_stream_half(factors[0] >> 16);
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_Q3_K> : mmv_stream_defaults<false> {
    static constexpr bool quarters = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t high[4], pairs[4], fields[3];
        mmv_stream_load_b2(high, p + 16 * (part % 2));
        mmv_stream_load_b2(pairs, p + 32 + 16 * part);
        mmv_stream_load_b2(fields, p + 96);

        // with the three bits at the top of a byte and the highest flipped, the byte is 32*(q - 4)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t flipped = ~high[j] >> (4 * (part / 2));
#pragma unroll
            for (int run = 0; run < 4; ++run) {
                const uint32_t low = run < 3 ? pairs[j] << (5 - 2 * run) : pairs[j] >> 1;
                w.q[4 * run + j]   = (low & 0x60606060) | ((flipped << (7 - run)) & 0x80808080);
            }
        }

        // a byte for each run, of 4 low bits and 2 high ones
        const uint32_t pick   = 0x6420 + 0x1111 * (part % 2);
        const uint32_t low    = __byte_perm(fields[0], fields[1], pick) >> (4 * (part / 2));
        const uint32_t top    = __byte_perm(fields[2], fields[2] >> 2, pick) >> (4 * (part / 2));
        const uint32_t scales = (low & 0x0F0F0F0F) | ((top << 4) & 0x30303030);

        const float d = mmv_stream_half(mmv_stream_u16(p + 108)) / 32;
#pragma unroll
        for (int run = 0; run < 4; ++run) {
            w.s[run] = d * (int(mmv_stream_byte(&scales, run)) - 32);
        }
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ1_S> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq1s_grid_gpu);

    static __device__ const void * table() { return iq1s_grid_gpu; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2];
        mmv_stream_load_b2(indices, p + 2 + 8 * part);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const uint32_t fields =
                mmv_stream_u16(p + 34 + 4 * part + 2 * h);  // 4 x 3 bits of indices, the scale, the shift
#pragma unroll
            for (int g = 0; g < 4; ++g) {
                mmv_stream_ternary_group(w.q + 8 * h + 2 * g,
                                         mmv_stream_byte(indices, 4 * h + g) | ((fields >> (3 * g)) & 7) << 8,
                                         fields >> 15);
            }
            w.s[h] = mmv_stream_half(mmv_stream_u16(p)) / 8 * (2 * ((fields >> 12) & 7) + 1);
        }
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ1_M> : mmv_stream_defaults<false> {
    static constexpr bool four_scales = true;
    static constexpr int  table_size  = sizeof(iq1s_grid_gpu);

    static __device__ const void * table() { return iq1s_grid_gpu; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2], nibbles[1], fields[2];
        mmv_stream_load_b4(indices, p + 8 * part);
        mmv_stream_load_b4(nibbles, p + 32 + 4 * part);  // 3 bits of an index, and the shift
        mmv_stream_load_b4(fields, p + 48);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t nibble = nibbles[0] >> (4 * g);
            mmv_stream_ternary_group(w.q + 2 * g, mmv_stream_byte(indices, g) | (nibble & 7) << 8, nibble & 8);
        }

        // the block's factor is spread over the top nibbles of the four parts' scales
        const uint32_t d = ((fields[0] >> 12) & 0xF) | ((fields[0] >> 24) & 0xF0) | ((fields[1] >> 4) & 0xF00) |
                           ((fields[1] >> 16) & 0xF000);
        mmv_stream_odd_scales<4, 3>(w, mmv_stream_half(d) / 8, mmv_stream_u16(p + 48 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_XXS> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq2xxs_grid);

    static __device__ const void * table() { return iq2xxs_grid; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t raw[4];  // for each half a word of indices, and one of 4 x 7 signs and the scale
        mmv_stream_load_b2(raw, p + 2 + 16 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t * half = raw + 2 * (g / 4);
            mmv_stream_signed_group(w.q + 2 * g, mmv_stream_entry<uint2>(mmv_stream_byte(half, g % 4)),
                                    mmv_stream_eight_signs(half[1] >> (7 * (g % 4))));
        }
        mmv_stream_odd_scales<2>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, (raw[1] >> 28) | (raw[3] >> 28) << 4);
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_XS> : mmv_stream_defaults<false> {
    static constexpr bool four_scales = true;
    static constexpr int  table_size  = sizeof(iq2xs_grid);

    static __device__ const void * table() { return iq2xs_grid; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t raw[4];  // for each group 9 bits of an index and 7 signs
        mmv_stream_load_b2(raw, p + 2 + 16 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t code = raw[g / 2] >> (16 * (g % 2));
            mmv_stream_signed_group(w.q + 2 * g, mmv_stream_entry<uint2>(code & 0x1FF),
                                    mmv_stream_eight_signs(code >> 9));
        }
        mmv_stream_odd_scales<4>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, mmv_stream_u16(p + 66 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_S> : mmv_stream_defaults<false> {
    static constexpr bool four_scales = true;
    static constexpr int  table_size  = sizeof(iq2s_grid);

    static __device__ const void * table() { return iq2s_grid; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2], signs[2];
        mmv_stream_load_b2(indices, p + 2 + 8 * part);
        mmv_stream_load_b2(signs, p + 34 + 8 * part);

        const uint32_t high = mmv_stream_u16(p + 66 + 2 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t index = mmv_stream_byte(indices, g) | ((high >> (2 * g)) & 3) << 8;
            mmv_stream_signed_group(w.q + 2 * g, mmv_stream_entry<uint2>(index), signs[g / 4] >> (8 * (g % 4)));
        }
        mmv_stream_odd_scales<4>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, mmv_stream_u16(p + 74 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ3_XXS> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq3xxs_grid);

    static __device__ const void * table() { return iq3xxs_grid; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[4], fields[2];  // for each half 4 x 7 signs and the scale
        mmv_stream_load_b2(indices, p + 2 + 16 * part);
        mmv_stream_load_b2(fields, p + 66 + 8 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint2 magnitudes = { mmv_stream_entry<uint32_t>(mmv_stream_byte(indices, 2 * g)),
                                       mmv_stream_entry<uint32_t>(mmv_stream_byte(indices, 2 * g + 1)) };
            mmv_stream_signed_group(w.q + 2 * g, magnitudes, mmv_stream_eight_signs(fields[g / 4] >> (7 * (g % 4))));
        }
        mmv_stream_odd_scales<2>(w, mmv_stream_half(mmv_stream_u16(p)) / 4, (fields[0] >> 28) | (fields[1] >> 28) << 4);
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ3_S> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq3s_grid);

    static __device__ const void * table() { return iq3s_grid; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[4], signs[2];
        mmv_stream_load_b2(indices, p + 2 + 16 * part);
        mmv_stream_load_b2(signs, p + 74 + 8 * part);

        const uint32_t high = mmv_stream_u16(p + 66 + 2 * part);
#pragma unroll
        for (int j = 0; j < 16; ++j) {
            const uint32_t index = mmv_stream_byte(indices, j) | ((high >> j) & 1) << 8;
            w.q[j]               = mmv_stream_signed(mmv_stream_entry<uint32_t>(index), signs[j / 8] >> (4 * (j % 8)));
        }
        mmv_stream_odd_scales<2>(w, mmv_stream_half(mmv_stream_u16(p)), uint8_t(p[106 + part]));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_NVFP4> : mmv_stream_defaults<false> {
    static constexpr bool four_scales = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[9];
        mmv_stream_load_b4(raw, p);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            // the low nibbles of a run of 16 are its first 8 weights
            int looked_up[5];
            mmv_stream_look_up(looked_up, raw[1 + j], 0x0C08060403020100, 0x0C08060403020100, 1, 0x80808080);
            w.q[4 * (j / 2) + j % 2 + 0] = __byte_perm(looked_up[0], looked_up[4], 0x6420) ^ 0x80808080;
            w.q[4 * (j / 2) + j % 2 + 2] = __byte_perm(looked_up[0], looked_up[4], 0x7531) ^ 0x80808080;
        }
#pragma unroll
        for (int run = 0; run < 4; ++run) {
            // moved into a half, the 7 bits are 2^-8 of their value, and the table is doubled
            const uint32_t bits = (raw[0] >> (8 * run)) & 0x7F;
            w.s[run]            = bits == 0x7F ? 0.0f : 128.0f * mmv_stream_half(bits << 7);
        }
    }
};

// clang-format off
#define MMV_STREAM_TABLE_TYPES(X) \
    X(GGML_TYPE_IQ1_S) X(GGML_TYPE_IQ1_M) X(GGML_TYPE_IQ2_XXS) X(GGML_TYPE_IQ2_XS) X(GGML_TYPE_IQ2_S) \
    X(GGML_TYPE_IQ3_XXS) X(GGML_TYPE_IQ3_S)

#define MMV_STREAM_SMALL_TYPES(X) X(GGML_TYPE_Q2_K) X(GGML_TYPE_Q3_K) X(GGML_TYPE_NVFP4) MMV_STREAM_TABLE_TYPES(X)
// clang-format on

// The whole block copies the table of a type. It is a constant, so this may come before the wait.
static __device__ __forceinline__ void mmv_stream_copy_table(const ggml_type type, const int size) {
    const void * table = nullptr;
#define MMV_STREAM_CASE(name) table = type == name ? mmv_stream_unit<name>::table() : table;
    MMV_STREAM_TABLE_TYPES(MMV_STREAM_CASE)
#undef MMV_STREAM_CASE

#pragma unroll 4
    for (int i = threadIdx.x; i < size / 4; i += blockDim.x) {
        ((uint32_t *) mmv_stream_shared)[i] = ((const uint32_t *) table)[i];
    }
}
