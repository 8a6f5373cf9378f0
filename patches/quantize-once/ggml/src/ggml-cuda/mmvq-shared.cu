#include "mmvq-shared.cuh"
#include "mmvq.cuh"

#include "ggml-impl.h"

static thread_local ggml_cuda_mmvq_shared * mmvq_shared_current = nullptr;

ggml_cuda_mmvq_shared::ggml_cuda_mmvq_shared(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, bool enabled) {
    static const bool allowed = getenv("GGML_CUDA_QUANTIZE_ONCE") == nullptr || atoi(getenv("GGML_CUDA_QUANTIZE_ONCE")) != 0;
    if (!enabled || !allowed) {
        return;
    }

    std::unordered_set<const ggml_tensor *> seen;
    std::unordered_set<const ggml_tensor *> written; // in place

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        if (node->view_src && !ggml_op_is_empty(node->op)) {
            written.insert(node->view_src);
        }
        if (node->op == GGML_OP_MUL_MAT && ggml_is_quantized(node->src[0]->type) &&
                ggml_nrows(node->src[1]) <= MMVQ_MAX_BATCH_SIZE && !seen.insert(node->src[1]).second) {
            shared.insert(node->src[1]);
        }
    }

    size_t size = 0;
    for (const ggml_tensor * t : seen) {
        if (written.count(t->view_src ? t->view_src : t)) {
            shared.erase(t);
        } else if (shared.count(t)) {
            size = std::max(size, ggml_nrows(t)*ggml_row_size(GGML_TYPE_Q8_1, GGML_PAD(t->ne[0], MATRIX_ROW_PADDING)));
        }
    }

    if (size > 0) {
        buffer.alloc(ctx.pool(), size);
        mmvq_shared_current = this;
    }
}

ggml_cuda_mmvq_shared::~ggml_cuda_mmvq_shared() {
    mmvq_shared_current = nullptr;
}

char * ggml_cuda_mmvq_shared::get(const ggml_tensor * src1, bool & ready) {
    ggml_cuda_mmvq_shared * self = mmvq_shared_current;

    ready = self && self->in_buffer == src1;
    if (!self || !self->shared.count(src1)) {
        return nullptr;
    }

    self->in_buffer = src1;
    return self->buffer.get();
}
