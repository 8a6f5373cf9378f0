#pragma once

// What the kernels of the batch products are told.
//
//   floats --join--> input --product--> parts of sums --join--> floats, or the next input, or both
//
// A product with enough tiles adds its parts itself. If it is a gate and its up, it then writes the next input too.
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
constexpr int BATCH_INPUT_ALIGN  = 16384;  // compute-sanitizer refuses a bulk copy across two mappings of the pool
constexpr int BATCH_MAX_MATRICES = 4;
constexpr int BATCH_MAX_WARPS    = 16;
constexpr int BATCH_MAX_EXPERTS  = 512;
constexpr int BATCH_MAX_ROUTED   = 65535;  // vectors

// The vectors sorted by expert, with each expert's padded to whole groups. All null for a dense product, in which a
// vector's place is its index.
struct batch_routes {
    int * groups;
    int * expert_of_group;
    int * vector_of_place;  // -1 for padding
    int * place_of_vector;  // both -1 if it chose no expert, and then its result is 0
    int * expert_of_vector;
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
// spill. The parts are added in the order of the workers, so the same input gives the same bits.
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

    __host__ __device__ int share(const int units) const { return unsigned(units + workers - 1) / unsigned(workers); }
};

// A norm whose factor is applied only to the sums of a product.
struct batch_late_norm {
    float * squares;  // [piece][place], or null if there is no norm
    int     pieces;
    int     places;
    float   per_column;
    float   eps;

    __device__ float factor(const int place) const {
        float sum = 0.0f;
#pragma unroll 4
        for (int i = 0; i < pieces; ++i) {
            sum += squares[i * places + place];
        }
        return squares ? rsqrtf(sum * per_column + eps) : 1.0f;
    }
};

// All the GLUs are this function.
struct batch_activation {
    float limit  = INFINITY;
    float shift  = 0.0f;
    float linear = 1.0f;
    float cubic  = 0.0f;

    __device__ float operator()(const float gate, const float up) const {
        // a limit must not hide a NaN
        const float g = gate > limit ? limit : gate;
        const float u = fabsf(up) > limit ? copysignf(limit, up) : up;
        return (u + shift) * (g / (1.0f + expf(-g * (linear + cubic * g * g))));
    }
};

struct batch_addend {
    const float * values;  // optional
    int           stride;  // from one vector or expert to the next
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

    // With these flags, which are 0 between launches, the product adds its parts and applies the norm.
    int *           spilled;  // [worker][warp]
    batch_late_norm norm;

    // With this, there is one matrix of gates. A warp has 8 of its rows and 8 of up, and writes their GLU.
    char *           next_input;
    batch_addend     biases[2];
    batch_activation activation;

    int64_t lower_bytes;  // from a warp's first row to its ninth

    int  vectors;
    int  columns;
    int  row_bytes;
    bool early;  // the weights may be read while earlier kernels still run
};

// Where the tensor cores expect 16 bytes of a place: the eight pieces of a slab are permuted, to spread over the banks.
static __device__ __forceinline__ int batch_input_offset(const int place, const int piece) {
    return 128 * place + 16 * (piece ^ place % 8);
}

// Where in an input a place has the slab with this column.
static __device__ __forceinline__ size_t batch_slab_offset(const int group, const int places, const int width,
                                                           const int column) {
    const int slabs = GGML_PAD(width, BATCH_COLUMNS) / BATCH_SLAB_COLUMNS;
    return size_t(group * slabs + column / BATCH_SLAB_COLUMNS) * (128 * places);
}

// A value that is read between two products: floats, or the parts of a product.
struct batch_operand {
    const float * values;  // vector v starts at (v % inner) * inner_stride + (v / inner) * outer_stride
    uint3         inner;
    size_t        inner_stride;
    size_t        outer_stride;

    const float * spill;  // null if the values are whole
    batch_tiling  tiling;
    uint3         share;
    int           first_tile;
    int           first_row;  // of the matrix, for a view of its result

    batch_late_norm norm;
    batch_addend    addend;
    const int *     experts;  // optional: of each vector, which then choose the addend
};

// In the order of the work. All but x and the width is optional.
struct batch_join_args {
    batch_operand x;
    int           width;

    // If x has so many vectors for each of the join's, it is their sum with these weights.
    const float * weights;
    int           choices;

    // x is a gate for up, which may first be normed in heads of 128.
    batch_operand    up;
    batch_activation activation;
    const float *    head_gain;
    float            head_eps;

    // Or x is in heads that lie this much apart, and up is multiplied only by its sigmoid.
    int   gate_gap;
    uint3 gate_head;

    const float * gates;  // of each vector: x is multiplied by the sigmoid
    batch_addend  addends[2];

    float * dst;       // [vector][width]
    bool    in_place;  // all that there is to do is to add the spills to dst, or to clear a vector with no expert

    const float *   gain;  // the input is x * gain, and the norm's factor is left for later
    batch_late_norm norm;
    char *          input;
    const int *     place_of_vector;
    int             copies = 1;  // so many vectors of the input are each of the join's
    uint3           group_places;
};

// A product's sums that only have to be made whole.
struct batch_finish {
    batch_operand x;
    float *       dst;  // [vector][width]
    int           width;
};

struct batch_route_args {
    const int32_t * ids;
    size_t          token_stride;
    uint3           choices;  // of a token
    int             vectors;
    int             experts;
    int             group_places;
    batch_routes    routes;
};

struct batch_floats_args {
    const float * weights;
    const float * x;
    const float * bias;  // optional
    float *       dst;
    int           columns;
    int           rows;
    int           vectors;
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

// So many vectors fill a card, and a join does not cut them into pieces.
constexpr int BATCH_JOIN_MANY = 256;

// The pieces into which a join cuts each vector.
int batch_join_pieces(int width, int vectors);

void batch_launch_join(ggml_backend_cuda_context & ctx, const batch_join_args & args, int vectors);
void batch_launch_finishes(ggml_backend_cuda_context & ctx, const std::vector<batch_finish> & finishes, int vectors);
void batch_launch_floats(ggml_backend_cuda_context & ctx, const batch_floats_args & args);
void batch_launch_route(ggml_backend_cuda_context & ctx, const batch_route_args & args);

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
