#pragma once

// How the kernels between two products read an operand, four adjacent columns at a time.

#include "batch-ptx.cuh"

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ float4 batch_times(const float4 x, const float f) {
    return make_float4(x.x * f, x.y * f, x.z * f, x.w * f);
}

static __device__ __forceinline__ float4 batch_times(const float4 x, const float4 f) {
    return make_float4(x.x * f.x, x.y * f.y, x.z * f.z, x.w * f.w);
}

static __device__ __forceinline__ float4 batch_plus(const float4 x, const float4 y) {
    return make_float4(x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w);
}

static __device__ __forceinline__ float batch_dot(const float4 x, const float4 y) {
    return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}

static __device__ __forceinline__ float4 batch_load_if(const bool wanted, const float * from) {
    return wanted ? *(const float4 *) from : float4{};
}

// One vector. It reads memory only once it is opened.
struct batch_reader {
    const batch_operand & x;
    const int             vector;

    const float * values;
    uint2         group;       // and the place in it
    int           row    = 0;  // of the addend, or -1 if the vector has no expert
    float         factor = 1.0f;

    __device__ batch_reader(const batch_operand & x, const int vector) :
        x(x), vector(vector), group(fast_div_modulo(vector, x.tiling.group_places)) {
        const uint2 outer = fast_div_modulo(vector, x.inner);

        values = x.values + outer.x * x.outer_stride + outer.y * x.inner_stride;
    }

    __device__ void open() {
        row    = x.experts ? x.experts[vector] : vector;
        factor = x.norm.factor(vector);
    }

    // How many spills a column has, and where the first is.
    __device__ int2 spills(const int column) const {
        const batch_tiling & t = x.tiling;

        const uint2 rows   = fast_div_modulo(x.first_row + column, t.tile_rows);
        const int   unit   = (group.x * t.row_tiles + x.first_tile + rows.x) * t.tile_units;
        const int   second = fastdiv(unit, x.share) + 1;  // of the tile's workers

        return make_int2(fastdiv(unit + t.tile_units - 1, x.share) + 1 - second,
                         (second * t.group_places.z + group.y) * t.tile_rows.z + rows.y);
    }

    // A negative column gives zeros. All the loads start before any is waited for.
    template <int n>
    __device__ __forceinline__ void read(float4 (&sums)[n], const int (&columns)[n], const bool opens) {
        constexpr int at_once = n == 1 ? 4 : 2;

        const int stride = x.tiling.group_places.z * x.tiling.tile_rows.z;  // from one worker to the next

        int2 parts[n];
        int  most = 0;
#pragma unroll
        for (int i = 0; i < n; ++i) {
            sums[i]  = batch_load_if(columns[i] >= 0, values + columns[i]);
            parts[i] = x.spill && columns[i] >= 0 ? spills(columns[i]) : int2{};
            most     = max(most, parts[i].x);
        }

        float4     spilled[at_once][n];
        const auto fetch = [&](const int done) {
#pragma unroll
            for (int k = 0; k < at_once * n; ++k) {
                const int2 p          = parts[k % n];
                spilled[k / n][k % n] = batch_load_if(done + k / n < p.x, x.spill + p.y + (done + k / n) * stride);
            }
        };
        fetch(0);
        if (opens) {
            open();
        }

        float4 addends[n];
#pragma unroll
        for (int i = 0; i < n; ++i) {
            addends[i] = batch_load_if(x.addend.values && columns[i] >= 0 && row >= 0,
                                       x.addend.values + size_t(row) * x.addend.stride + columns[i]);
        }
#pragma unroll 1
        for (int done = at_once;; done += at_once) {
#pragma unroll
            for (int k = 0; k < at_once * n; ++k) {
                sums[k % n] = batch_plus(sums[k % n], spilled[k / n][k % n]);
            }
            if (done >= most) {
                break;
            }
            fetch(done);
        }
#pragma unroll
        for (int i = 0; i < n; ++i) {
            sums[i] = row >= 0 ? batch_plus(batch_times(sums[i], factor), addends[i]) : float4{};
        }
    }
};

#endif  // AMPERE_MMA_AVAILABLE
