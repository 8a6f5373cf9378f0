#pragma once

// Any run of small element-wise nodes, copies and norms in one launch: a short program that the kernel runs for every
// element of a result. This header describes it and needs no CUDA.

#include "fattn-decode.h"

constexpr int ROW_PROGRAM_MAX_INPUTS = 24;
constexpr int ROW_PROGRAM_MAX_OPS    = 32;
constexpr int ROW_PROGRAM_MAX_BYTES  = 96 * 1024;  // of a block's slots
constexpr int ROW_PROGRAM_MAX_COLS   = 8192;       // if an op needs a whole row
constexpr int ROW_PROGRAM_PIECE      = 512;        // columns of a block, if none does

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

    int x;
    int factor;  // these three are negative if there is none
    int addend;
    int result;

    float scale;
    float bias;
    float limits[2];  // of ROW_CLAMP; the first is the epsilon of ROW_RMS_NORM

    float * dst;  // optional, and contiguous
};

enum row_source : uint8_t {
    ROW_FLOATS,
    ROW_HALVES,   // only if they are constant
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
    int  slot_bytes;
    bool whole_rows;

    fattn_rope rope;  // its tokens are the third dimension

    row_input inputs[ROW_PROGRAM_MAX_INPUTS];
    row_op    ops[ROW_PROGRAM_MAX_OPS];
};

// Whether a program can start before the kernel ahead of it has ended.
bool ggml_cuda_row_program_overlaps(int device);

// With overlap, the constant inputs and the positions are read before earlier kernels have ended.
void ggml_cuda_row_program(ggml_backend_cuda_context & ctx, const row_program & program, bool overlap);
