#include "step-products.h"

#include "mmv-float.h"

#include <algorithm>

// The products that have the same input, which may be normed on the way.
struct products_step : fused_step {
    mmv_stream_args args = {};

    const ggml_tensor * x    = nullptr;
    const ggml_tensor * gain = nullptr;

    int  earliest = 0; // position at which everything but x is there
    bool routed   = false;

    bool streams() const override { return !ggml_cuda_mmv_float_supported(args); }

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        mmv_stream_args mine = args;
        mine.leads = leads;
        (streams() ? ggml_cuda_mmv_stream : ggml_cuda_mmv_float)(ctx, mine, overlap);
    }
};

static mmv_stream_args step_args_of(const step_product & product) {
    mmv_stream_args args = {};
    args.input.ncols   = product.ncols;
    args.input.ntokens = product.ntokens;
    args.routing       = product.routing;
    args.jobs[0]       = product.job;
    args.n_jobs        = 1;
    return args;
}

static bool step_supported(const step_graph & graph, const mmv_stream_args & args) {
    return ggml_cuda_mmv_float_supported(args) || ggml_cuda_mmv_stream_supported(graph.device, args);
}

// The constant that a product is multiplied by: one value, or with ids the chosen ones of n_experts. Else null.
static const ggml_tensor * step_match_scale(const step_graph & graph, const ggml_tensor * t, const ggml_tensor * ids, const int64_t n_experts) {
    if (ids) {
        const ggml_tensor * chosen   = graph.find(t, GGML_OP_GET_ROWS);
        const ggml_tensor * repeated = chosen ? graph.find(chosen->src[0], GGML_OP_REPEAT) : nullptr;
        if (!repeated || chosen != t || chosen->ne[0] != 1 || chosen->src[1] != ids || repeated->ne[0] != 1 ||
                repeated->ne[1] != n_experts || repeated->src[0]->ne[1] != n_experts || repeated != chosen->src[0]) {
            return nullptr;
        }
        t = repeated->src[0];
    }
    return graph.constant_floats(t, n_experts) ? t : nullptr;
}

bool step_match_matrix(const step_graph & graph, const ggml_tensor * node, const ggml_tensor * ids, step_product & product, const int i) {
    const ggml_tensor * scaled = node && node->op == GGML_OP_MUL ? node : nullptr;

    node = scaled ? step_inner(graph, scaled->src[0]) : node;
    if (!node || node->op != (ids ? GGML_OP_MUL_MAT_ID : GGML_OP_MUL_MAT) || (ids && node->src[2] != ids)) {
        return false;
    }

    const ggml_tensor * w = node->src[0];
    const ggml_tensor * x = graph.plain(node->src[1]);

    product.w_scale[i] = scaled ? step_match_scale(graph, scaled->src[1], ids, w->ne[2]) : nullptr;
    if (scaled && (!product.w_scale[i] || !ggml_are_same_shape(scaled, node))) {
        return false;
    }

    const bool experts   = ids;
    const bool is_float  = w->type == GGML_TYPE_F32 || w->type == GGML_TYPE_F16 || w->type == GGML_TYPE_BF16;
    const int  hint      = ggml_get_op_params_i32(node, 1);
    const int  precision = ggml_get_op_params_i32(node, 3); // that x needs

    if (hint != GGML_HINT_NONE || (precision != GGML_PREC_UNDEFINED && precision < GGML_PREC_Q8 && !is_float) ||
            !(is_float || ggml_is_quantized(w->type)) ||
            !graph.constant(w) || !ggml_is_contiguous(w) || uintptr_t(w->data) % 16 != 0 || w->ne[3] != 1 || (!experts && w->ne[2] != 1) ||
            !graph.floats(x, ggml_nelements(node->src[1])) || w->ne[0] > (1 << 20) || w->ne[1] > (1 << 20)) {
        return false;
    }

    const int64_t ntokens = experts ? node->ne[2] : ggml_nrows(node);
    if (ntokens > MMV_STREAM_MAX_APART || (i > 0 && (x != product.x || w->type != product.job.type || !ggml_are_same_shape(w, product.w[0])))) {
        return false;
    }

    product.x                 = x;
    product.w[i]              = w;
    product.ncols             = w->ne[0];
    product.ntokens           = ntokens;
    product.job.type          = w->type;
    product.job.nrows         = w->ne[1];
    product.job.expert_stride = w->nb[2];
    return true;
}

