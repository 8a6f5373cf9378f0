#include "delta-net-step.h"
#include "step-plan.h"

struct delta_net_fused_step : fused_step {
    delta_net_step_args args = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_delta_net_step(ctx, args, overlap);
    }
};

// A state that the graph fetches from a cache, and the copy that puts the next one there.
struct step_state {
    const ggml_tensor * fetch = nullptr;
    const ggml_tensor * store = nullptr;
};

static bool step_match_state(const step_graph & graph, const ggml_tensor * t, const ggml_tensor * last, step_state & match) {
    match.fetch = graph.find(t, GGML_OP_GET_ROWS);
    if (!match.fetch || ggml_nrows(match.fetch) != 1 || !graph.constant(match.fetch->src[1])) {
        return false;
    }

    const ggml_tensor * cache = match.fetch->src[0];

    match.store = graph.writer(cache, graph.index(last));
    return match.store && match.store->op == GGML_OP_CPY && graph.index(match.store) > graph.index(match.fetch) &&
        graph.lasting(cache) && cache->type == GGML_TYPE_F32 && graph.writes(cache) == 1 && graph.unread(cache, match.store, last) &&
        ggml_is_contiguous(match.store) && ggml_nelements(match.store) == cache->ne[0] &&
        ((char *) match.store->data - (char *) cache->data) % cache->nb[1] == 0 && (uintptr_t(cache->data) | cache->nb[1]) % 16 == 0;
}

static void step_use_state(step_plan & plan, fused_step & step, delta_net_step_state & state, const step_state & match) {
    state.all      = (const float *) match.fetch->src[0]->data;
    state.row_size = match.fetch->src[0]->nb[1]/sizeof(float);
    state.next     = (float *) match.store->data;
    plan.read(step, state.row, match.fetch->src[1]);
    plan.replace(match.store);
}

// Whether t is n floats of node, from this offset on.
static bool step_is_part(const step_graph & graph, const ggml_tensor * t, const ggml_tensor * node, const int64_t offset, const int64_t n) {
    return step_root(t) == node && t->data == (const float *) node->data + offset && graph.floats(t, n);
}

static const ggml_tensor * step_argument(const step_graph & graph, const ggml_tensor * t, const ggml_unary_op op) {
    const ggml_tensor * node = graph.find(t, GGML_OP_UNARY);

    return node && ggml_get_unary_op(node) == op && graph.floats(graph.plain(node->src[0]), ggml_nelements(node)) ? graph.plain(node->src[0]) : nullptr;
}

