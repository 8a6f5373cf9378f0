#pragma once

#include "common.cuh"

// A thread of mul_mat_vec_stream meets the same 64 columns of every row: its unit. For each type, mmv_stream_unit
// says where a unit lies in a row and unpacks it from shared memory, as GGUF stores it.

// The quantized input at the columns of a unit.
struct mmv_stream_x {
    int   q[16];
    float s[4]; // the scales of the two halves and their scaled sums, or for Q6_K the scales of the four quarters
};

// weight = d*q + m in each half of a unit, or d*q in each quarter
struct mmv_stream_w {
    int   q[16];
    float s[4];

    uint32_t minima; // with quarter_minima, a byte for each quarter: m = minimum_factor*byte
    float    minimum_factor;
};

// N words from an address that is aligned to 2 bytes. Reads one word more.
template <int N>
static __device__ __forceinline__ void mmv_stream_load_b2(uint32_t (&out)[N], const char * p) {
    const uint32_t   odd   = __cvta_generic_to_shared(p) & 2;
    const uint32_t * words = (const uint32_t *) (p - odd);

    uint32_t low = words[0];
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const uint32_t high = words[i + 1];
        out[i] = __funnelshift_r(low, high, 8*odd);
        low    = high;
    }
}

template <int N>
static __device__ __forceinline__ void mmv_stream_load_b4(uint32_t (&out)[N], const char * p) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        out[i] = ((const uint32_t *) p)[i];
    }
}

static __device__ __forceinline__ float mmv_stream_half(const uint32_t bits) {
    return __half2float(__ushort_as_half(bits));
}

template <bool has_minima>
struct mmv_stream_defaults {
    static constexpr bool minima      = has_minima;
    static constexpr bool quarters    = false;
    static constexpr bool interleaved = false; // the weights of a half come in the order of their nibbles: 0, 16, 1, 17, ...

    static constexpr bool four_scales    = false; // adjacent columns, with a scale for each 16
    static constexpr bool quarter_minima = false;
    static constexpr int  table_size     = 0;     // bytes

    static constexpr uint32_t order = 0x76543210; // nibble i says which of 8 adjacent weights comes as byte i

    // a bit for each quarter whose nibbles stay at the top of their bytes, unsigned
    static constexpr int raised = 0;
};

// A unit is two blocks of 32, or a part of a block of 256. load() gets the start of its blocks.
template <ggml_type type> struct mmv_stream_unit;

template <> struct mmv_stream_unit<GGML_TYPE_Q4_0> : mmv_stream_defaults<true> {
    static constexpr int raised = 0b1010;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[9];
        mmv_stream_load_b4(raw, p);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t first = __funnelshift_r(raw[j], raw[j + 1], 16);
            w.q[j +  0] = first      & 0x0F0F0F0F;
            w.q[j +  4] = first      & 0xF0F0F0F0;
            w.q[j +  8] = raw[5 + j] & 0x0F0F0F0F;
            w.q[j + 12] = raw[5 + j] & 0xF0F0F0F0;
        }
        w.s[0] = mmv_stream_half(raw[0]);
        w.s[1] = mmv_stream_half(raw[4] >> 16);
        w.s[2] = -8.0f*w.s[0];
        w.s[3] = -8.0f*w.s[1];
    }
};

template <> struct mmv_stream_unit<GGML_TYPE_Q5_0> : mmv_stream_defaults<true> {
    // bit i of the low four goes to bit 4 of byte i
    static __device__ __forceinline__ uint32_t spread(const uint32_t bits) {
        return ((bits & 0xF)*0x02040810) & 0x10101010;
    }

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[11];
        mmv_stream_load_b4(raw, p);
        const uint32_t high = __funnelshift_r(raw[0], raw[1], 16);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t first = __funnelshift_r(raw[j + 1], raw[j + 2], 16);
            w.q[j +  0] = ( first            & 0x0F0F0F0F) | spread(high   >> (4*j));
            w.q[j +  4] = ((first      >> 4) & 0x0F0F0F0F) | spread(high   >> (4*j + 16));
            w.q[j +  8] = ( raw[7 + j]       & 0x0F0F0F0F) | spread(raw[6] >> (4*j));
            w.q[j + 12] = ((raw[7 + j] >> 4) & 0x0F0F0F0F) | spread(raw[6] >> (4*j + 16));
        }
        w.s[0] = mmv_stream_half(raw[0]);
        w.s[1] = mmv_stream_half(raw[5] >> 16);
        w.s[2] = -16.0f*w.s[0];
        w.s[3] = -16.0f*w.s[1];
    }
};

template <> struct mmv_stream_unit<GGML_TYPE_Q8_0> : mmv_stream_defaults<false> {
    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[17];
        mmv_stream_load_b4(raw, p);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            w.q[j + 0] = __funnelshift_r(raw[j], raw[j + 1], 16);
            w.q[j + 8] = raw[9 + j];
        }
        w.s[0] = mmv_stream_half(raw[0]);
        w.s[1] = mmv_stream_half(raw[8] >> 16);
    }
};

