#include "common.cuh"
#include "state-cells.h"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "state-cells.cuh"

// The moves may form any cycle. So a block reads the same few columns of all the rows before it writes any.
__launch_bounds__(STATE_CELLS_MAX) static __global__
    void gather_states(const GGML_CUDA_GRID_CONSTANT state_gather_args a) {
    constexpr int HELD = 8;  // vectors of a thread

    __shared__ int2 moves[STATE_CELLS_MAX];  // from a row to a row

    const int  cell  = threadIdx.x;
    const int  row   = cell < a.cells.n_cells ? a.cells.rows[cell] : 0;
    const bool moved = cell < a.cells.n_cells && state_cells_move(a.cells, cell, row);

    moves[cell] = make_int2(moved ? row : -1, a.cells.first + cell);
    if (!__syncthreads_or(moved)) {
        return;
    }

    const int width = HELD * STATE_CELLS_MAX / a.cells.n_cells;

    for (int c = 0; c < a.n_caches; ++c) {
        float4 *      rows     = (float4 *) a.caches[c].rows;
        const int64_t row_size = a.caches[c].row_size / 4;

        for (int64_t begin = blockIdx.x * width; begin < row_size; begin += gridDim.x * width) {
            const auto for_each_move = [&](const auto & f) {
#pragma unroll
                for (int j = 0; j < HELD; ++j) {
                    const int     item   = j * STATE_CELLS_MAX + threadIdx.x;
                    const int64_t column = begin + item % width;

                    if (item / width < a.cells.n_cells && column < row_size && moves[item / width].x >= 0) {
                        f(j, moves[item / width], rows + column);
                    }
                }
            };

            float4 held[HELD];
            for_each_move([&](const int j, const int2 move, const float4 * column) {
                held[j] = move.x == a.cells.zeroed ? float4{} : column[move.x * row_size];
            });
            __syncthreads();
            for_each_move([&](const int j, const int2 move, float4 * column) { column[move.y * row_size] = held[j]; });
        }
    }
}

void ggml_cuda_gather_states(ggml_backend_cuda_context & ctx, const state_gather_args & args) {
    ggml_cuda_launch_early<gather_states>(ctx, 4 * ggml_cuda_card_of(ctx.device).nsm, STATE_CELLS_MAX, 0, false, args);
}

#else

void ggml_cuda_gather_states(ggml_backend_cuda_context &, const state_gather_args &) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