// One side of a GLU: a product, and perhaps a bias.
static bool step_match_side(const step_graph & graph, const ggml_tensor * node, const ggml_tensor * ids, step_product & product, const int i) {
    if (node && node->op == (ids ? GGML_OP_ADD_ID : GGML_OP_ADD)) {
        const ggml_tensor * bias = node->src[1];
        if (bias->ne[0] != node->ne[0] || !graph.constant_floats(bias, ids ? ggml_nelements(bias) : node->ne[0]) || (ids && node->src[2] != ids)) {
            return false;
        }
        product.add[i]            = bias;
        product.job.add_stride[i] = ids ? bias->ne[0] : 0;

        node = step_inner(graph, node->src[0]);
        if (node && node->ne[0] != bias->ne[0]) {
            return false;
        }
    }

    // a token has one input for all its experts
    return step_match_matrix(graph, node, ids, product, i) && ggml_nelements(product.x) == int64_t(product.ncols)*product.ntokens;
}

static bool step_match_glu(const step_graph & graph, const ggml_tensor * glu, const ggml_tensor * ids, step_product & product) {
    const ggml_glu_op op = ggml_get_glu_op(glu);

    // ggml_cuda_op_glu_single knows only gpt-oss's alpha and limit
    if (op != GGML_GLU_OP_SWIGLU && op != GGML_GLU_OP_GEGLU &&
            (op != GGML_GLU_OP_SWIGLU_OAI || ggml_get_op_params_f32(glu, 2) != 1.702f || ggml_get_op_params_f32(glu, 3) != 7.0f)) {
        return false;
    }
    product.job.kind   = ids ? MMV_STREAM_EXPERTS_IN : MMV_STREAM_GLU;
    product.job.glu_op = op;
    product.dst        = glu;

    const auto inner = [&](const ggml_tensor * t) { return step_inner(graph, t); };

    const ggml_tensor * gate  = glu->src[0];
    const ggml_tensor * up    = glu->src[1];
    const int           nrows = glu->ne[0];

    if (up && inner(gate)) {
        return step_match_side(graph, inner(gate), ids, product, 0) && step_match_side(graph, inner(up), ids, product, 1) &&
            product.job.nrows == nrows;
    }

    // gate and up are the halves of one product
    const ggml_tensor * both = nullptr;
    if (!up) {
        both = inner(gate);
        product.skipped[ggml_get_op_params_i32(glu, 1) ? 0 : 1] = nrows;
    } else if (gate->op == GGML_OP_VIEW && up->op == GGML_OP_VIEW && gate->src[0] == up->src[0]) {
        both = gate->src[0];

        const auto is_half = [&](const ggml_tensor * t, const int half) {
            return t->data == (float *) both->data + half*nrows && std::equal(t->nb, t->nb + 3, both->nb) &&
                std::equal(t->ne + 1, t->ne + 4, both->ne + 1) && graph.uses(t) == 1 && !graph.escapes(t);
        };
        if (!is_half(gate, 0) || !is_half(up, 1) || graph.uses(both) != 2 || graph.escapes(both) || graph.find(both, both->op) != both) {
            return false;
        }
        product.skipped[1] = nrows;
    }
    if (!step_match_side(graph, both, ids, product, 0) || !step_match_side(graph, both, ids, product, 1) || product.job.nrows != 2*nrows) {
        return false;
    }
    product.job.nrows = nrows;
    return true;
}

