#include "step-products.h"

#include <utility>

// The kernel chooses the experts itself, so the nodes that sort and weigh them are only recognized here.

static const ggml_tensor * step_softmax_of(const step_graph & graph, const ggml_tensor * t, const int64_t n) {
    const ggml_tensor * node = graph.find(t, GGML_OP_SOFT_MAX);

    return node && node->ne[0] == n && !node->src[1] && !node->src[2] && ggml_get_op_params_f32(node, 0) == 1.0f ? graph.plain(node->src[0]) : nullptr;
}

static const ggml_tensor * step_sigmoid_of(const step_graph & graph, const ggml_tensor * t) {
    const ggml_tensor * node = graph.find(t, GGML_OP_UNARY);

    return node && ggml_get_unary_op(node) == GGML_UNARY_OP_SIGMOID ? graph.plain(node->src[0]) : nullptr;
}

static bool step_match_routing(const step_graph & graph, const ggml_tensor * ids, const ggml_tensor * weights, step_product & product) {
    mmv_stream_routing & routing = product.routing;

    const ggml_tensor * order = graph.find(step_root(ids), GGML_OP_ARGSORT);
    if (!order || ids->data != order->data || ggml_nrows(order) != product.ntokens || ggml_nrows(ids) != product.ntokens ||
            (product.ntokens > 1 && ids->nb[1] != order->nb[1]) ||
            ggml_get_op_params_i32(order, 0) != GGML_SORT_ORDER_DESC) {
        return false;
    }
    routing.n_experts = order->ne[0];
    routing.n_used    = ids->ne[0];
    routing.scale     = 1.0f;

    const ggml_tensor * scores = graph.plain(order->src[0]);
    const ggml_tensor * logits = step_softmax_of(graph, scores, routing.n_experts);

    if (const ggml_tensor * scale = graph.find(weights, GGML_OP_SCALE)) {
        if (ggml_get_op_params_f32(scale, 1) != 0.0f) {
            return false;
        }
        routing.scale = ggml_get_op_params_f32(scale, 0);
        weights       = scale->src[0];
    }

    if (!logits && !graph.find(weights, GGML_OP_SOFT_MAX)) {
        if (const ggml_tensor * add = graph.find(scores, GGML_OP_ADD); add && add->src[1]->ne[0] == routing.n_experts &&
                graph.constant_floats(add->src[1], routing.n_experts)) {
            product.score_bias = add->src[1];
            scores             = graph.plain(add->src[0]);
        }
        logits          = step_sigmoid_of(graph, scores);
        routing.sigmoid = true;
        if (!logits) {
            return false;
        }
    }

    if (!logits) {
        logits  = scores;
        weights = step_softmax_of(graph, weights, routing.n_used);
    } else if (const ggml_tensor * div = graph.find(weights, GGML_OP_DIV)) {
        const ggml_tensor * sum = div->src[1];
        if (const ggml_tensor * clamp = graph.find(sum, GGML_OP_CLAMP)) {
            routing.least_sum = ggml_get_op_params_f32(clamp, 0);

            // of a softmax, the largest probability is at least 1/n_experts, so such a floor does nothing
            const bool fits = (routing.sigmoid || routing.least_sum < 1.0f/routing.n_experts) && ggml_get_op_params_f32(clamp, 1) > routing.n_used;
            sum = fits ? clamp->src[0] : clamp;
        }
        sum = graph.find(sum, GGML_OP_SUM_ROWS);
        if (!sum || ggml_nelements(sum) != product.ntokens || sum->src[0] != div->src[0] || !ggml_are_same_shape(sum, div->src[1])) {
            return false;
        }
        weights = div->src[0];
    } else {
        routing.unnormed = true;
    }

    const ggml_tensor * chosen = weights ? graph.find(weights, GGML_OP_GET_ROWS) : nullptr;

    product.logits = logits;
    return chosen && chosen->ne[0] == 1 && chosen->src[1] == ids && graph.plain(chosen->src[0]) == scores &&
        chosen->src[0]->ne[1] == routing.n_experts && graph.floats(logits, routing.n_experts*product.ntokens);
}

// Any other router is left to its own nodes, which must end before the experts begin.
static bool step_match_given_routing(
        const step_graph & graph, const ggml_tensor * ids, const ggml_tensor * weights, const ggml_tensor * active, step_product & product) {
    product.score_bias = nullptr;
    product.logits     = nullptr;
    product.ids        = ids;
    product.weights    = graph.plain(weights);

    product.routing            = {};
    product.routing.n_experts  = product.w[0]->ne[2];
    product.routing.n_used     = ids->ne[0];
    product.routing.ids_stride = ids->nb[1]/sizeof(int32_t);

    // ids from elsewhere may be -1, for no expert
    const ggml_tensor * order = graph.find(step_root(ids), GGML_OP_ARGSORT);

    return order && order->ne[0] <= product.routing.n_experts && ids->nb[0] == sizeof(int32_t) && ggml_nrows(ids) == ids->ne[1] &&
        graph.floats(product.weights, ggml_nelements(ids)) && graph.index(step_root(product.weights)) < graph.index(active);
}

