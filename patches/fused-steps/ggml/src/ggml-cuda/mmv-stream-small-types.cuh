#pragma once

#include "mmv-stream-types.cuh"

// The units of the rarer types. All but NVFP4 have one to three bits a weight, and blocks of 256, of which `part` is a
// quarter.
//
// In the IQ types, a group of 4 or 8 weights is an entry of a table. The threads of a warp ask for entries at random,
// which shared memory serves far faster than L1 does. So a block copies its type's table to the start of its own.
// Unpacking takes these types longer than reading does, so an entry is one word, and signs cost few instructions.

extern __shared__ __align__(128) char mmv_stream_shared[];

static __device__ __forceinline__ uint32_t mmv_stream_entry(const uint32_t index) {
    return ((const uint32_t *) mmv_stream_shared)[index];
}

static __device__ __forceinline__ uint32_t mmv_stream_u16(const char * p) {
    return *(const uint16_t *) p;
}

// Byte i of an array of words.
static __device__ __forceinline__ uint32_t mmv_stream_byte(const uint32_t * words, const int i) {
    return __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
}

// Eight weights, each the byte of `values` that a nibble selects.
static __device__ __forceinline__ void mmv_stream_select_group(int * q, const uint64_t values, const uint32_t nibbles) {
    q[0] = mmv_stream_pick(values, nibbles);
    q[1] = mmv_stream_pick(values, nibbles >> 16);
}

// An entry of IQ1 has a nibble for each weight of -1, 0 or 1. They are shifted up or down by an eighth.
struct mmv_stream_iq1 : mmv_stream_defaults<false> {
    static constexpr uint32_t order      = 0x73625140;
    static constexpr int      table_size = sizeof(iq1s_grid_gpu);

    static __device__ uint32_t table(const int i) { return iq1s_grid_gpu[i]; }

    // in eighths
    static __device__ __forceinline__ void group(int * q, const uint32_t index, const bool down) {
        mmv_stream_select_group(q, down ? 0x07FFF7 : 0x0901F9, mmv_stream_entry(index));
    }
};

// The magnitudes of IQ2 are 0x08, 0x19 and 0x2B, so their high nibbles tell them apart. An entry keeps those, and a
// sign adds 4. One product spreads the signs over the nibbles, and the weights take the order in which they land.
template <uint32_t weight_order>
struct mmv_stream_iq2 : mmv_stream_defaults<false> {
    static constexpr uint32_t order  = weight_order;
    static constexpr uint64_t values = 0x00D5E7F8002B1908;

    static __device__ __forceinline__ uint32_t entry_of(const uint64_t magnitudes) {
        uint32_t entry = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            entry |= (magnitudes >> (8 * ((order >> (4 * i)) & 7) + 4) & 3) << (4 * i);
        }
        return entry;
    }
};

// Seven signs are stored, and the eighth makes the number of negative weights even.
struct mmv_stream_iq2_even : mmv_stream_iq2<0x75140362> {
    static __device__ __forceinline__ void group(int * q, const uint32_t index, const uint32_t signs) {
        const uint32_t spread = signs * 0x00204081 + (__popc(signs) << 30);
        mmv_stream_select_group(q, values, mmv_stream_entry(index) | (spread & 0x44444444));
    }
};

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
struct mmv_stream_unit<GGML_TYPE_IQ1_S> : mmv_stream_iq1 {
    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2];
        mmv_stream_load_b2(indices, p + 2 + 8 * part);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const uint32_t fields =
                mmv_stream_u16(p + 34 + 4 * part + 2 * h);  // 4 x 3 bits of indices, the scale, the shift
