#pragma once

// Latent attention for a few tokens in three launches. All the heads attend to one cache row a token, which is a
// compressed vector followed by a rotated part. Each head has a matrix that takes its query into that space, and one
// that takes its result out. This header describes the launches and needs no CUDA.

#include "fattn-decode.h"

constexpr int LATENT_MAX_TOKENS = 4;    // of a sequence, or of a product without its attention
constexpr int LATENT_MAX_RANK   = 512;  // and a multiple of 64
constexpr int LATENT_ROTATED    = 64;

// in floats
struct latent_strides {
    int head;
    int token;
};

// dst = w[head]*x[head] for each head and token
struct head_products {
    const char *  w;
    const float * x;  // aligned to 16 bytes, as are its strides
    float *       dst;

    latent_strides x_strides;
    latent_strides dst_strides;

    ggml_type type;

    int ncols;
    int nrows;
    int n_heads;
    int n_tokens;
};

// What else a token needs before its attention. The rotated part of a query follows its product.
struct latent_token {
    const float *   q_tail;
    const float *   q_factor;    // optional: one for each token
    const float *   compressed;  // aligned as x, and normed on the way
    const float *   gain;
    const float *   k_tail;
    const int64_t * cells;  // of the cache, which is in F16
    char *          cache;
    size_t          row_size;

    latent_strides q_tail_strides;
    int            compressed_stride;
    int            k_tail_stride;

    float eps;

    fattn_rope rope;  // with no positions, nothing is rotated
};

// The attention over each part of the cache: for every token, head and part, its result and the logarithm of its
// weight.
struct latent_parts {
    ggml_fp16_t * results;
    float *       weights;
    int           n;
};

struct latent_attention_args {
    const ggml_tensor * op;  // for shapes, the scale and the cache

    const char * Q;
    const char * mask;
    const int *  rows;

    head_products out;  // has no x
};

// Looks only at the type and the sizes.
bool ggml_cuda_head_products_supported(const head_products & products);

// The token is optional. With overlap, the weights, the gain and the positions are read before earlier kernels have
// ended.
void ggml_cuda_head_products(ggml_backend_cuda_context & ctx, const head_products & products,
                             const latent_token * token, bool overlap);

// The same with the sum of the parts for x.
void ggml_cuda_head_products_of_parts(ggml_backend_cuda_context & ctx, const head_products & products,
                                      const latent_parts & parts);

// Whether these launches beat upstream's for the tokens of this GGML_OP_FLASH_ATTN_EXT.
bool ggml_cuda_latent_attention_pays(int device, const ggml_tensor * op);

// The attention and the products after it. With overlap, the mask and the rows are read before earlier kernels have
// ended.
void ggml_cuda_latent_attention(ggml_backend_cuda_context & ctx, const latent_attention_args & args, bool overlap);
