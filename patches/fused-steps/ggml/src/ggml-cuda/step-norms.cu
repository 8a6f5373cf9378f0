#include "mmv-stream.h"
#include "norm-chain.h"
#include "step-plan.h"

struct norms_step : fused_step {
    norm_chain_args args = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_norm_chain(ctx, args, overlap);
    }
};

// rms_norm(x)*gain
struct step_norm {
    const ggml_tensor * x    = nullptr;
    const ggml_tensor * gain = nullptr;

    float eps = 0.0f;
};

struct step_link {
    step_norm norm;
    step_norm addend; // with no gain it is not normed
};

static step_norm step_norm_in(const step_graph & graph, const ggml_tensor * mul, const ggml_tensor * like) {
    const ggml_tensor * norm = mul && mul->op == GGML_OP_MUL ? graph.inner(mul->src[0], GGML_OP_RMS_NORM) : nullptr;

    if (!norm || !ggml_are_same_shape(norm, like) || !graph.floats(norm->src[0], ggml_nelements(like)) ||
            mul->src[1]->ne[0] != like->ne[0] || !graph.constant_floats(mul->src[1], like->ne[0])) {
        return {};
    }
    return {norm->src[0], mul->src[1], ggml_get_op_params_f32(norm, 0)};
}

// The link that ends in t. Its norm has no x if there is none.
static step_link step_link_in(const step_graph & graph, const ggml_tensor * t, const ggml_tensor * like) {
    if (!t || t->op != GGML_OP_ADD) {
        return {step_norm_in(graph, t, like), {}};
    }
    if (!ggml_are_same_shape(t->src[1], like) || !graph.floats(t->src[1], ggml_nelements(like))) {
        return {};
    }

    const step_norm addend = step_norm_in(graph, graph.inner(t->src[1], GGML_OP_MUL), like);
    return {step_norm_in(graph, graph.inner(t->src[0], GGML_OP_MUL), like), addend.x ? addend : step_norm{t->src[1]}};
}

void step_match_norms(step_plan & plan, const ggml_tensor * node) {
    const step_graph & graph = plan.graph;

    if (node->ne[0] > NORM_CHAIN_MAX_COLS || ggml_nrows(node) > MMV_STREAM_MAX_TOKENS) {
        return;
    }

    const auto link_before = [&](const ggml_tensor * t) { return step_link_in(graph, graph.inner(t, GGML_OP_ADD), node); };

    const ggml_tensor * factor = node->op == GGML_OP_MUL && graph.constant_floats(node->src[1], 1) ? node->src[1] : nullptr;

    step_link links[NORM_CHAIN_LINKS];
    links[1] = factor ? link_before(node->src[0]) : step_link_in(graph, node, node);
    links[0] = links[1].norm.x ? link_before(links[1].norm.x) : step_link{};

    // a single plain link is one launch anyway
    if (!links[1].norm.x || (!links[0].norm.x && !factor && !links[1].addend.gain)) {
        return;
    }

    norms_step & step = plan.add<norms_step>(graph.index(node));

    step.args.ncols = node->ne[0];
    step.args.nrows = ggml_nrows(node);
    plan.read (step, step.args.x,      graph.plain(links[links[0].norm.x ? 0 : 1].norm.x), node);
    plan.read (step, step.args.factor, factor);
    plan.write(step, step.args.dst,    node);

    for (int i = links[0].norm.x ? 0 : 1; i < NORM_CHAIN_LINKS; ++i) {
        norm_chain_link & link = step.args.links[i];

        link.eps        = links[i].norm.eps;
        link.addend_eps = links[i].addend.eps;
        plan.read(step, link.gain,        links[i].norm.gain);
        plan.read(step, link.addend,      links[i].addend.x ? graph.plain(links[i].addend.x) : nullptr, node);
        plan.read(step, link.addend_gain, links[i].addend.gain);
    }
}