// Each of the low four nibbles selects a byte of the table. With its top bit set, it repeats that byte's sign.
static __device__ __forceinline__ uint32_t mmv_stream_pick(const uint64_t table, const uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(uint32_t(table)), "r"(uint32_t(table >> 32)), "r"(selectors));
    return bytes;
}

// The 8 nibbles of a word index 16 magnitudes, of which 8 are added to an offset and 8 subtracted. No magnitude has a
// sign, so each half of the table gives 0 for the nibbles of the other.
static __device__ __forceinline__ void mmv_stream_look_up(
        int * q, const uint32_t nibbles, const uint64_t low, const uint64_t high, const int sign_of_low, const uint32_t offset) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const uint32_t selectors = nibbles >> (16*i);
        q[4*i] = offset + sign_of_low*(mmv_stream_pick(low, selectors) - mmv_stream_pick(high, selectors ^ 0x8888));
    }
}

// kvalues_mxfp4, plus 12
static __device__ __forceinline__ void mmv_stream_look_up_mxfp4(int * q, const uint32_t nibbles) {
    mmv_stream_look_up(q, nibbles, 0x0C08060403020100, 0x0C08060403020100, 1, 0x0C0C0C0C);
}

// kvalues_iq4nl
static __device__ __forceinline__ void mmv_stream_look_up_iq4(int * q, const uint32_t nibbles) {
    mmv_stream_look_up(q, nibbles, 0x0A1623314153687F, 0x7159453526190D01, -1, 0x80808080);
    q[0] ^= 0x80808080;
    q[4] ^= 0x80808080;
}

template <> struct mmv_stream_unit<GGML_TYPE_IQ4_NL> : mmv_stream_defaults<false> {
    static constexpr bool interleaved = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[9];
        mmv_stream_load_b4(raw, p);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            mmv_stream_look_up_iq4(w.q + j + 0, __funnelshift_r(raw[j], raw[j + 1], 16));
            mmv_stream_look_up_iq4(w.q + j + 8, raw[5 + j]);
        }
        w.s[0] = mmv_stream_half(raw[0]);
        w.s[1] = mmv_stream_half(raw[4] >> 16);
    }
};

template <> struct mmv_stream_unit<GGML_TYPE_MXFP4> : mmv_stream_defaults<true> {
    static constexpr bool interleaved = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, int) {
        uint32_t raw[9];
        mmv_stream_load_b2(raw, p);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            mmv_stream_look_up_mxfp4(w.q + j + 0, __funnelshift_r(raw[j + 0], raw[j + 1],  8));
            mmv_stream_look_up_mxfp4(w.q + j + 8, __funnelshift_r(raw[j + 4], raw[j + 5], 16));
        }
        w.s[0] = 0.5f*ggml_cuda_e8m0_to_fp32(raw[0]);
        w.s[1] = 0.5f*ggml_cuda_e8m0_to_fp32(raw[4] >> 8);
        w.s[2] = -12.0f*w.s[0];
        w.s[3] = -12.0f*w.s[1];
    }
};

template <> struct mmv_stream_unit<GGML_TYPE_IQ4_XS> : mmv_stream_defaults<false> {
    static constexpr bool interleaved = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        const uint2 head = *(const uint2 *) p;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint2 raw = ((const uint2 *) p)[1 + 4*part + j];
            mmv_stream_look_up_iq4(w.q + 8*(j/2) + 2*(j%2) + 0, raw.x);
            mmv_stream_look_up_iq4(w.q + 8*(j/2) + 2*(j%2) + 1, raw.y);
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int sub   = 2*part + h;
            const int scale = ((head.y >> (4*sub)) & 0xF) | ((head.x >> (16 + 2*sub)) & 3) << 4;
            w.s[h] = mmv_stream_half(head.x)*(scale - 32);
        }
    }
};

// the 6-bit scales and minima of Q4_K and Q5_K
static __device__ __forceinline__ void mmv_stream_scales_k(mmv_stream_w & w, const uint4 head, const int part) {
    const int      shift = 16*(part % 2);
    const uint32_t a     = head.y >> shift;
    const uint32_t b     = head.z >> shift;
    const uint32_t c     = head.w >> shift;

    const uint32_t scales = part < 2 ? a & 0x3F3F : ( c       & 0x0F0F) | ((a >> 2) & 0x3030);
    const uint32_t minima = part < 2 ? b & 0x3F3F : ((c >> 4) & 0x0F0F) | ((b >> 2) & 0x3030);

    const float d =  mmv_stream_half(head.x);
    const float m = -mmv_stream_half(head.x >> 16);

    w.s[0] = d*(scales & 0xFF);
    w.s[1] = d*(scales >> 8);
    w.s[2] = m*(minima & 0xFF);
    w.s[3] = m*(minima >> 8);
}

