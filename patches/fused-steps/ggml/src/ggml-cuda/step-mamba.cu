#include "mamba-step.h"
#include "step-plan.h"

#include <cstdlib>

struct mamba_fused_step : fused_step {
    mamba_step_args args = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_mamba_step(ctx, args, overlap);
    }
};

// The copy that puts the next state of n floats in the cache that this node reads, if a step at last may do that. Or
// null.
static const ggml_tensor * mamba_match_store(const step_graph & graph, const ggml_tensor * reader,
                                             const ggml_tensor * row, const int64_t n, const ggml_tensor * last) {
    const ggml_tensor * cache = reader->src[0];
    const ggml_tensor * store = graph.writer(cache, graph.index(last));

    const bool fits = store && store->op == GGML_OP_CPY && graph.index(store) > graph.index(reader) &&
                      graph.lasting(cache) && graph.writes(cache) == 1 && graph.unread(cache, store, last) &&
                      cache->type == GGML_TYPE_F32 && ggml_is_contiguous(cache) && ggml_is_contiguous(store) &&
                      store->type == GGML_TYPE_F32 && ggml_nelements(store) == n &&
                      ((float *) store->data - (float *) cache->data) % n == 0 && uintptr_t(cache->data) % 16 == 0 &&
                      ggml_nelements(row) == 1 && graph.constant(row);
    return fits ? store : nullptr;
}