// The node that a GGML_OP_SCALE multiplies, with its factor noted. Any other node stands for itself.
static const ggml_tensor * step_match_factor(const step_graph & graph, const ggml_tensor * node, step_product & product) {
    if (!node || node->op != GGML_OP_SCALE || ggml_get_op_params_f32(node, 1) != 0.0f) {
        return node;
    }
    product.job.scale = ggml_get_op_params_f32(node, 0);
    return step_inner(graph, node->src[0]);
}

bool step_match_activation(const step_graph & graph, const ggml_tensor * node, const ggml_tensor * ids, step_product & product) {
    if (node->op == GGML_OP_GLU) {
        return step_match_glu(graph, node, ids, product);
    }

    const ggml_tensor * unary = nullptr;
    if (node->op == GGML_OP_SQR) {
        unary = graph.inner(node->src[0], GGML_UNARY_OP_RELU);
    } else if (node->op == GGML_OP_MUL && !ids && graph.floats(graph.plain(node->src[1]), ggml_nelements(node))) {
        unary          = graph.inner(node->src[0], GGML_UNARY_OP_GELU);
        product.add[1] = graph.plain(node->src[1]);
    } else if (node->op == GGML_OP_UNARY && (ggml_get_unary_op(node) == GGML_UNARY_OP_GELU || ggml_get_unary_op(node) == GGML_UNARY_OP_SILU)) {
        unary = node;
    }
    if (!unary || !step_match_side(graph, step_match_factor(graph, step_inner(graph, unary->src[0]), product), ids, product, 0)) {
        return false;
    }

    const ggml_unary_op op = ggml_get_unary_op(unary);

    product.job.kind          = ids ? MMV_STREAM_EXPERTS_IN : MMV_STREAM_PLAIN;
    product.job.unary         = true;
    product.job.glu_op        = op == GGML_UNARY_OP_RELU ? GGML_GLU_OP_REGLU : op == GGML_UNARY_OP_GELU ? GGML_GLU_OP_GEGLU : GGML_GLU_OP_SWIGLU;
    product.job.add_stride[1] = product.job.nrows;
    product.dst               = node;

    // the kernel would leave a bias unscaled
    return product.job.scale == 1.0f || !product.add[0];
}

// A product that ends in this node, after at most n_adds additions. With experts, first is the product before it.
static bool step_match_sum(const step_graph & graph, const ggml_tensor * node, const int n_adds, step_product & first, step_product & product) {
    first   = {};
    product = {};

    if (!node) {
        return false;
    }
    if (node->op != GGML_OP_ADD) {
        const ggml_tensor * sigmoid = node->op == GGML_OP_MUL ? graph.inner(node->src[1], GGML_UNARY_OP_SIGMOID) : nullptr;
        if (!sigmoid) {
            return step_match_matrix(graph, step_match_factor(graph, node, product), nullptr, product, 0);
        }
        product.gate = graph.plain(sigmoid->src[0]);
        return step_match_matrix(graph, step_inner(graph, node->src[0]), nullptr, product, 0) && node->ne[0] == product.job.nrows &&
            node->src[1]->ne[0] == 1 && graph.floats(product.gate, product.ntokens);
    }
    if (step_match_experts(graph, node, first, product)) {
        return true;
    }

    // the later operand is tried first, since the earlier one can end a step of its own
    const int later = graph.index(graph.plain(node->src[1])) > graph.index(graph.plain(node->src[0]));

    for (const int side : {later, 1 - later}) {
        const ggml_tensor * term   = node->src[side];
        const ggml_tensor * addend = node->src[1 - side];
        const bool          whole  = ggml_are_same_shape(addend, node);

        if (n_adds == 0 || !ggml_are_same_shape(term, node) || addend->ne[0] != node->ne[0] ||
                !graph.floats(addend, whole ? ggml_nelements(node) : node->ne[0])) {
            continue;
        }
        if (step_match_sum(graph, step_inner(graph, term), n_adds - 1, first, product) && product.job.nrows == node->ne[0] &&
                step_supported(graph, step_args_of(product))) {
            const int i = product.add[0] ? 1 : 0;

            product.add[i]            = graph.plain(addend);
            product.job.add_stride[i] = whole ? node->ne[0] : 0;
            return true;
        }
    }
    return false;
}