template <> struct mmv_stream_unit<GGML_TYPE_Q4_K> : mmv_stream_defaults<true> {
    static constexpr int raised = 0b1100;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        const uint4 * block  = (const uint4 *) p;
        const uint4   raw[2] = {block[1 + 2*part], block[2 + 2*part]};
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const uint32_t nibbles = (&raw[j/4].x)[j%4];
            w.q[j + 0] = nibbles & 0x0F0F0F0F;
            w.q[j + 8] = nibbles & 0xF0F0F0F0;
        }
        mmv_stream_scales_k(w, block[0], part);
    }
};

template <> struct mmv_stream_unit<GGML_TYPE_Q5_K> : mmv_stream_defaults<true> {
    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        const uint4 * block   = (const uint4 *) p;
        const uint4   high[2] = {block[1],          block[2]};
        const uint4   raw[2]  = {block[3 + 2*part], block[4 + 2*part]};
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const uint32_t nibbles = (&raw[j/4].x)[j%4];
            const uint32_t bits    = (&high[j/4].x)[j%4] >> (2*part);
            w.q[j + 0] = ( nibbles       & 0x0F0F0F0F) | ((bits << 4) & 0x10101010);
            w.q[j + 8] = ((nibbles >> 4) & 0x0F0F0F0F) | ((bits << 3) & 0x10101010);
        }
        mmv_stream_scales_k(w, block[0], part);
    }
};

// Here a unit is the four runs of 16 columns that share 16 bytes of high bits.
template <> struct mmv_stream_unit<GGML_TYPE_Q6_K> : mmv_stream_defaults<false> {
    static constexpr bool quarters = true;

    static __device__ __forceinline__ void load(mmv_stream_w & w, const char * p, const int part) {
        uint32_t a[4], b[4], high[4];
        mmv_stream_load_b2(a,    p +       64*(part/2) + 16*(part%2));
        mmv_stream_load_b2(b,    p +  32 + 64*(part/2) + 16*(part%2));
        mmv_stream_load_b2(high, p + 128 + 16*part);

        // with the six bits at the top of a byte and the highest flipped, the byte is 4*(q - 32)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t h = high[j] ^ 0xAAAAAAAA;
            w.q[j +  0] = ((a[j] << 2) & 0x3C3C3C3C) | ((h << 6) & 0xC0C0C0C0);
            w.q[j +  4] = ((b[j] << 2) & 0x3C3C3C3C) | ((h << 4) & 0xC0C0C0C0);
            w.q[j +  8] = ((a[j] >> 2) & 0x3C3C3C3C) | ((h << 2) & 0xC0C0C0C0);
            w.q[j + 12] = ((b[j] >> 2) & 0x3C3C3C3C) | ( h       & 0xC0C0C0C0);
        }

        const float d = 0.25f*__half2float(*(const half *) (p + 208));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            w.s[j] = d*((const int8_t *) p)[192 + 8*(part/2) + part%2 + 2*j];
        }
    }
};

#define MMV_STREAM_TYPES(X) \
    X(GGML_TYPE_Q4_0) X(GGML_TYPE_Q5_0) X(GGML_TYPE_Q8_0) X(GGML_TYPE_Q4_K) X(GGML_TYPE_Q5_K) X(GGML_TYPE_Q6_K) \
    X(GGML_TYPE_IQ4_NL) X(GGML_TYPE_IQ4_XS) X(GGML_TYPE_MXFP4)

#ifdef AMPERE_MMA_AVAILABLE
template <typename unit>
static __device__ __forceinline__ float mmv_stream_dot(const mmv_stream_w & w, const mmv_stream_x & x) {
    int dots[4] = {};
#pragma unroll
    for (int j = 0; j < 16; ++j) {
        if (unit::raised >> (j/4) & 1) {
            asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(dots[j/4]) : "r"(w.q[j]), "r"(x.q[j]));
        } else {
            dots[j/4] = ggml_cuda_dp4a(w.q[j], x.q[j], dots[j/4]);
        }
    }

    float sum = unit::minima ? w.s[2]*x.s[2] + w.s[3]*x.s[3] : 0.0f;
#pragma unroll
    for (int i = 0; i < (unit::quarters ? 4 : 2); ++i) {
        const auto quarter = [&](const int k) { return dots[k] >> 4*(unit::raised >> k & 1); };

        if constexpr (unit::quarter_minima) {
            // keeping the sums of the input would take more registers than there are
            int minima = 0;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                minima = ggml_cuda_dp4a(__byte_perm(w.minima, 0, 0x1111*i), x.q[4*i + j], minima);
            }
            sum += x.s[i]*(w.s[i]*quarter(i) + w.minimum_factor*minima);
        } else if constexpr (unit::four_scales) {
            sum += x.s[i]*(w.s[2*i]*quarter(2*i) + w.s[2*i + 1]*quarter(2*i + 1));
        } else {
            sum += w.s[i]*x.s[i]*(unit::quarters ? quarter(i) : quarter(2*i) + quarter(2*i + 1));
        }
    }
    return sum;
}
#endif // AMPERE_MMA_AVAILABLE