void step_match_delta_net(step_plan & plan, const ggml_tensor * node) {
    constexpr int S = DELTA_NET_STEP_HEAD;

    const step_graph & graph = plan.graph;

    // node = rms_norm(net)*gain*silu(z)
    const ggml_tensor * gained = node->op == GGML_OP_MUL ? graph.inner(node->src[0], GGML_OP_MUL) : nullptr;
    const ggml_tensor * norm   = gained ? graph.inner(gained->src[0], GGML_OP_RMS_NORM) : nullptr;
    const ggml_tensor * net    = norm   ? graph.find(step_root(norm->src[0]), GGML_OP_GATED_DELTA_NET) : nullptr;
    if (!net) {
        return;
    }

    const ggml_tensor * v = net->src[2];
    const ggml_tensor * z = step_argument(graph, node->src[1], GGML_UNARY_OP_SILU);

    const int64_t n_heads_k = net->src[1]->ne[1];
    const int64_t n_heads_v = v->ne[1];
    const int64_t channels  = (2*n_heads_k + n_heads_v)*S;

    if (v->ne[0] != S || ggml_nrows(v) != n_heads_v || n_heads_v % n_heads_k != 0 || ggml_get_op_params_i32(net, 0) != 1 ||
            norm->ne[0] != S || !step_is_part(graph, norm->src[0], net, 0, n_heads_v*S) ||
            gained->src[1]->ne[0] != S || !graph.constant_floats(gained->src[1], S) || !z || !graph.floats(z, n_heads_v*S)) {
        return;
    }

    // the gates: softplus(alpha + bias)*factor and sigmoid(beta)
    const ggml_tensor * decay  = graph.find(net->src[3], GGML_OP_MUL);
    const ggml_tensor * biased = decay ? step_argument(graph, decay->src[0], GGML_UNARY_OP_SOFTPLUS) : nullptr;
    const ggml_tensor * beta   = step_argument(graph, net->src[4], GGML_UNARY_OP_SIGMOID);
    if (!beta || !biased || !graph.find(biased, GGML_OP_ADD) || !graph.floats(biased->src[0], n_heads_v) ||
            !graph.constant_floats(biased->src[1], n_heads_v) || !graph.constant_floats(decay->src[1], n_heads_v)) {
        return;
    }

    // Q, K and V are the parts of silu(conv(concat(window, qkv))), and Q and K are normed
    const ggml_tensor * mixed  = step_root(v);
    const ggml_tensor * conv   = step_argument(graph, mixed, GGML_UNARY_OP_SILU);
    const ggml_tensor * window = conv && graph.find(conv, GGML_OP_SSM_CONV) ? graph.find(conv->src[0], GGML_OP_CONCAT) : nullptr;
    if (!window || window->ne[0] != DELTA_NET_STEP_WINDOW || ggml_nrows(window) != channels || ggml_get_op_params_i32(window, 0) != 0 ||
            !graph.floats(window->src[1], channels) || !graph.constant_floats(conv->src[1], DELTA_NET_STEP_WINDOW*channels) ||
            !step_is_part(graph, v, mixed, 2*n_heads_k*S, n_heads_v*S)) {
        return;
    }

    delta_net_step_args args = {};
    for (int i = 0; i < 2; ++i) {
        const ggml_tensor * scaled = graph.find(net->src[i], GGML_OP_SCALE);
        const ggml_tensor * normed = scaled ? graph.find(scaled->src[0], GGML_OP_RMS_NORM) : nullptr;
        if (!normed || normed->ne[0] != S || ggml_get_op_params_f32(scaled, 1) != 0.0f ||
                !step_is_part(graph, normed->src[0], mixed, i*n_heads_k*S, n_heads_k*S)) {
            return;
        }
        args.qk_eps[i]   = ggml_get_op_params_f32(normed, 0);
        args.qk_scale[i] = ggml_get_op_params_f32(scaled, 0);
    }

    step_state conv_state;
    step_state state;
    if (!step_match_state(graph, window->src[0], node, conv_state) || !step_match_state(graph, net->src[5], node, state) ||
            !step_is_part(graph, state.store->src[0], net, n_heads_v*S, n_heads_v*S*S)) {
        return;
    }

    const ggml_tensor * tail = conv_state.store->src[0];
    if (step_root(tail) != window || tail->data != (const float *) window->data + 1 ||
            tail->ne[0] != DELTA_NET_STEP_WINDOW - 1 || tail->ne[1] != channels || tail->nb[1] != window->nb[1]) {
        return;
    }

    delta_net_fused_step & step = plan.add<delta_net_fused_step>(graph.index(node));

    step.args           = args;
    step.args.n_heads_k = n_heads_k;
    step.args.n_heads_v = n_heads_v;
    step.args.eps       = ggml_get_op_params_f32(norm, 0);

    plan.read (step, step.args.qkv,          graph.plain(window->src[1]));
    plan.read (step, step.args.z,            z);
    plan.read (step, step.args.alpha,        graph.plain(biased->src[0]));
    plan.read (step, step.args.beta,         beta);
    plan.read (step, step.args.conv_weights, conv->src[1]);
    plan.read (step, step.args.alpha_bias,   biased->src[1]);
    plan.read (step, step.args.alpha_factor, decay->src[1]);
    plan.read (step, step.args.gain,         gained->src[1]);
    plan.write(step, step.args.dst,          node);
    plan.keep(step.args.counts, nullptr, delta_net_step_counts_size(n_heads_k), true);

    step_use_state(plan, step, step.args.conv,  conv_state);
    step_use_state(plan, step, step.args.state, state);
}
