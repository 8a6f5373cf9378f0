#pragma once

// What the kernels of the batch products are told.
//
//   floats --join--> input --product--> parts of sums --join--> floats, or the next input, or both
//
// A vector is one row of src1: a token, or for experts one of a token's choices. Each has a place in the input.

#include "common.cuh"

#include <vector>

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12040
#define GGML_CUDA_USE_BATCH_PRODUCTS
#endif

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "early-launch.cuh"

constexpr int BATCH_COLUMNS      = 256;    // of a unit of work
constexpr int BATCH_SLAB_COLUMNS = 64;     // the input has 128 bytes of each place together
constexpr int BATCH_NORM_COLUMNS = 128;    // that share one sum of squares
constexpr int BATCH_INPUT_ALIGN  = 16384;  // compute-sanitizer refuses a bulk copy across two mappings of the pool
constexpr int BATCH_MAX_MATRICES = 4;
constexpr int BATCH_MAX_EXPERTS  = 512;
constexpr int BATCH_MAX_ROUTED   = 65535;  // vectors

// Those with a decoder in batch-types.cuh.
// clang-format off
#define BATCH_TYPES(X) \
    X(GGML_TYPE_Q4_0) X(GGML_TYPE_Q5_0) X(GGML_TYPE_Q8_0) X(GGML_TYPE_Q2_K) X(GGML_TYPE_Q3_K) X(GGML_TYPE_Q4_K) \
    X(GGML_TYPE_Q5_K) X(GGML_TYPE_Q6_K) X(GGML_TYPE_IQ4_NL) X(GGML_TYPE_IQ4_XS) X(GGML_TYPE_MXFP4)
// clang-format on

// The vectors sorted by expert, with each expert's padded to whole groups. All null for a dense product, in which a
// vector's place is its index.
struct batch_routes {
    int * groups;
    int * expert_of_group;
    int * vector_of_place;  // -1 for padding
    int * place_of_vector;  // -1 if it chose no expert, and then its result is 0
};

// A tile is tile_rows rows for one group of places, and a unit is BATCH_COLUMNS columns of it. The units are numbered
// along the columns, then the rows, then the groups, and each worker (a CUDA block) takes an equal run of them:
//
//   tiles     |     0     |     1     |     2     |
//   workers   |   0   |   1   |   2   |   3   | 4 |
//   writes     sums    spill 1  sums    sums    spill 4
//                          sums spill 2  (spill 3 is empty)
//
// The worker that begins a tile writes to the matrix's sums. One that begins within a tile writes that part to its own
// spill. The join adds the parts in the order of the workers, so the same input gives the same bits.
struct batch_tiling {
    uint3 tile_rows;  // both for fastdiv
    uint3 group_places;
    int   row_tiles;  // of all the matrices
    int   tile_units;
    int   groups;  // at most, for experts
    int   workers;

    __device__ int units(const batch_routes & routes) const {
        return (routes.groups ? *routes.groups : groups) * row_tiles * tile_units;
    }

    __device__ int share(const int units) const { return unsigned(units + workers - 1) / unsigned(workers); }
};

struct batch_matrix {
    const char * weights;
    float *      sums;  // [vector][row]
    size_t       expert_bytes;
    int          rows;
    int          first_tile;
};

struct batch_product_args {
    batch_matrix matrices[BATCH_MAX_MATRICES];  // of one type and width; unused ones have no rows
    batch_tiling tiling;
    batch_routes routes;

    const char * input;  // [group][slab][place][64 bfloat16], see batch_input_offset
    float *      spill;  // [worker][place in the group][row in the tile]

    int  vectors;
    int  columns;
    int  row_bytes;
    bool early;  // the weights may be read while earlier kernels still run
};

// Where the tensor cores expect 16 bytes of a place: the eight pieces of a slab are permuted, to spread over the banks.
static __device__ __forceinline__ int batch_input_offset(const int place, const int piece) {
    return 128 * place + 16 * (piece ^ place % 8);
}

// A value that the join reads: floats, or the parts of a product.
struct batch_operand {
    const float * values;  // vector v starts at (v % inner) * inner_stride + (v / inner) * outer_stride
    uint3         inner;
    size_t        inner_stride;
    size_t        outer_stride;

    const float * spill;  // null for floats
    batch_tiling  tiling;
    int           first_tile;
    int           first_row;  // of the matrix, for a view of its result

    const float * squares;  // if the product's input is still to be normed: [vector][pieces]
    int           pieces;
    float         per_column;
    float         eps;

    const float * addend;  // optional
    size_t        addend_stride;
    bool          addend_by_expert;
};

struct batch_join_args {
    batch_operand x;
    batch_operand up;  // if it has values, x is the gate of a GLU
    ggml_glu_op   glu;
    float         limit;
    const float * head_gain;  // optional: up is normed first, in heads of BATCH_NORM_COLUMNS
    float         head_eps;

    float * dst;  // optional: [vector][width]

    char *        input;  // optional
    const float * gain;   // optional: the input is x * gain, and the norm's factor is left to the product's join
    float *       squares;
    uint3         group_places;

    batch_routes routes;
    int          width;
    bool         in_place;  // all that there is to do is to add the spills to dst
};

struct batch_route_args {
    const int32_t * ids;
    size_t          token_stride;
    int             choices;  // of a token
    int             vectors;
    int             experts;
    int             group_places;
    batch_routes    routes;
};

// One of the product kernels.
struct batch_kernel {
    int places;
    int tile_rows;
    int align;  // that the rows need

    void (*launch)(ggml_backend_cuda_context & ctx, const batch_product_args & args);
};

// Those for a type, from the fewest places to the most. There are none if it has no decoder.
const std::vector<batch_kernel> & batch_hopper_kernels(ggml_type type);
const std::vector<batch_kernel> & batch_portable_kernels(ggml_type type);

// Whether this build has the Hopper kernels for the current device.
bool batch_hopper_available();

void batch_launch_join(ggml_backend_cuda_context & ctx, const batch_join_args & args, int vectors);
void batch_launch_route(ggml_backend_cuda_context & ctx, const batch_route_args & args);

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
