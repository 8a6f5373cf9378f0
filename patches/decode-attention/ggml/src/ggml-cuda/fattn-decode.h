#pragma once

// Attention for one query per sequence or a short draft, and the work on Q, K and V that comes before it.
// This header describes the launches and needs no CUDA.

#include "ggml.h"

struct ggml_backend_cuda_context;

// Whether the kernel is enabled, and serves such a cache on this device.
bool ggml_cuda_flash_attn_ext_decode_supported(int device, ggml_type type_k, ggml_type type_v, int64_t head_k, int64_t head_v);

// Whether it is the kernel to use for this GGML_OP_FLASH_ATTN_EXT.
bool ggml_cuda_flash_attn_ext_decode_applies(int device, const ggml_tensor * dst);

void ggml_cuda_flash_attn_ext_decode(ggml_backend_cuda_context & ctx, ggml_tensor * dst);

// The heads of Q, K or V as a matrix product leaves them: head = hadamard(rope(rms_norm(x)*gain)*scale).
struct fattn_heads {
    const float * x;
    const float * gain; // optional

    int   head_stride; // floats
    int   token_stride;
    int   n_heads;
    float eps;         // negative for no norm
    float scale;
    bool  rotate;
    int   hadamard;    // the size of the transform, or 0

    // Token i goes to row rows[i], or to row i. The heads of a row are contiguous.
    char          * dst;
    const int64_t * rows;
    size_t          row_size;
    ggml_type       type;
};

struct fattn_rope {
    const int32_t * pos;
    const float   * freq_factors; // optional

    int   n_dims;
    int   mode;
    int   sections[4];
    float theta_scale;
    float freq_scale;
    float ext_factor;
    float magnitude;
    float corr_dims[2];
};

struct fattn_qkv {
    fattn_heads heads[3];
    fattn_rope  rope;

    int head_size;
    int n_tokens;
};

// Finishes Q and stores K and V, in one launch. With overlap, the gains and positions are read before earlier kernels have ended.
void ggml_cuda_fattn_qkv(ggml_backend_cuda_context & ctx, const fattn_qkv & qkv, bool overlap);

// The operands of one attention. The layers that have the same mask and as many heads and tokens can share a scan of it.
struct fattn_decode_step {
    const ggml_tensor * op; // for shapes, parameters and the caches

    const char  * Q;
    const char  * mask;
    const int   * rows;
    const float * sinks;
    float       * dst;

    bool hadamard; // each run of 64 values of the result is transformed, which undoes the rotation of a quantized V

    const float * gate; // optional: the result is then multiplied by its sigmoid
    int           gate_head_stride;
    int           gate_token_stride;

    void * scan;     // of ggml_cuda_fattn_decode_scan_size bytes
    bool   scanned;  // by an earlier step, since which nothing has written the mask, the rows, the sinks or the positions
    bool   settled;  // nor the caches

    const fattn_qkv * qkv; // Optional, for F16 caches and one query per sequence. Takes the place of Q and of ggml_cuda_fattn_qkv.
};

// Whether it goes to the kernel for drafts, which reads the cache once for all of a sequence's queries and takes no qkv.
bool ggml_cuda_fattn_decode_as_draft(const ggml_tensor * op);

size_t ggml_cuda_fattn_decode_scan_size(const ggml_tensor * op);

void ggml_cuda_fattn_decode_step(ggml_backend_cuda_context & ctx, const fattn_decode_step & step);
