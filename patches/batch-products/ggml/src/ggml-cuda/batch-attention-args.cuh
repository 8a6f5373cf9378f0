#pragma once

// What the kernels of a prompt's attention are told.
//
// The queries of all the heads that share K and V are numbered by token, then by head, and cut into tiles. The cache is
// cut into blocks of keys. A scan of the mask lists the blocks that each tile sees, so that all others cost nothing.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include <cuda.h>

constexpr int   BATCH_TILE_QUERIES = 128;
constexpr float BATCH_LOG2_E       = 1.44269504f;  // scores are in powers of two

static constexpr __host__ __device__ int batch_block_keys(const int head_size) {
    return head_size > 128 ? 64 : 128;
}

struct batch_mask {
    const half * values;
    size_t       token_stride;
    size_t       sequence_stride;
    int          sequences;
    int          tokens;
    int          sharing;  // heads for each of K's
    int          tiles;
    int          keys;  // of a block
    int          blocks;

    // For each sequence and tile a count, and as many entries: twice a block, plus 1 unless its mask is all zeros.
    int * lists;

    __device__ int * list(const int sequence, const int tile) const {
        return lists + size_t(sequence * tiles + tile) * (1 + blocks);
    }
};

// K or V, as [sequence][head][row][value].
struct batch_cache {
    CUtensorMap  map;  // in boxes of a block by 64 values
    const char * data;
    size_t       row_bytes;
    size_t       head_bytes;
};

struct batch_attention_args {
    batch_cache caches[2];

    // If the sequences share a cache, the row of each of their keys, or -1.
    const int32_t * key_rows;
    size_t          key_rows_stride;

    batch_mask mask;

    const float * q;
    size_t        q_strides[3];  // of tokens, heads and sequences
    const float * sinks;         // optional
    float         scale;         // of the queries
    float         cap;           // of the scores, or 0
    int           heads;

    float * dst;  // [sequence][token][head][value]
    int     rows;

    // If the tiles alone would leave multiprocessors idle, each list is cut into splits, which are combined afterwards.
    int     splits;
    half *  parts;    // [split][row][value]
    float * weights;  // [split][row], as binary logarithms
};

void batch_launch_attention(ggml_backend_cuda_context & ctx, const batch_attention_args & args, int head_size,
                            int sequences);

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
