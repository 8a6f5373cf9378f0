#include "ggml-backend-impl.h"
#include "shortlist.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

// Token i belongs to cell i % CELLS, and to thread i % THREADS of the second kernel. If k threads reach some value then
// k tokens do, so the maxima of the cells give a floor, and only the few cells that reach it are read a second time.

static constexpr int SHORTLIST_CELLS   = 8192;
static constexpr int SHORTLIST_THREADS = 1024;

// Ordered like the logit. NaN has 0, as if there were no token. Unlike a float, it is never flushed to zero.
static __device__ uint32_t shortlist_key(const float logit) {
    const uint32_t bits = __float_as_uint(logit);

    return (bits & 0x7fffffffu) > 0x7f800000u ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

static __global__ void shortlist_scan(const float * __restrict__ logits, const int n_vocab, float * __restrict__ copy,
                                      uint32_t * __restrict__ maxima) {
    constexpr int n_at_once = 16;

    const int     cell = blockIdx.x * blockDim.x + threadIdx.x;
    const int64_t row  = int64_t(blockIdx.y) * n_vocab;

    uint32_t best = 0;
    for (int first = cell; first < n_vocab; first += n_at_once * SHORTLIST_CELLS) {
        float values[n_at_once];
#pragma unroll
        for (int j = 0; j < n_at_once; ++j) {
            const int id = first + j * SHORTLIST_CELLS;
            values[j]    = id < n_vocab ? logits[row + id] : 0.0f;
        }
#pragma unroll
        for (int j = 0; j < n_at_once; ++j) {
            if (const int id = first + j * SHORTLIST_CELLS; id < n_vocab) {
                copy[row + id] = values[j];
                best           = max(best, shortlist_key(values[j]));
            }
        }
    }
    maxima[int64_t(blockIdx.y) * SHORTLIST_CELLS + cell] = best;
}

// A key above 0 that at least GGML_SHORTLIST_MIN threads reach, if there is one, and not many more unless they tie.
static __device__ uint32_t shortlist_floor(const uint32_t own) {
    uint32_t floor = 0;

    for (uint32_t bit = 0x80000000u; bit > 0; bit >>= 1) {
        const int n_reach = __syncthreads_count(own >= (floor | bit));
        if (n_reach >= GGML_SHORTLIST_MIN) {
            floor |= bit;
            if (n_reach <= GGML_SHORTLIST_MIN + GGML_SHORTLIST_MIN / 8) {
                break;
            }
        }
    }
    return max(floor, 1u);
}

static __global__ void __launch_bounds__(SHORTLIST_THREADS, 1)
    shortlist_pick(const float * __restrict__ logits, const int n_vocab, const uint32_t * __restrict__ maxima,
                   ggml_shortlist * __restrict__ lists) {
    constexpr int n_own = SHORTLIST_CELLS / SHORTLIST_THREADS;

    __shared__ int                  cells[GGML_SHORTLIST_MAX];
    __shared__ uint64_t             found[GGML_SHORTLIST_MAX];  // the key, and then the id, so that none are equal
    __shared__ ggml_shortlist_token sorted[GGML_SHORTLIST_MAX];
    __shared__ int                  n_cells;
    __shared__ int                  n_found;

    const int tid = threadIdx.x;
    if (tid == 0) {
        n_cells = n_found = 0;
    }

    logits += int64_t(blockIdx.x) * n_vocab;
    maxima += int64_t(blockIdx.x) * SHORTLIST_CELLS;

    uint32_t own[n_own];
    uint32_t best = 0;
#pragma unroll
    for (int j = 0; j < n_own; ++j) {
        own[j] = maxima[j * SHORTLIST_THREADS + tid];
        best   = max(best, own[j]);
    }

    const uint32_t floor = shortlist_floor(best);

#pragma unroll
    for (int j = 0; j < n_own; ++j) {
        if (own[j] >= floor) {
            if (const int place = atomicAdd(&n_cells, 1); place < GGML_SHORTLIST_MAX) {
                cells[place] = j * SHORTLIST_THREADS + tid;
            }
        }
    }
    __syncthreads();

    // with too many cells nothing is found
    const int cell_size = (n_vocab + SHORTLIST_CELLS - 1) / SHORTLIST_CELLS;
    const int n_to_read = n_cells <= GGML_SHORTLIST_MAX ? n_cells * cell_size : 0;

    constexpr int n_at_once = 8;

    for (int first = tid; first < n_to_read; first += n_at_once * SHORTLIST_THREADS) {
        int      ids[n_at_once];
        uint32_t keys[n_at_once];
#pragma unroll
        for (int j = 0; j < n_at_once; ++j) {
            const int i = first + j * SHORTLIST_THREADS;

            ids[j]  = i < n_to_read ? cells[i / cell_size] + i % cell_size * SHORTLIST_CELLS : n_vocab;
            keys[j] = shortlist_key(ids[j] < n_vocab ? logits[ids[j]] : NAN);
        }
#pragma unroll
        for (int j = 0; j < n_at_once; ++j) {
            if (keys[j] >= floor) {
                if (const int place = atomicAdd(&n_found, 1); place < GGML_SHORTLIST_MAX) {
                    found[place] = uint64_t(keys[j]) << 32 | uint32_t(~ids[j]);
                }
            }
        }
    }
    __syncthreads();

    const int n = n_found <= GGML_SHORTLIST_MAX ? n_found : 0;
    if (tid < n) {
        const uint64_t entry = found[tid];

        int rank = 0;
#pragma unroll 8
        for (int j = 0; j < n; ++j) {
            rank += found[j] > entry;
        }

        const uint32_t key = entry >> 32;

        sorted[rank] = { int32_t(~uint32_t(entry)), __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key) };
    }
    __syncthreads();

    // in order, since scattered writes to the host are slow
    if (tid < n) {
        lists[blockIdx.x].tokens[tid] = sorted[tid];
    }
    if (tid == 0) {
        lists[blockIdx.x].n = n;
    }
}

void ggml_backend_cuda_shortlist(ggml_backend_t backend, const float * logits, int32_t n_vocab, int32_t n_rows,
                                 float * copy, ggml_shortlist * lists) {
    ggml_backend_cuda_context & ctx = *(ggml_backend_cuda_context *) backend->context;

    ggml_cuda_set_device(ctx.device);

    ggml_cuda_pool_alloc<uint32_t> maxima(ctx.pool(), size_t(n_rows) * SHORTLIST_CELLS);

    // neither launch overlaps with the one before it or after it
    shortlist_scan<<<dim3(SHORTLIST_CELLS / 128, n_rows), 128, 0, ctx.stream()>>>(logits, n_vocab, copy, maxima.ptr);
    shortlist_pick<<<n_rows, SHORTLIST_THREADS, 0, ctx.stream()>>>(copy, n_vocab, maxima.ptr, lists);
    CUDA_CHECK(cudaGetLastError());
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
