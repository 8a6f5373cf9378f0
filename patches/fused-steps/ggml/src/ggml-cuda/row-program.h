#pragma once

// Any run of small element-wise nodes, copies and norms in one launch: a short program that the kernel runs for every
// element of a result. This header describes it and needs no CUDA.

#include "fattn-decode.h"

constexpr int ROW_PROGRAM_MAX_INPUTS = 24;
constexpr int ROW_PROGRAM_MAX_OPS    = 32;
constexpr int ROW_PROGRAM_MAX_BYTES  = 96 * 1024;  // of a block's slots
constexpr int ROW_PROGRAM_PIECE      = 512;        // columns of a block, if no op needs a whole row

enum row_function : uint8_t {
    ROW_SAME,
    ROW_INVERSE,
    ROW_CLAMP,
    ROW_ABS,
    ROW_SIGN,
    ROW_SQRT,
    ROW_EXP,
    ROW_SIGMOID,
    ROW_SILU,
    ROW_GELU,
    ROW_TANH,
    ROW_SOFTPLUS,

    // these need a whole row
    ROW_PARTNER,  // the value that RoPE rotates this one with
    ROW_SUM,
    ROW_RMS_NORM,
};

// A value lives in a slot of shared memory:  result = function(x*scale + bias)*factor + addend
struct row_op {
    row_function function;

    int8_t x;
    int8_t factor;  // these three are negative if there is none
    int8_t addend;
    int8_t result;

    float scale;
    float bias;
    float limits[2];  // of ROW_CLAMP; the first is the epsilon of ROW_RMS_NORM

    float * dst;  // optional, and contiguous
};

enum row_source : uint8_t {
    ROW_FLOATS,
    ROW_ALIGNED_FLOATS,  // adjacent, in fours that are aligned to 16 bytes; the launcher finds these
    ROW_HALVES,
    ROW_COSINES,  // of RoPE
    ROW_SINES,    // with the sign that the partner needs
};

// Input i goes to slot i.
struct row_input {
    const char * data;
    int          strides[4];  // in elements
    row_source   source;
    bool         constant;
};

struct row_program {
    int  ne[4];
    int  n_inputs;
    int  n_ops;
    int  n_slots;
    bool whole_rows;

    fattn_rope rope;  // its tokens are the third dimension

    row_input inputs[ROW_PROGRAM_MAX_INPUTS];
    row_op    ops[ROW_PROGRAM_MAX_OPS];

    int block_columns() const {
        return GGML_PAD(whole_rows || ne[0] < ROW_PROGRAM_PIECE ? ne[0] : ROW_PROGRAM_PIECE, 4);
    }

    size_t block_bytes() const { return sizeof(float) * block_columns() * n_slots; }
};

// With overlap, the constant inputs and the positions are read before earlier kernels have ended.
void ggml_cuda_row_program(ggml_backend_cuda_context & ctx, const row_program & program, bool overlap);
