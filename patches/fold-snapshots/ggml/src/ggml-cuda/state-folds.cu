#include "common.cuh"
#include "state-folds.h"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "ggml-cuda.h"
#include "state-cells.cuh"
#include "state-folds.cuh"
#include "step-run.cuh"

#include <algorithm>

// The cell that this thread asks to have unfolded, or -1.
static __device__ __forceinline__ int unfold_candidate(const state_cells & cells, const state_cache & cache) {
    const int i = threadIdx.x;

    if (i >= min(cells.n_cells, cache.fold_cells)) {
        return -1;
    }
    if (!cells.rows) {
        return (cells.first + i) % cache.fold_cells;
    }
    const int row = cells.rows[i];

    return row != cells.zeroed && state_cells_move(cells, i, row) ? row % cache.fold_cells : -1;
}

// grid: heads, caches. Without cells.rows, it unfolds the cells of n_cells rows from the first on.
__launch_bounds__(STATE_CELLS_MAX) static __global__
    void unfold_states(const GGML_CUDA_GRID_CONSTANT state_gather_args a) {
    constexpr int S = STATE_FOLD_HEAD;

    __shared__ int        folded[STATE_CELLS_MAX];
    __shared__ state_fold fold;

    const state_cache & cache = a.caches[blockIdx.y];

    const int head = blockIdx.x;
    const int mine = size_t(head) * S * S < cache.row_size ? unfold_candidate(a.cells, cache) : -1;

    const bool is_folded =
        mine >= 0 && state_fold_base(cache, __ldcg((const uint32_t *) state_of_head(cache, mine, head))) > 0;

    folded[threadIdx.x] = is_folded ? mine : -1;
    if (!__syncthreads_or(is_folded)) {
        return;
    }

    for (const int cell : folded) {
        if (cell < 0) {
            continue;
        }

        // a cell that is listed twice has no tag the second time
        const int base = state_fold_fetch<STATE_CELLS_MAX>(fold, cache, cell, head);

        const auto state = [&](const int slot) {
            return (float4 *) state_of_head(cache, slot * cache.fold_cells + cell, head);
        };
        for (int i = threadIdx.x; base > 0 && i < S * S / 4; i += STATE_CELLS_MAX) {
            float4 v = __ldcg(state(base) + i);

            for (int slot = base - 1; slot >= 0; --slot) {
                const state_update & u = fold.updates[slot];

                v = state_updated(v, u.decay, u.deltas[i / (S / 4)], ((const float4 *) u.key)[i % (S / 4)]);
                __stcg(state(slot) + i, v);
            }
        }
        __syncthreads();
    }
}

static void unfold(cudaStream_t stream, const state_cells & cells, std::vector<state_cache> caches) {
    const auto plain = [](const state_cache & cache) { return cache.fold_cells == 0; };

    caches.erase(std::remove_if(caches.begin(), caches.end(), plain), caches.end());

    for (size_t first = 0; first < caches.size(); first += STATE_CELLS_MAX_CACHES) {
        state_gather_args args = { cells, {}, int(std::min<size_t>(caches.size() - first, STATE_CELLS_MAX_CACHES)) };

        size_t n_heads = 0;
        for (int c = 0; c < args.n_caches; ++c) {
            args.caches[c] = caches[first + c];
            n_heads        = std::max(n_heads, args.caches[c].row_size / (STATE_FOLD_HEAD * STATE_FOLD_HEAD));
        }
        unfold_states<<<dim3(n_heads, args.n_caches), STATE_CELLS_MAX, 0, stream>>>(args);
        CUDA_CHECK(cudaGetLastError());
    }
}

static state_cells cells_of_rows(const int first, const int n_rows) {
    state_cells cells = {};
    cells.first       = first;
    cells.n_cells     = n_rows;
    return cells;
}

void ggml_cuda_unfold_states(ggml_backend_cuda_context & ctx, const std::vector<state_cache> & caches) {
    unfold(ctx.stream(), cells_of_rows(0, STATE_CELLS_MAX), caches);
}

void ggml_cuda_unfold_sources(ggml_backend_cuda_context & ctx, const state_gather_args & gather) {
    unfold(ctx.stream(), gather.cells, { gather.caches, gather.caches + gather.n_caches });
}

static bool is_on(const ggml_tensor * cache, const int device) {
    return ggml_backend_buffer_get_type(cache->buffer) == ggml_backend_cuda_buffer_type(device);
}

void ggml_backend_cuda_allow_folds(ggml_tensor * cache, const int n_cells, const int head_size) {
    const bool fits = head_size == STATE_FOLD_HEAD && cache->type == GGML_TYPE_F32 && n_cells <= STATE_CELLS_MAX &&
                      cache->ne[0] > 0 && cache->ne[0] % (head_size * head_size) == 0 && cache->ne[1] > n_cells;

    for (int device = 0; device < ggml_backend_cuda_get_device_count(); ++device) {
        if (fits && is_on(cache, device) && ggml_cuda_steps_may_fold(device)) {
            cache->op_params[STATE_FOLD_PARAM] = n_cells;
        }
    }
}

void ggml_backend_cuda_unfold(ggml_tensor * const * caches, const size_t n_caches, const int first_row,
                              const int n_rows) {
    for (int device = 0; device < ggml_backend_cuda_get_device_count(); ++device) {
        std::vector<state_cache> here;
        for (size_t c = 0; c < n_caches; ++c) {
            if (state_may_fold(caches[c]) && is_on(caches[c], device)) {
                here.push_back(state_cache_of(caches[c]));
            }
        }
        if (!here.empty()) {
            ggml_cuda_set_device(device);
            unfold(cudaStreamPerThread, cells_of_rows(first_row, n_rows), here);
            CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
        }
    }
}

#else

// nothing is ever folded

void ggml_cuda_unfold_states(ggml_backend_cuda_context &, const std::vector<state_cache> &) {}

void ggml_cuda_unfold_sources(ggml_backend_cuda_context &, const state_gather_args &) {}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