// t = rms_norm(x)*scale*gain, for rows of ncols. Returns x, or null.
static const ggml_tensor * step_match_norm(
        const step_graph & graph, const ggml_tensor * t, const int ncols, const ggml_tensor * & gain, float & eps, float & scale) {
    const ggml_tensor * mul = graph.find(t, GGML_OP_MUL);
    if (!mul || graph.escapes(mul) || mul->ne[0] != ncols || mul->src[1]->ne[0] != ncols || !graph.constant_floats(mul->src[1], ncols)) {
        return nullptr;
    }

    const ggml_tensor * scaled = graph.find(mul->src[0], GGML_OP_SCALE);
    const ggml_tensor * norm   = graph.find((scaled ? scaled : mul)->src[0], GGML_OP_RMS_NORM);
    if (!norm || norm->ne[0] != ncols || !graph.floats(graph.plain(norm->src[0]), ggml_nelements(t)) ||
            (scaled && ggml_get_op_params_f32(scaled, 1) != 0.0f)) {
        return nullptr;
    }

    gain  = mul->src[1];
    eps   = ggml_get_op_params_f32(norm, 0);
    scale = scaled ? ggml_get_op_params_f32(scaled, 0) : 1.0f;
    return graph.plain(norm->src[0]);
}

// The products of one input are close to each other in the graph, so only the latest steps are looked at.
template <typename F>
static products_step * step_find_recent(const step_plan & plan, const F & suits) {
    const auto & steps = plan.added();

    for (size_t i = steps.size(); i > 0 && i + 8 > steps.size(); --i) {
        products_step * step = dynamic_cast<products_step *>(steps[i - 1].get());
        if (step && suits(*step)) {
            return step;
        }
    }
    return nullptr;
}

static void step_add_product(step_plan & plan, const step_product & product) {
    const step_graph & graph    = plan.graph;
    const int          position = graph.index(product.dst);

    mmv_stream_args alone = step_args_of(product);

    const ggml_tensor * gain = nullptr;
    const ggml_tensor * x    = product.job.kind == MMV_STREAM_EXPERTS_OUT ? nullptr :
        step_match_norm(graph, product.x, product.ncols, gain, alone.input.eps, alone.input.scale);
    x = x ? x : product.x;

    const bool routed = product.routing.n_used > 0;

    int earliest = 0;
    for (const ggml_tensor * t : {product.add[0], product.add[1], product.gate, product.logits, product.ids, product.weights}) {
        earliest = std::max(earliest, t ? graph.index(step_root(t)) + 1 : 0);
    }

    products_step * step = step_find_recent(plan, [&](const products_step & other) {
        const mmv_stream_input & input = other.args.input;

        if (other.x != x || other.gain != gain || input.ncols != product.ncols || input.eps != alone.input.eps || input.scale != alone.input.scale ||
                other.args.n_jobs == MMV_STREAM_MAX_JOBS || (other.routed && routed) ||
                std::max(earliest, other.earliest) > std::min(position, other.position)) {
            return false;
        }

        mmv_stream_args together = other.args;
        together.jobs[together.n_jobs++] = product.job;
        together.routing = routed ? product.routing : together.routing;
        return step_supported(graph, together);
    });

    if (!step) {
        step = &plan.add<products_step>(position);
        step->x          = x;
        step->gain       = gain;
        step->args.input = alone.input;
        plan.read(*step, step->args.input.x,    x);
        plan.read(*step, step->args.input.gain, gain);
    }
    step->position = std::min(step->position, position);
    step->earliest = std::max(step->earliest, earliest);

    mmv_stream_job & job = step->args.jobs[step->args.n_jobs++];
    job = product.job;

    for (int i = 0; i < 2; ++i) {
        plan.read(*step, job.w[i],   product.w[i]);
        plan.read(*step, job.w_scale[i], product.w_scale[i]);
        plan.read(*step, job.add[i], product.add[i], product.add[i] && ggml_nelements(product.add[i]) == ggml_nelements(product.dst) ? product.dst : nullptr);

        job.w[i]   += job.w[i]   ? product.skipped[i]*product.w[i]->nb[1] : 0;
        job.add[i] += job.add[i] ? product.skipped[i]                     : 0;
    }
    plan.read (*step, job.gate,        product.gate);
    plan.read (*step, job.expert_bias, product.expert_bias);
    plan.write(*step, job.dst,         product.dst);

    if (routed) {
        step->routed       = true;
        step->args.routing = product.routing;
        plan.read(*step, step->args.routing.logits,       product.logits);
        plan.read(*step, step->args.routing.ids,          product.ids);
        plan.read(*step, step->args.routing.weights,      product.weights);
        plan.read(*step, step->args.routing.score_bias,   product.score_bias);
        plan.read(*step, step->args.routing.expert_scale, product.expert_scale);
    }
}