#pragma unroll
            for (int g = 0; g < 4; ++g) {
                group(w.q + 8 * h + 2 * g, mmv_stream_byte(indices, 4 * h + g) | ((fields >> (3 * g)) & 7) << 8,
                      fields >> 15);
            }
            w.s[h] = mmv_stream_half(mmv_stream_u16(p)) / 8 * (2 * ((fields >> 12) & 7) + 1);
        }
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ1_M> : mmv_stream_iq1 {
    static constexpr bool four_scales = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2], nibbles[1], fields[2];
        mmv_stream_load_b4(indices, p + 8 * part);
        mmv_stream_load_b4(nibbles, p + 32 + 4 * part);  // 3 bits of an index, and the shift
        mmv_stream_load_b4(fields, p + 48);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t nibble = nibbles[0] >> (4 * g);
            group(w.q + 2 * g, mmv_stream_byte(indices, g) | (nibble & 7) << 8, nibble & 8);
        }

        // the block's factor is spread over the top nibbles of the four parts' scales
        const uint32_t d = ((fields[0] >> 12) & 0xF) | ((fields[0] >> 24) & 0xF0) | ((fields[1] >> 4) & 0xF00) |
                           ((fields[1] >> 16) & 0xF000);
        mmv_stream_odd_scales<4, 3>(w, mmv_stream_half(d) / 8, mmv_stream_u16(p + 48 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_XXS> : mmv_stream_iq2_even {
    static constexpr int table_size = sizeof(iq2xxs_grid) / 2;

    static __device__ uint32_t table(const int i) { return entry_of(iq2xxs_grid[i]); }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t raw[4];  // for each half a word of indices, and one of 4 x 7 signs and the scale
        mmv_stream_load_b2(raw, p + 2 + 16 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t * half = raw + 2 * (g / 4);
            group(w.q + 2 * g, mmv_stream_byte(half, g % 4), (half[1] >> (7 * (g % 4))) & 0x7F);
        }
        mmv_stream_odd_scales<2>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, (raw[1] >> 28) | (raw[3] >> 28) << 4);
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_XS> : mmv_stream_iq2_even {
    static constexpr bool four_scales = true;
    static constexpr int  table_size  = sizeof(iq2xs_grid) / 2;

    static __device__ uint32_t table(const int i) { return entry_of(iq2xs_grid[i]); }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t raw[4];  // for each group 9 bits of an index and 7 signs
        mmv_stream_load_b2(raw, p + 2 + 16 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t code = raw[g / 2] >> (16 * (g % 2));
            group(w.q + 2 * g, code & 0x1FF, (code >> 9) & 0x7F);
        }
        mmv_stream_odd_scales<4>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, mmv_stream_u16(p + 66 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ2_S> : mmv_stream_iq2<0x40516273> {
    static constexpr bool four_scales = true;
    static constexpr int  table_size  = sizeof(iq2s_grid) / 2;

    // with all eight signs, the nibbles land one bit higher
    static __device__ uint32_t table(const int i) { return entry_of(iq2s_grid[i]) << 1; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[2], signs[2];
        mmv_stream_load_b2(indices, p + 2 + 8 * part);
        mmv_stream_load_b2(signs, p + 34 + 8 * part);

        const uint32_t high = mmv_stream_u16(p + 66 + 2 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            const uint32_t index  = mmv_stream_byte(indices, g) | ((high >> (2 * g)) & 3) << 8;
            const uint32_t spread = mmv_stream_byte(signs, g) * 0x08040201;
            mmv_stream_select_group(w.q + 2 * g, values, (mmv_stream_entry(index) | (spread & 0x88888888)) >> 1);
        }
        mmv_stream_odd_scales<4>(w, mmv_stream_half(mmv_stream_u16(p)) / 8, mmv_stream_u16(p + 74 + 2 * part));
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ3_XXS> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq3xxs_grid);

    static __device__ uint32_t table(const int i) { return iq3xxs_grid[i]; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[4], fields[2];  // for each half 4 x 7 signs and the scale
        mmv_stream_load_b2(indices, p + 2 + 16 * part);
        mmv_stream_load_b2(fields, p + 66 + 8 * part);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
            // the signs land on the top bits of the bytes, and the eighth makes the number of negative weights even
            const uint32_t signs     = (fields[g / 4] >> (7 * (g % 4))) & 0x7F;
            const uint32_t spread[2] = { signs * 0x10204080, signs * 0x00020408 + (__popc(signs) << 31) };
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                // no magnitude is 0, so each byte borrows from the next
                const uint32_t magnitudes = mmv_stream_entry(mmv_stream_byte(indices, 2 * g + h));
                const uint32_t negative   = mmv_stream_pick(spread[h], 0xBA98);
                w.q[2 * g + h]            = (magnitudes & ~negative) | ((0x01010100 - magnitudes) & negative);
            }
        }
        mmv_stream_odd_scales<2>(w, mmv_stream_half(mmv_stream_u16(p)) / 4, (fields[0] >> 28) | (fields[1] >> 28) << 4);
    }
};

template <>
struct mmv_stream_unit<GGML_TYPE_IQ3_S> : mmv_stream_defaults<false> {
    static constexpr int table_size = sizeof(iq3s_grid);

    static __device__ uint32_t table(const int i) { return iq3s_grid[i]; }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t indices[4], signs[2];
        mmv_stream_load_b2(indices, p + 2 + 16 * part);
        mmv_stream_load_b2(signs, p + 74 + 8 * part);

        const uint32_t high = mmv_stream_u16(p + 66 + 2 * part);
#pragma unroll
        for (int j = 0; j < 16; ++j) {
            // a byte of the index, a byte with its ninth bit, and twice the sign of that, which is 0
            const uint64_t ninth_bits = (((high >> (j & ~3)) & 0xF) * 0x00204081) & 0x01010101;
            const uint32_t index      = mmv_stream_pick(ninth_bits << 32 | indices[j / 4], 0xCC40 + 0x11 * (j % 4));

            // four signs land on the top bits of the bytes, backwards; an odd number keeps its lowest bit when negated
            const uint32_t spread = mmv_stream_byte(signs, j / 2) * (j % 2 ? 0x08040201 : 0x80402010);
            w.q[j]                = mmv_stream_entry(index) ^ (mmv_stream_pick(spread, 0x89AB) & 0xFEFEFEFE);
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

// Tells a kernel's layout what it needs of a type's unit. False for a type that has none.
template <typename Layout>
static bool mmv_stream_describe_type(const ggml_type type, Layout & layout) {
    switch (type) {
#define MMV_STREAM_CASE(type)                                                                                          \
    case type:                                                                                                         \
        layout.quarters   = mmv_stream_unit<type>::quarters;                                                           \
        layout.table_size = mmv_stream_unit<type>::table_size;                                                         \
        break;
        MMV_STREAM_TYPES(MMV_STREAM_CASE)
        MMV_STREAM_SMALL_TYPES(MMV_STREAM_CASE)
#undef MMV_STREAM_CASE
        default:
            return false;
    }
    layout.block_log  = ggml_blck_size(type) == 256 ? 2 : 0;
    layout.block_size = ggml_row_size(type, 64 << layout.block_log);
    return true;
}

template <typename unit>
static __device__ __forceinline__ void mmv_stream_copy_table_of() {
#pragma unroll 2
    for (int i = threadIdx.x; i < unit::table_size / 4; i += blockDim.x) {
        ((uint32_t *) mmv_stream_shared)[i] = unit::table(i);
    }
}

// The whole block copies the table of a type, if it has one. It is a constant, so this may come before the wait.
static __device__ __forceinline__ void mmv_stream_copy_table(const ggml_type type) {
#define MMV_STREAM_CASE(name)                                                                                          \
    if (type == name) {                                                                                                \
        mmv_stream_copy_table_of<mmv_stream_unit<name>>();                                                             \
    }
    MMV_STREAM_TABLE_TYPES(MMV_STREAM_CASE)
#undef MMV_STREAM_CASE
}
