#include "batch-attention.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-choice.cuh"
#include "fattn-common.cuh"
#include "fattn.cuh"

constexpr int BATCH_FEWEST_QUERIES  = 16;  // tokens of a sequence
constexpr int BATCH_MOST_SCANS      = 4;   // that are kept; some models have a mask for each layer
constexpr int BATCH_MOST_WAVES      = 4;   // of split tiles, which bounds the memory for their parts
constexpr int BATCH_SCAN_THREADS    = 256;
constexpr int BATCH_SCAN_KEYS       = 256;  // of a CUDA block: eight for each lane
constexpr int BATCH_COMBINE_THREADS = 256;  // each has eight values

// What a block of the mask holds.
enum batch_mask_flag { BATCH_MASK_VISIBLE = 1, BATCH_MASK_NONZERO = 2 };

// Leaves those flags where the entries of the lists will be.
static __global__ void __launch_bounds__(BATCH_SCAN_THREADS) batch_mask_scan(const batch_mask mask) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ int flags[BATCH_SCAN_THREADS];

    const int key   = blockIdx.x * BATCH_SCAN_KEYS + threadIdx.x % WARP_SIZE * 8;
    const int first = blockIdx.y * BATCH_TILE_QUERIES / mask.sharing;
    const int last  = min(mask.tokens - 1, int((blockIdx.y + 1) * BATCH_TILE_QUERIES - 1) / mask.sharing);

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    int mine = 0;
#pragma unroll 4
    for (int token = first + threadIdx.x / WARP_SIZE; token <= last && key < mask.blocks * mask.keys;
         token += BATCH_SCAN_THREADS / WARP_SIZE) {
        constexpr uint32_t hidden = 0xFC00FC00;

        const uint4 x =
            *(const uint4 *) (mask.values + blockIdx.z * mask.sequence_stride + token * mask.token_stride + key);

        mine |= (x.x ^ hidden) | (x.y ^ hidden) | (x.z ^ hidden) | (x.w ^ hidden) ? BATCH_MASK_VISIBLE : 0;
        mine |= x.x | x.y | x.z | x.w ? BATCH_MASK_NONZERO : 0;
    }
    flags[threadIdx.x] = mine;
    __syncthreads();

    if (threadIdx.x < WARP_SIZE) {
        for (int i = threadIdx.x; i < BATCH_SCAN_THREADS; i += WARP_SIZE) {
            mine |= flags[i];
        }
        for (int lanes = 1; lanes < mask.keys / 8; lanes *= 2) {
            mine |= __shfl_xor_sync(0xFFFFFFFF, mine, lanes);
        }
        if (key % mask.keys == 0 && key < mask.blocks * mask.keys) {
            mask.list(blockIdx.z, blockIdx.y)[1 + key / mask.keys] = mine;
        }
    }
#else
    GGML_UNUSED(mask);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

// A warp makes a list of its flags.
static __global__ void __launch_bounds__(WARP_SIZE) batch_mask_list(const batch_mask mask) {
#ifdef AMPERE_MMA_AVAILABLE
    int * const list = mask.list(blockIdx.y, blockIdx.x);

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    int count = 0;
    for (int first = 0; first < mask.blocks; first += WARP_SIZE) {
        const int      block   = first + threadIdx.x;
        const int      flags   = block < mask.blocks ? list[1 + block] : 0;
        const unsigned visible = __ballot_sync(0xFFFFFFFF, flags & BATCH_MASK_VISIBLE);

        __syncwarp();
        if (flags & BATCH_MASK_VISIBLE) {
            list[1 + count + __popc(visible & ((1u << threadIdx.x) - 1))] = 2 * block + !!(flags & BATCH_MASK_NONZERO);
        }
        count += __popc(visible);
    }
    if (threadIdx.x == 0) {
        list[0] = count;
    }
#else
    GGML_UNUSED(mask);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

struct batch_combine_args {
    const half *  parts;
    const float * weights;
    float *       dst;
    int           splits;
    int           rows;
    int           pieces;  // of a row
};

static __global__ void __launch_bounds__(BATCH_COMBINE_THREADS) batch_attention_combine(const batch_combine_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    const int piece = blockIdx.x * BATCH_COMBINE_THREADS + threadIdx.x;
    const int row   = piece / args.pieces;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    if (row >= args.rows) {
        return;
    }

    float top = -1e30f;
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split) {
        top = fmaxf(top, args.weights[split * args.rows + row]);
    }

    float total  = 0.0f;
    float sum[8] = {};
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split) {
        const float weight = exp2f(args.weights[split * args.rows + row] - top);
        const uint4 part   = ((const uint4 *) args.parts)[split * args.rows * args.pieces + piece];

        total += weight;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            sum[i] += weight * __half2float(((const half *) &part)[i]);
        }
    }

    const float factor = total > 0.0f ? 1.0f / total : 0.0f;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
        *(float4 *) (args.dst + 8 * piece + i) =
            make_float4(factor * sum[i], factor * sum[i + 1], factor * sum[i + 2], factor * sum[i + 3]);
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