void step_match_mamba(step_plan & plan, const ggml_tensor * node) {
    static const bool off = getenv("GGML_CUDA_STREAM_MAMBA") && atoi(getenv("GGML_CUDA_STREAM_MAMBA")) == 0;

    const step_graph & graph = plan.graph;

    // node = rms_norm(silu(z)*(scan + x*skip))*gain, or the same without the norm
    const ggml_tensor * norm = node->op == GGML_OP_MUL ? graph.inner(node->src[0], GGML_OP_RMS_NORM) : nullptr;
    const ggml_tensor * glu  = norm ? graph.inner(norm->src[0], GGML_OP_GLU) : node;
    const ggml_tensor * sum =
        glu && glu->op == GGML_OP_GLU && glu->src[1] ? graph.inner(glu->src[1], GGML_OP_ADD) : nullptr;
    const ggml_tensor * skipped = sum ? graph.inner(sum->src[1], GGML_OP_MUL) : nullptr;
    const ggml_tensor * scan    = skipped ? graph.find(step_root(sum->src[0]), GGML_OP_SSM_SCAN) : nullptr;
    if (off || !scan || ggml_get_glu_op(glu) != GGML_GLU_OP_SWIGLU || graph.uses(scan) != 2 || graph.escapes(scan)) {
        return;
    }

    const ggml_tensor * x     = scan->src[1];
    const ggml_tensor * z     = graph.plain(glu->src[0]);
    const ggml_tensor * decay = scan->src[3];
    const ggml_tensor * skip  = skipped->src[1];
    const ggml_tensor * gain  = norm ? node->src[1] : nullptr;

    const int64_t S        = scan->src[0]->ne[0];
    const int64_t n_heads  = x->ne[1];
    const int64_t n_groups = scan->src[4]->ne[1];
    const int64_t inner    = x->ne[0] * n_heads;
    const int64_t channels = inner + 2 * n_groups * S;

    // whether t is n floats of whole, from this offset on
    const auto is_part = [&](const ggml_tensor * t, const ggml_tensor * whole, const int64_t offset, const int64_t n) {
        return step_root(t) == whole && t->data == (const float *) whole->data + offset && graph.floats(t, n);
    };

    if (S % 32 != 0 || S > MAMBA_STEP_MAX_STATE || inner * S > INT32_MAX || n_heads % n_groups != 0 ||
        !is_part(sum->src[0], scan, 0, inner) || skipped->src[0] != x || !ggml_are_same_shape(sum, x) ||
        !graph.floats(z, inner) || skip->ne[1] != n_heads || !graph.constant_floats(skip, n_heads) ||
        !graph.constant_floats(decay, n_heads) ||
        (norm && (norm->ne[0] * n_groups != inner || !graph.constant_floats(gain, inner)))) {
        return;
    }

    // x, B and C are the parts of silu(conv(concat(window, xbc)) + bias)
    const ggml_tensor * mixed = graph.find(step_root(x), GGML_OP_UNARY);
    const ggml_tensor * biased =
        mixed && ggml_get_unary_op(mixed) == GGML_UNARY_OP_SILU ? graph.find(mixed->src[0], GGML_OP_ADD) : nullptr;
    const ggml_tensor * conv   = biased ? graph.find(biased->src[0], GGML_OP_SSM_CONV) : nullptr;
    const ggml_tensor * window = conv ? graph.find(conv->src[0], GGML_OP_CONCAT) : nullptr;
    const ggml_tensor * fetch  = window ? graph.find(window->src[0], GGML_OP_GET_ROWS) : nullptr;
    const ggml_tensor * dt     = graph.find(scan->src[2], GGML_OP_ADD);

    if (!fetch || !dt || window->ne[0] != MAMBA_STEP_WINDOW || ggml_nrows(window) != channels ||
        ggml_get_op_params_i32(window, 0) != 0 || !graph.floats(window->src[1], channels) ||
        !graph.constant_floats(conv->src[1], MAMBA_STEP_WINDOW * channels) ||
        !graph.constant_floats(biased->src[1], channels) || !is_part(x, mixed, 0, inner) ||
        !is_part(scan->src[4], mixed, inner, n_groups * S) ||
        !is_part(scan->src[5], mixed, inner + n_groups * S, n_groups * S) || !graph.floats(dt->src[0], n_heads) ||
        !graph.constant_floats(dt->src[1], n_heads)) {
        return;
    }

    const int64_t window_size = (MAMBA_STEP_WINDOW - 1) * channels;

    const ggml_tensor * conv_store  = mamba_match_store(graph, fetch, fetch->src[1], window_size, node);
    const ggml_tensor * state_store = mamba_match_store(graph, scan, scan->src[6], inner * S, node);
    if (!conv_store || !state_store || !is_part(state_store->src[0], scan, inner, inner * S)) {
        return;
    }

    const ggml_tensor * tail = conv_store->src[0];
    if (step_root(tail) != window || tail->data != (const float *) window->data + 1 ||
        tail->ne[0] != MAMBA_STEP_WINDOW - 1 || tail->ne[1] != channels || tail->nb[1] != window->nb[1]) {
        return;
    }

    mamba_fused_step & step = plan.add<mamba_fused_step>(graph.index(node));
    mamba_step_args &  args = step.args;

    args.n_heads    = n_heads;
    args.head_size  = x->ne[0];
    args.n_groups   = n_groups;
    args.state_size = S;
    args.eps        = norm ? ggml_get_op_params_f32(norm, 0) : 0.0f;
    args.conv       = { (const float *) fetch->src[0]->data, nullptr, (float *) conv_store->data, size_t(window_size) };
    args.state      = { (const float *) scan->src[0]->data, nullptr, (float *) state_store->data, size_t(inner * S) };

    plan.read(step, args.xbc, graph.plain(window->src[1]));
    plan.read(step, args.z, z);
    plan.read(step, args.dt, graph.plain(dt->src[0]));
    plan.read(step, args.conv_weights, conv->src[1]);
    plan.read(step, args.conv_bias, biased->src[1]);
    plan.read(step, args.dt_bias, dt->src[1]);
    plan.read(step, args.decay, decay);
    plan.read(step, args.skip, skip);
    plan.read(step, args.gain, gain);
    plan.read(step, args.conv.row, fetch->src[1]);
    plan.read(step, args.state.row, scan->src[6]);
    plan.write(step, args.dst, node);
    plan.keep(args.counts, nullptr, n_groups * sizeof(uint32_t), true);
    plan.replace(conv_store);
    plan.replace(state_store);
}