// The tensor whose rows of each token this chain of additions sums in their order, or null.
static const ggml_tensor * step_match_row_sum(const step_graph & graph, const ggml_tensor * node) {
    const ggml_tensor * rows = node->src[1]->view_src;
    if (!rows || rows->ne[0] != node->ne[0] || ggml_nrows(node) != rows->ne[2] || rows->ne[3] != 1 ||
            graph.uses(rows) != rows->ne[1] || graph.escapes(rows)) {
        return nullptr;
    }

    const auto is_row = [&](const ggml_tensor * t, const int64_t i) {
        return t->view_src == rows && t->data == (const char *) rows->data + i*rows->nb[1] && !graph.escapes(t) &&
            t->type == GGML_TYPE_F32 && t->ne[0] == rows->ne[0] && t->nb[0] == rows->nb[0] && t->ne[1] == rows->ne[2] &&
            ggml_nrows(t) == t->ne[1] && (t->ne[1] == 1 || t->nb[1] == rows->nb[2]);
    };
    for (int64_t i = rows->ne[1] - 1; node && is_row(node->src[1], i); --i) {
        if (i == 1) {
            return is_row(node->src[0], 0) ? rows : nullptr;
        }
        node = graph.inner(node->src[0], GGML_OP_ADD);
    }
    return nullptr;
}

bool step_match_experts(const step_graph & graph, const ggml_tensor * node, step_product & in, step_product & out) {
    const ggml_tensor * rows     = step_match_row_sum(graph, node);
    const ggml_tensor * weighted = rows ? graph.find(rows, GGML_OP_MUL) : nullptr;
    if (!weighted || weighted->src[1]->ne[0] != 1 || weighted->src[1]->ne[1] != weighted->ne[1] || weighted->src[1]->ne[2] != weighted->ne[2]) {
        return false;
    }

    const ggml_tensor * biased = graph.inner(weighted->src[0], GGML_OP_ADD_ID);
    const ggml_tensor * scaled = step_inner(graph, (biased ? biased : weighted)->src[0]);
    const ggml_tensor * down   = scaled && scaled->op == GGML_OP_MUL ? step_inner(graph, scaled->src[0]) : scaled;
    if (!down || down->op != GGML_OP_MUL_MAT_ID || !ggml_are_same_shape(down, weighted) || (biased && scaled != down)) {
        return false;
    }

    // Some models divide the input to keep it within half precision, and multiply the product. The kernel's scales are floats.
    const ggml_tensor * divided = graph.inner(down->src[1], GGML_OP_DIV);
    const bool          undone  = divided && scaled != down && divided->src[1] == scaled->src[1] && divided->src[1]->ne[0] == 1 &&
        ggml_are_same_shape(scaled, down);

    const ggml_tensor * active = undone ? graph.find(divided->src[0], divided->src[0]->op) : step_inner(graph, down->src[1]);
    if (!active || !ggml_are_same_shape(active, down->src[1]) || !graph.floats(active, ggml_nelements(active))) {
        return false;
    }

    const ggml_tensor * ids       = down->src[2];
    const int64_t       n_experts = down->src[0]->ne[2];

    if (!step_match_matrix(graph, undone ? down : scaled, ids, out, 0) ||
            !(step_match_routing(graph, ids, weighted->src[1], out) || step_match_given_routing(graph, ids, weighted->src[1], active, out)) ||
            !step_match_activation(graph, active, ids, in) || out.routing.n_experts != n_experts || in.w[0]->ne[2] != n_experts ||
            in.job.nrows != out.ncols) {
        return false;
    }

    if (biased) {
        out.expert_bias = biased->src[1];
        if (biased->src[2] != ids || !graph.constant_floats(out.expert_bias, n_experts*down->ne[0])) {
            return false;
        }
    }

    out.expert_scale = std::exchange(out.w_scale[0], nullptr);
    out.x            = active;
    out.job.kind     = MMV_STREAM_EXPERTS_OUT;

    in.routing    = out.routing;
    in.logits     = out.logits;
    in.ids        = out.ids;
    in.weights    = out.weights;
    in.score_bias = out.score_bias;
    return true;
}
