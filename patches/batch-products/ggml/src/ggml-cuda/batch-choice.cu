#include "batch-choice.cuh"

#include "batch-match.h"
#include "mmv-stream.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

// Of a product of floats: the results that one kernel without tensor cores does faster than a library.
constexpr int BATCH_MOST_FLOAT_RESULTS = 8192;

// From here on the portable kernels clearly beat upstream's on Hopper, as they should on an A100 or a B200. The other
// cards run 16-bit products at a quarter of their 8-bit rate, or are not known to do better.
constexpr int BATCH_FEWEST_PORTABLE_TOKENS = 32;

// Each expert's tokens are padded to whole groups. Beyond this, that input would take far more memory than upstream's.
constexpr size_t BATCH_MOST_ROUTED_BYTES = 256 << 20;

#ifdef GGML_CUDA_FORCE_CUBLAS
constexpr bool BATCH_CUBLAS_FORCED = true;
#else
constexpr bool BATCH_CUBLAS_FORCED = false;
#endif

static bool batch_has_fast_16_bit_products(const int cc) {
    return cc == GGML_CUDA_CC_AMPERE || cc == GGML_CUDA_CC_HOPPER || cc / 100 == 10;
}

static int64_t batch_tokens(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : ggml_nrows(node);
}

// Any other matrix of halves is a cache, a copy of one or an input, which must not be rounded to bfloat16.
static bool batch_is_stored(const ggml_tensor * t) {
    return t->op == GGML_OP_NONE && t->buffer &&
           ggml_backend_buffer_get_usage(t->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

batch_choice::batch_choice(const int device) {
    const int            cc      = ggml_cuda_info().devices[device].cc;
    const ggml_cuda_card card    = ggml_cuda_card_of(device);
    const char *         setting = getenv("GGML_CUDA_BATCH");

    if (setting && atoi(setting) == 0) {
        obstacle = "GGML_CUDA_BATCH=0";
    } else if (BATCH_CUBLAS_FORCED) {
        obstacle = "this build has GGML_CUDA_FORCE_CUBLAS";
    } else if (!ampere_mma_available(cc) || card.shared < 99 * 1024) {
        obstacle = "they need an NVIDIA GPU from Ampere on";
    } else if (!setting && !batch_has_fast_16_bit_products(cc)) {
        obstacle = "upstream's are expected to be as fast on this GPU; GGML_CUDA_BATCH=1 tries these";
    } else {
        hopper  = card.bulk && card.shared >= 227 * 1024 && batch_hopper_available();
        workers = !hopper && ggml_cuda_info().devices[device].smpbo >= 200 * 1024 ? 2 * card.nsm : card.nsm;
        forced  = setting;
    }
}

const batch_choice & batch_choice::of(const int device) {
    static std::once_flag                once[GGML_CUDA_MAX_DEVICES];
    static std::unique_ptr<batch_choice> choices[GGML_CUDA_MAX_DEVICES];

    std::call_once(once[device], [&] { choices[device].reset(new batch_choice(device)); });
    return *choices[device];
}

const std::vector<batch_kernel> & batch_choice::kernels(const ggml_type type) const {
    return hopper ? batch_hopper_kernels(type) : batch_portable_kernels(type);
}

bool batch_choice::has_many_tokens(const ggml_tensor * node) {
    return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) &&
           batch_tokens(node) > mmv_stream_max_tokens(node->src[0]->type);
}

// Upstream gives large dense batches of F16, BF16 and IQ1_M to cuBLAS, whose wider tiles then make up for its launches.
bool batch_choice::wins(const ggml_tensor * node) const {
    const int64_t tokens = batch_tokens(node);
    const bool    routed = node->src[2];

    if (mmv_is_half(node->src[0]->type)) {
        return routed || tokens <= (hopper ? 96 : 16);
    }
    return hopper || (tokens >= BATCH_FEWEST_PORTABLE_TOKENS &&
                      (routed || node->src[0]->type != GGML_TYPE_IQ1_M || tokens <= 256));
}

bool batch_choice::wants(const ggml_tensor * node) const {
    return !obstacle && has_many_tokens(node) && (forced || wins(node));
}

bool batch_choice::takes(const ggml_tensor * node) const {
    if (!wants(node) || kernels(node->src[0]->type).empty()) {
        return false;
    }
    const ggml_tensor * weights = node->src[0];
    const ggml_tensor * x       = node->src[1];
    const ggml_tensor * ids     = node->src[2];

    const bool plain = ggml_get_op_params_i32(node, 1) == GGML_HINT_NONE &&
                       ggml_prec_get_src(node, 1) != GGML_PREC_F32 &&
                       (ids || !mmv_is_half(weights->type) || batch_is_stored(weights));

    const bool rows_fit = weights->ne[0] % BATCH_SLAB_COLUMNS == 0 && weights->ne[3] == 1 &&
                          weights->nb[0] == ggml_type_size(weights->type) &&
                          weights->nb[1] == ggml_row_size(weights->type, weights->ne[0]) &&
                          (uintptr_t(weights->data) | weights->nb[2]) % kernels(weights->type)[0].align == 0;

    const bool experts_fit = ids ? weights->ne[2] <= BATCH_MAX_EXPERTS && ggml_nrows(node) <= BATCH_MAX_ROUTED &&
                                       input_size(node) <= BATCH_MOST_ROUTED_BYTES && ids->nb[0] == sizeof(int32_t) &&
                                       (x->ne[1] == 1 || x->ne[1] == ids->ne[0]) :
                                   weights->ne[2] == 1;

    return plain && rows_fit && experts_fit && batch_is_floats(x) && batch_is_floats(node) && ggml_is_contiguous(node);
}

bool batch_choice::takes_floats(const ggml_tensor * node) const {
    return wants(node) && batch_is_float_product(node) && ggml_nelements(node) <= BATCH_MOST_FLOAT_RESULTS &&
           node->src[0]->ne[0] >= 1024;
}

// With fewer tiles than workers, a tile's parts all end at once, and a join adds them sooner. Up to a point, it still
// pays to spare a GLU its join.
bool batch_choice::completes(const ggml_tensor * node, const int tiles, const bool gated) const {
    return node->src[2] || (gated ? 2 * tiles : tiles) >= workers;
}

int batch_choice::groups(const ggml_tensor * node) const {
    const int64_t vectors = ggml_nrows(node);
    const int64_t partial = std::min(vectors, node->src[0]->ne[2]);  // each expert's last

    return (vectors - partial) / kernel(node).places + partial;
}

size_t batch_choice::input_size(const ggml_tensor * node) const {
    return sizeof(nv_bfloat16) * groups(node) * kernel(node).places * GGML_PAD(node->src[0]->ne[0], BATCH_COLUMNS);
}

const batch_kernel & batch_choice::kernel(const ggml_tensor * node) const {
    const std::vector<batch_kernel> & all = kernels(node->src[0]->type);

    // Tokens are spread evenly over the fewest groups. Most experts should fit in one, although some get more.
    // But the smallest groups are so much faster that some experts may well take two.
    const double each   = double(ggml_nrows(node)) / node->src[0]->ne[2];
    const double spare  = each <= 0.75 * all[0].places ? 0 : 4 * sqrt(each);
    const double wanted = node->src[2] ? each + spare : each / ceil(each / all.back().places);

    return *std::find_if(all.begin(), all.end() - 1, [&](const batch_kernel & k) { return k.places >= wanted; });
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
