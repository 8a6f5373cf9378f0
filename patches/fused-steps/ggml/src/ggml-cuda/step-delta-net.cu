#include "delta-net-step.h"
#include "step-states.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

// Of all the sequences. Their projections lie in scratch memory, for which nothing is reserved at load.
static constexpr int STEP_DELTA_NET_MAX_TOKENS = 512;

struct delta_net_fused_step : fused_step {
    delta_net_step_args args = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_delta_net_step(ctx, args, overlap);
    }
};

// delta_net_step_input, with a tensor for its pointer
struct step_input {
    const ggml_tensor *  tensor = nullptr;
    delta_net_step_input input  = {};
};

// Where the values of t lie, if taken in their order they are runs at equal distances. A token has width of them.
static step_input step_match_runs(const step_graph & graph, const ggml_tensor * t, const int64_t width, const int64_t n_tokens, const bool transposed = false) {
    int64_t run    = 1;
    int64_t n_runs = 1;
    size_t  stride = 0;

    for (int i = 0; i < GGML_MAX_DIMS; ++i) {
        const int dim = transposed && i < 2 ? 1 - i : i;

        if (t->ne[dim] == 1 || (n_runs == 1 && t->nb[dim] == run*sizeof(float))) {
            run *= t->ne[dim];
        } else if (n_runs == 1 || t->nb[dim] == n_runs*stride) {
            stride  = n_runs == 1 ? t->nb[dim] : stride;
            n_runs *= t->ne[dim];
        } else {
            return {};
        }
    }
    if (n_runs == 1) {
        run    = width;
        stride = width*sizeof(float);
    }
    if (t->type != GGML_TYPE_F32 || ggml_nelements(t) != width*n_tokens || width % run != 0 || graph.writes(t) > 0 || ggml_nbytes(t) > INT32_MAX) {
        return {};
    }
    return {t, {nullptr, int(run), int(stride/sizeof(float)), int(width/run*stride/sizeof(float))}};
}

static step_input step_match_input(const step_graph & graph, const ggml_tensor * t, const int64_t width, const int64_t n_tokens) {
    const ggml_tensor * copy = t ? graph.find(t, GGML_OP_CONT) : nullptr;

    return t ? step_match_runs(graph, copy ? copy->src[0] : graph.plain(t), width, n_tokens) : step_input{};
}

// Whether t is width floats of each of the node's rows, from this offset on.
static bool step_is_part(const step_graph & graph, const ggml_tensor * t, const ggml_tensor * node, const int64_t offset, const int64_t width, const int64_t n_tokens) {
    const step_input part = step_match_runs(graph, t, width, n_tokens);

    return part.tensor && step_root(t) == node && t->data == (const float *) node->data + offset &&
        part.input.run == width && (n_tokens == 1 || part.input.token_stride == node->ne[0]);
}

static const ggml_tensor * step_argument(const step_graph & graph, const ggml_tensor * t, const ggml_unary_op op) {
    const ggml_tensor * node = graph.find(t, GGML_OP_UNARY);

    return node && ggml_get_unary_op(node) == op ? node->src[0] : nullptr;
}

// t without a repeat of each of its heads, and their number.
static std::pair<const ggml_tensor *, int64_t> step_unrepeated(const step_graph & graph, const ggml_tensor * t) {
    const ggml_tensor * repeat = graph.find(t, GGML_OP_REPEAT);

    if (repeat && repeat->ne[0] == t->ne[0] && ggml_nelements(repeat) == repeat->ne[1]*ggml_nelements(repeat->src[0]) && repeat->src[0]->ne[1] == 1) {
        return {repeat->src[0], repeat->ne[1]};
    }
    return {t, 1};
}

// Q, K and V are the parts of silu(conv(concat(window, qkv))), and Q and K are normed. Returns the convolution, or null.
static const ggml_tensor * step_match_convolution(const step_graph & graph, const ggml_tensor * net, delta_net_step_args & args) {
    constexpr int S = DELTA_NET_STEP_HEAD;

    const ggml_tensor * v     = net->src[2];
    const ggml_tensor * mixed = step_root(v);
    const ggml_tensor * raw   = step_argument(graph, mixed, GGML_UNARY_OP_SILU);
    const ggml_tensor * conv  = raw ? graph.find(raw, GGML_OP_SSM_CONV) : nullptr;

    const int64_t n_tokens = v->ne[2]*v->ne[3];

    args.repeat    = step_unrepeated(graph, net->src[1]).second;
    args.n_heads_k = std::max<int>(1, net->src[1]->ne[1]/args.repeat);
    args.n_sharers = args.n_heads_v/args.n_heads_k;

    const int64_t channels = (2*args.n_heads_k + args.n_heads_v)*S;

    if (!conv || net->src[1]->ne[1] % args.repeat != 0 || args.n_heads_v % net->src[1]->ne[1] != 0 ||
            conv->ne[0] != channels || conv->ne[1] != v->ne[2] || conv->ne[2] != v->ne[3] || !ggml_are_same_shape(conv, mixed) ||
            !graph.constant_floats(conv->src[1], DELTA_NET_STEP_WINDOW*channels) ||
            !step_is_part(graph, v, mixed, 2*args.n_heads_k*S, args.n_heads_v*S, n_tokens)) {
        return nullptr;
    }

    for (int i = 0; i < 2; ++i) {
        const auto [heads, repeat] = step_unrepeated(graph, net->src[i]);

        const ggml_tensor * scaled = graph.find(heads, GGML_OP_SCALE);
        const ggml_tensor * normed = scaled ? graph.find(scaled->src[0], GGML_OP_RMS_NORM) : nullptr;
        if (!normed || normed->ne[0] != S || ggml_get_op_params_f32(scaled, 1) != 0.0f || repeat != args.repeat ||
                net->src[i]->ne[2] != v->ne[2] || net->src[i]->ne[3] != v->ne[3] ||
                !step_is_part(graph, normed->src[0], mixed, i*args.n_heads_k*S, args.n_heads_k*S, n_tokens)) {
            return nullptr;
        }
        args.qk_eps[i]   = ggml_get_op_params_f32(normed, 0);
        args.qk_scale[i] = ggml_get_op_params_f32(scaled, 0);
    }
    return conv;
}