// Asked of the runtime, since a build need not link the driver.
static decltype(&cuTensorMapEncodeTiled) batch_map_encoder() {
    static void * const function = [] {
        void * found = nullptr;
#if CUDART_VERSION >= 12050
        CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
#else
        CUDA_CHECK(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault));
#endif
        return found;
    }();
    return decltype(&cuTensorMapEncodeTiled)(function);
}

// Describes K or V. Another type than F16 is first converted, into the room that upstream keeps for that.
static batch_cache batch_cache_of(ggml_backend_cuda_context & ctx, const ggml_tensor * t, const uintptr_t room) {
    const size_t unit = ggml_type_size(t->type);

    cuuint64_t strides[3] = { t->nb[1], t->nb[2], t->nb[3] };
    if (t->type != GGML_TYPE_F16 && ggml_is_contiguously_allocated(t)) {
        ggml_get_to_fp16_cuda(t->type)(t->data, (half *) room, ggml_nelements(t), ctx.stream());
        for (cuuint64_t & stride : strides) {
            stride = stride / unit * ggml_blck_size(t->type) * sizeof(half);
        }
    } else if (t->type != GGML_TYPE_F16) {
        ggml_get_to_fp16_nc_cuda(t->type)(t->data, (half *) room, t->ne[0], t->ne[1], t->ne[2], t->ne[3],
                                          t->nb[1] / unit, t->nb[2] / unit, t->nb[3] / unit, ctx.stream());
        for (int i = 0; i < 3; ++i) {
            strides[i] = t->ne[i] * (i ? strides[i - 1] : sizeof(half));
        }
    }

    const cuuint64_t sizes[4] = { cuuint64_t(t->ne[0]), cuuint64_t(t->ne[1]), cuuint64_t(t->ne[2]),
                                  cuuint64_t(t->ne[3]) };
    const cuuint32_t box[4]   = { 64, cuuint32_t(batch_block_keys(t->ne[0])), 1, 1 };
    const cuuint32_t steps[4] = { 1, 1, 1, 1 };

    void * const data = t->type == GGML_TYPE_F16 ? t->data : (void *) room;

    batch_cache    cache  = { {}, (const char *) data, strides[0], strides[1] };
    const CUresult result = batch_map_encoder()(&cache.map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 4, data, sizes, strides,
                                                box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    GGML_ASSERT(result == CUDA_SUCCESS);
    return cache;
}

static ggml_cuda_flash_attn_ext_f16_extra_data batch_room(const ggml_tensor * node) {
    return ggml_cuda_flash_attn_ext_get_f16_extra_data(node, true, true);
}

// The number with the least estimated time, in microseconds. The mask is not known here, so all blocks count.
static int batch_splits(const int tiles, const int blocks, const int head_size, const int nsm) {
    const double block   = head_size == 64 ? 1.1 : 1.7;
    const double start   = 2.0 + head_size / 64.0;
    const double combine = 3.0;
    const double part    = head_size / 5000.0;

    const auto time = [&](const int splits) {
        return (tiles * splits + nsm - 1) / nsm * (start + block * ((blocks + splits - 1) / splits)) +
               (splits > 1 ? combine + part * tiles * splits : 0.0);
    };

    int best = 1;
    for (int splits = 2; splits <= std::min(blocks, BATCH_MOST_WAVES * nsm / tiles); ++splits) {
        best = time(splits) < 0.97 * time(best) ? splits : best;
    }
    return best;
}

bool batch_attention::has_many_tokens(const ggml_tensor * node) {
    return node->op == GGML_OP_FLASH_ATTN_EXT && node->src[0]->ne[1] >= BATCH_FEWEST_QUERIES;
}

const char * batch_attention::obstacle(const ggml_tensor * node) const {
    static const bool off = getenv("GGML_CUDA_BATCH_ATTENTION") && atoi(getenv("GGML_CUDA_BATCH_ATTENTION")) == 0;

    const ggml_tensor * q    = node->src[0];
    const ggml_tensor * k    = node->src[1];
    const ggml_tensor * v    = node->src[2];
    const ggml_tensor * mask = node->src[3];

    if (off) {
        return "GGML_CUDA_BATCH_ATTENTION=0";
    }
    if (!batch_choice::of(ctx.device).hopper || !batch_map_encoder()) {
        return "it needs a Hopper GPU";
    }
    if (k->ne[0] != v->ne[0] || (k->ne[0] != 64 && k->ne[0] != 128 && k->ne[0] != 256)) {
        return "it needs heads of 64, 128 or 256";
    }

    const auto aligned = [](const ggml_tensor * t) {
        return t->nb[0] == ggml_type_size(t->type) && (uintptr_t(t->data) | t->nb[1] | t->nb[2] | t->nb[3]) % 16 == 0;
    };
    const auto readable = [&](const ggml_tensor * t) {
        const bool converts = t->nb[0] == ggml_type_size(t->type) && ggml_get_to_fp16_nc_cuda(t->type) &&
                              t->view_src != k && (t == k || t->data != k->data);
        const bool has_keys = node->src[5] ? t->ne[1] >= batch_block_keys(t->ne[0]) && t->ne[3] == 1 :
                                             t->ne[1] == mask->ne[0] && t->ne[3] == q->ne[3];
        return has_keys && t->ne[2] == k->ne[2] && (t->type == GGML_TYPE_F16 ? aligned(t) : converts);
    };

    // no ALiBi, and no sparse mask
    const bool plain = ggml_get_op_params_f32(node, 1) == 0.0f && ggml_get_op_params_i32(node, 4) == 0;

    const bool fits =
        plain && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && aligned(mask) &&
        mask->ne[0] % batch_block_keys(k->ne[0]) == 0 && q->type == GGML_TYPE_F32 && aligned(q) && aligned(node) &&
        ggml_is_contiguous(node) && ggml_nelements(node) <= INT_MAX && readable(k) && readable(v) &&
        batch_room(node).end - uintptr_t(node->data) <= ggml_cuda_flash_attn_ext_get_alloc_size(ctx.device, node);

    return fits ? nullptr : "it has no kernel for this kind of attention";
}

const batch_mask & batch_attention::scanned(const ggml_tensor * node) {
    const ggml_tensor * q  = node->src[0];
    const ggml_tensor * of = node->src[3];

    batch_mask mask      = {};
    mask.values          = (const half *) of->data;
    mask.token_stride    = of->nb[1] / sizeof(half);
    mask.sequence_stride = of->nb[3] / sizeof(half);
    mask.sequences       = of->ne[3];
    mask.tokens          = q->ne[1];
    mask.sharing         = q->ne[2] / node->src[1]->ne[2];
    mask.tiles           = (mask.tokens * mask.sharing + BATCH_TILE_QUERIES - 1) / BATCH_TILE_QUERIES;
    mask.keys            = batch_block_keys(q->ne[0]);
    mask.blocks          = of->ne[0] / mask.keys;

    for (const scan & s : scans) {
        if (s.of == of && s.mask.tokens == mask.tokens && s.mask.sharing == mask.sharing && s.mask.keys == mask.keys) {
            return s.mask;
        }
    }
    if (scans.size() == BATCH_MOST_SCANS) {
        scans.pop_front();
    }
    scan & s = scans.emplace_back();

    mask.lists = scratch.take<int>(s.held, size_t(mask.sequences) * mask.tiles * (1 + mask.blocks), true);
    s.of       = of;
    s.mask     = mask;

    const dim3 blocks((of->ne[0] + BATCH_SCAN_KEYS - 1) / BATCH_SCAN_KEYS, mask.tiles, mask.sequences);
    ggml_cuda_launch_early<batch_mask_scan>(ctx, blocks, BATCH_SCAN_THREADS, 0, true, mask);
    ggml_cuda_launch_early<batch_mask_list>(ctx, dim3(mask.tiles, mask.sequences), WARP_SIZE, 0, true, mask);
    return s.mask;
}

void batch_attention::run(const ggml_tensor * node) {
    const ggml_tensor * q = node->src[0];
    const ggml_tensor * k = node->src[1];

    const int   head_size = q->ne[0];
    const float scale     = ggml_get_op_params_f32(node, 0);
    const float cap       = ggml_get_op_params_f32(node, 2);

    batch_attention_args args = {};
    args.caches[0]            = batch_cache_of(ctx, k, batch_room(node).K);
    args.caches[1]            = batch_cache_of(ctx, node->src[2], batch_room(node).V);
    args.mask                 = scanned(node);
    args.q                    = (const float *) q->data;
    args.sinks                = node->src[4] ? (const float *) node->src[4]->data : nullptr;
    args.scale                = cap != 0.0f ? scale / cap : scale * BATCH_LOG2_E;
    args.cap                  = cap * BATCH_LOG2_E;
    args.heads                = q->ne[2];
    args.dst                  = (float *) node->data;
    args.rows                 = ggml_nrows(node);
    args.splits               = batch_splits(args.mask.tiles * k->ne[2] * q->ne[3], args.mask.blocks, head_size,
                                             ggml_cuda_card_of(ctx.device).nsm);
    for (int i = 0; i < 3; ++i) {
        args.q_strides[i] = q->nb[1 + i] / sizeof(float);
    }
    if (const ggml_tensor * rows = node->src[5]) {
        args.key_rows        = (const int32_t *) rows->data;
        args.key_rows_stride = rows->nb[1] / sizeof(int32_t);
    }

    batch_scratch::holder held;
    if (args.splits > 1) {
        args.parts   = scratch.take<half>(held, args.splits * ggml_nelements(node));
        args.weights = scratch.take<float>(held, args.splits * args.rows);
    }
    batch_launch_attention(ctx, args, head_size, q->ne[3]);

    if (args.splits > 1) {
        const batch_combine_args combine = {
            args.parts, args.weights, args.dst, args.splits, args.rows, head_size / 8
        };

        const int blocks = (combine.rows * combine.pieces + BATCH_COMBINE_THREADS - 1) / BATCH_COMBINE_THREADS;
        ggml_cuda_launch_early<batch_attention_combine>(ctx, blocks, BATCH_COMBINE_THREADS, 0, true, combine);
    }
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