// Some models norm a block's result before they add the residual. The next products can do that too.
static void step_match_residual(step_plan & plan, const ggml_tensor * node) {
    const step_graph & graph    = plan.graph;
    const int          position = graph.index(node);

    products_step * step = step_find_recent(plan, [&](const products_step & other) {
        return other.x == node && other.gain && other.streams() && other.earliest <= position && other.args.input.ncols == node->ne[0];
    });

    for (int side = 0; step && side < 2; ++side) {
        mmv_stream_input & input = step->args.input;

        const ggml_tensor * gain;
        float               scale;

        const ggml_tensor * residual = graph.plain(node->src[1 - side]);
        const ggml_tensor * x        = step_match_norm(graph, node->src[side], input.ncols, gain, input.pre_eps, scale);

        if (x && scale == 1.0f && ggml_are_same_shape(node->src[0], node->src[1]) && graph.floats(residual, ggml_nelements(node))) {
            const auto is_x = [&](const fused_step::operand & operand) { return operand.pointer == &input.x; };
            step->operands.erase(std::remove_if(step->operands.begin(), step->operands.end(), is_x), step->operands.end());

            step->position = position;
            step->x        = nullptr;
            plan.read (*step, input.x,        x);
            plan.read (*step, input.pre_gain, gain);
            plan.read (*step, input.residual, residual);
            plan.write(*step, input.sum,      node);
            return;
        }
    }
}

// With more tokens than a block takes, a kernel of many tokens is as fast. The exceptions are experts, and what they
// would cut off from that kernel's chain: a shared expert, and the product whose result they route.
static bool step_suits_batch(const step_graph & graph, const ggml_tensor * node, const step_product & product) {
    constexpr int REACH = 64; // nodes, which is about a layer

    const mmv_stream_job & job = product.job;

    if (product.ntokens <= mmv_stream_max_tokens(job.type) || job.kind == MMV_STREAM_EXPERTS_OUT ||
            ggml_cuda_mmv_float_supported(step_args_of(product))) {
        return false;
    }

    const bool projects = job.kind == MMV_STREAM_PLAIN && !product.gate && !job.add_stride[0] && (job.unary || !job.add_stride[1]);

    const auto nodes = graph.cgraph->nodes;
    const int  at    = graph.index(node);

    return projects || std::none_of(nodes + std::max(at - REACH, 0), nodes + std::min(at + REACH, graph.cgraph->n_nodes),
        [](const ggml_tensor * other) { return other->op == GGML_OP_MUL_MAT_ID; });
}

void step_match_products(step_plan & plan, const ggml_tensor * node) {
    const step_graph & graph = plan.graph;

    step_product first;
    step_product product;

    const bool matched = step_match_activation(graph, node, nullptr, product) || step_match_sum(graph, node, 2, first, product);

    if (matched && !step_suits_batch(graph, node, product) && step_supported(graph, step_args_of(product)) &&
            (!first.dst || step_supported(graph, step_args_of(first)))) {
        product.dst = node;
        step_add_product(plan, product);
        if (first.dst) {
            step_add_product(plan, first);
        }
    } else if (node->op == GGML_OP_ADD) {
        step_match_residual(plan, node);
    }
}