bool step_delta_net_enabled() {
    static const bool enabled = !getenv("GGML_CUDA_DELTA_NET") || atoi(getenv("GGML_CUDA_DELTA_NET")) != 0;
    return enabled;
}

void step_match_delta_net(step_plan & plan, const ggml_tensor * node) {
    constexpr int S = DELTA_NET_STEP_HEAD;

    const step_graph & graph = plan.graph;

    // node = rms_norm(net)*gain*silu(z), or with sigmoid(z)
    const ggml_tensor * gained = node->op == GGML_OP_MUL ? graph.inner(node->src[0], GGML_OP_MUL) : nullptr;
    const ggml_tensor * norm   = gained ? graph.inner(gained->src[0], GGML_OP_RMS_NORM) : nullptr;
    const ggml_tensor * net    = norm   ? graph.find(step_root(norm->src[0]), GGML_OP_GATED_DELTA_NET) : nullptr;
    if (!net || !step_delta_net_enabled()) {
        return;
    }

    const ggml_tensor * v       = net->src[2];
    const ggml_tensor * sigmoid = step_argument(graph, node->src[1], GGML_UNARY_OP_SIGMOID);

    const int64_t n_heads  = v->ne[1];
    const int64_t n_seqs   = v->ne[3];
    const int64_t n_tokens = v->ne[2]*n_seqs;

    delta_net_step_args args = {};
    args.n_tokens  = v->ne[2];
    args.n_slots   = std::min(args.n_tokens, ggml_get_op_params_i32(net, 0));
    args.n_heads_v = n_heads;
    args.sigmoid   = sigmoid;
    args.eps       = ggml_get_op_params_f32(norm, 0);

    const step_input z = step_match_input(graph, sigmoid ? sigmoid : step_argument(graph, node->src[1], GGML_UNARY_OP_SILU), n_heads*S, n_tokens);

    if (v->ne[0] != S || args.n_tokens > STEP_MAX_DRAFT || n_tokens > STEP_DELTA_NET_MAX_TOKENS ||
            norm->ne[0] != S || !step_is_part(graph, norm->src[0], net, 0, n_heads*S, n_tokens) ||
            gained->src[1]->ne[0] != S || !graph.constant_floats(gained->src[1], S) || !z.tensor) {
        return;
    }

    // the gates: softplus(alpha + bias)*factor and sigmoid(beta)
    const ggml_tensor * decay  = graph.find(net->src[3], GGML_OP_MUL);
    const ggml_tensor * summed = decay  ? step_argument(graph, decay->src[0], GGML_UNARY_OP_SOFTPLUS) : nullptr;
    const ggml_tensor * biased = summed ? graph.find(summed, GGML_OP_ADD) : nullptr;

    const auto per_head = [&](const ggml_tensor * t) {
        return t && t->ne[0] == n_heads && t->src[1]->ne[0] == n_heads && graph.constant_floats(t->src[1], n_heads);
    };
    if (!per_head(biased) || !per_head(decay)) {
        return;
    }
    const step_input alpha = step_match_input(graph, biased->src[0], n_heads, n_tokens);
    const step_input beta  = step_match_input(graph, step_argument(graph, net->src[4], GGML_UNARY_OP_SIGMOID), n_heads, n_tokens);

    const ggml_tensor * conv   = step_match_convolution(graph, net, args);
    const ggml_tensor * window = conv ? graph.find(conv->src[0], GGML_OP_CONCAT) : nullptr;
    if (!alpha.tensor || !beta.tensor || !window || !ggml_are_same_shape(window, conv->src[0]) || window->src[0]->ne[0] != DELTA_NET_STEP_WINDOW - 1) {
        return;
    }
    const step_input qkv = step_match_runs(graph, window->src[1], conv->ne[0], n_tokens, true);

    step_state windows;
    step_state states;
    if (!qkv.tensor || !step_match_window(graph, window, node, windows) || !step_match_state(graph, net->src[5], n_seqs, node, states) ||
            states.n_slots != args.n_slots || states.store->src[0]->view_src != net || states.store->src[0]->view_offs != n_tokens*net->nb[1] ||
            !step_may_use_states(graph, {&windows, &states}, node, {qkv.tensor, z.tensor, alpha.tensor, beta.tensor})) {
        return;
    }

    delta_net_fused_step & step = plan.add<delta_net_fused_step>(graph.index(node));

    step.args         = args;
    step.args.windows = step_cache_of(windows);
    step.args.states  = step_cache_of(states);

    const auto read = [&](delta_net_step_input & input, const step_input & match) {
        input = match.input;
        plan.read(step, input.values, match.tensor);
    };
    read(step.args.qkv,   qkv);
    read(step.args.z,     z);
    read(step.args.alpha, alpha);
    read(step.args.beta,  beta);

    plan.read (step, step.args.conv_weights, conv->src[1]);
    plan.read (step, step.args.alpha_bias,   biased->src[1]);
    plan.read (step, step.args.alpha_factor, decay->src[1]);
    plan.read (step, step.args.gain,         gained->src[1]);
    plan.write(step, step.args.dst,          node);
    plan.keep(step.args.counts, nullptr, delta_net_step_counts_size(args.n_heads_k, n_seqs), true);

    step_use_states(plan, step, step.args.cells, {&windows, &states});
}
