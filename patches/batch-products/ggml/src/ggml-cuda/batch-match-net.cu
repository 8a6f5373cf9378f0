// What the batch products look for around a gated delta net.

#include "batch-match.h"

#include <algorithm>

static bool batch_is_silu(const ggml_tensor * node) {
    return batch_is_result(node, GGML_OP_UNARY) && ggml_get_unary_op(node) == GGML_UNARY_OP_SILU;
}

// Whether a view is these heads of each token of [channel, token, sequence].
static bool batch_is_heads(const ggml_tensor * view, const ggml_tensor * t, const int64_t first, const int64_t count) {
    constexpr size_t head = BATCH_NET_HEAD * sizeof(float);

    return view->op == GGML_OP_VIEW && view->src[0] == t && view->view_offs == first * head &&
           view->ne[0] == BATCH_NET_HEAD && view->ne[1] == count && view->nb[1] == head && view->ne[2] == t->ne[1] &&
           view->nb[2] == t->nb[1] && view->ne[3] == t->ne[2] && (t->ne[2] == 1 || view->nb[3] == t->nb[2]);
}

// Whether a view has only so many of the last columns of t.
static bool batch_is_last_columns(const ggml_tensor * view, const ggml_tensor * t, const int64_t count) {
    size_t end = view->view_offs + sizeof(float);
    for (int i = 0; i < GGML_MAX_DIMS; ++i) {
        end += view->nb[i] % t->nb[1] == 0 ? 0 : (view->ne[i] - 1) * view->nb[i];
    }
    return view->op == GGML_OP_VIEW && view->view_offs >= (t->ne[0] - count) * sizeof(float) && end <= t->nb[1];
}

batch_net batch_matcher::net(const int i) const {
    const ggml_tensor * joined = cgraph->nodes[i];

    ggml_tensor ** const stop  = cgraph->nodes + std::min(end, i + BATCH_LOOK_AHEAD);
    ggml_tensor ** const found = std::find_if(cgraph->nodes + i, stop, batch_is_long_net);
    if (found == stop || !batch_computes(*found) || !batch_is_result(*found, GGML_OP_GATED_DELTA_NET)) {
        return {};
    }
    const ggml_tensor * node  = *found;
    const ggml_tensor * v     = node->src[2];
    const ggml_tensor * mixed = v->src[0];
    if (!batch_is_silu(mixed) || !batch_is_result(mixed->src[0], GGML_OP_SSM_CONV) || mixed->src[0]->src[0] != joined) {
        return {};
    }

    batch_net net = { node, joined, mixed->src[0]->src[1], nullptr, { mixed, mixed->src[0] } };

    const int64_t key_heads = node->src[0]->ne[1];
    for (int side = 0; side < 2; ++side) {
        const ggml_tensor * unit = node->src[side];
        const ggml_tensor * norm = unit->src[0];
        if (unit->op != GGML_OP_SCALE || unit->view_src || ggml_get_op_params_f32(unit, 1) != 0.0f || !inner(unit) ||
            norm->op != GGML_OP_RMS_NORM || norm->view_src || !inner(norm) || !inner(norm->src[0]) ||
            !batch_is_heads(norm->src[0], mixed, side * key_heads, key_heads)) {
            return {};
        }
        net.passed.insert(net.passed.end(), { unit, norm });
    }

    const ggml_tensor * window = joined->src[0];
    const ggml_tensor * x      = joined->src[1];
    const int64_t       states = ggml_get_op_params_i32(node, 0);
    const int64_t       kept   = BATCH_NET_TAPS - 2 + states;  // columns, in the windows of those states

    const int windows = std::count_if(cgraph->nodes + i, found, [&](const ggml_tensor * t) {
        return t->src[0] == joined && !(t->flags & GGML_TENSOR_FLAG_OUTPUT) && batch_is_last_columns(t, joined, kept);
    });

    const auto adjacent = [](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && uintptr_t(t->data) % 16 == 0;
    };
    const bool fits =
        batch_is_heads(v, mixed, 2 * key_heads, v->ne[1]) && mixed->ne[0] == (2 * key_heads + v->ne[1]) * v->ne[0] &&
        kept <= v->ne[2] && adjacent(joined) && adjacent(window) && window->ne[0] == BATCH_NET_TAPS - 1 &&
        adjacent(net.taps) && net.taps->op == GGML_OP_NONE && net.taps->ne[0] == BATCH_NET_TAPS &&
        x->ne[0] == v->ne[2] && x->nb[1] == sizeof(float) && (uintptr_t(x->data) | x->nb[0] | x->nb[2]) % 16 == 0 &&
        node->src[3]->ne[0] == 1 && adjacent(node->src[3]) && adjacent(node->src[4]) && adjacent(node->src[5]);
    if (!fits || !inner(v) || !inner(mixed, 3) || !inner(mixed->src[0]) || !inner(joined, 1 + windows)) {
        return {};
    }

    // the copy of the states to the cache
    int                 at   = found - cgraph->nodes + 1;
    const ggml_tensor * copy = upcoming(at);
    if (copy && copy->op == GGML_OP_CPY && inner(node, 2) && inner(copy->src[0])) {
        const ggml_tensor * from = copy->src[0];
        const ggml_tensor * to   = copy->src[1];

        const size_t scores = ggml_nelements(v) * sizeof(float);
        const bool   unread = std::any_of(found, stop, [&](const ggml_tensor * t) {
            return t->op == GGML_OP_VIEW && t->src[0] == node && t->view_offs + ggml_nbytes(t) <= scores;
        });
        if (unread && from->src[0] == node && from->view_offs == scores && ggml_is_contiguous(from) &&
            batch_is_floats(to) && to->ne[0] == v->ne[0] * v->ne[0] * v->ne[1] && to->ne[1] == v->ne[3] &&
            to->ne[2] == states && to->nb[1] == to->ne[0] * sizeof(float) && to->view_src &&
            to->view_src->op == GGML_OP_NONE && !batch_overlap(to, node->src[5])) {
            net.cache = to;
            net.passed.push_back(copy);
        }
    }
    return net;
}

batch_gated_norm batch_matcher::gated_norm(int i) const {
    const ggml_tensor * norm = cgraph->nodes[i];
    const ggml_tensor * x    = norm->src[0];

    // the heads of a token are adjacent, and the tokens are evenly spaced
    const auto has_tokens = [&](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ggml_are_same_shape(t, x) && t->nb[0] == sizeof(float) &&
               t->nb[1] == t->ne[0] * sizeof(float) && (t->ne[3] == 1 || t->nb[3] == t->ne[2] * t->nb[2]) &&
               (uintptr_t(t->data) | t->nb[2]) % 16 == 0;
    };
    const auto follows = [&](const ggml_tensor * node, const ggml_op op) {
        return node && node->op == op && !node->view_src && has_tokens(node);
    };

    const ggml_tensor * scaled = upcoming(++i);
    if (x->ne[0] != BATCH_NET_HEAD || !has_tokens(x) || !follows(norm, GGML_OP_RMS_NORM) ||
        !applies_gain(scaled, norm) || !inner(scaled)) {
        return {};
    }

    const ggml_tensor * product = upcoming(++i) && takes(cgraph->nodes[i]) ? cgraph->nodes[i++] : nullptr;
    const ggml_tensor * silu    = upcoming(i);
    if (!follows(silu, GGML_OP_UNARY) || ggml_get_unary_op(silu) != GGML_UNARY_OP_SILU || !inner(silu)) {
        return {};
    }
    const ggml_tensor * gate  = silu->src[0];
    const int64_t       width = x->ne[0] * x->ne[1];
    if (!has_tokens(gate) || (product && (gate->src[0] != product || gate->view_src != product || !inner(gate) ||
                                          !inner(product) || product->ne[0] != width || !ggml_is_contiguous(gate) ||
                                          ggml_nbytes(gate) != ggml_nbytes(product)))) {
        return {};
    }

    const ggml_tensor * result = upcoming(++i);
    if (!follows(result, GGML_OP_MUL) || result->src[0] != scaled || result->src[1] != silu) {
        return {};
    }

    int                 at     = ++i;
    const ggml_tensor * reader = upcoming(at);
    if (!reader || !takes(reader) || reader->src[1]->ne[0] != width || !passes(result, reader->src[1])) {
        return {};
    }
    const std::vector<int> found = only_readers(reader->src[1], nullptr, i);
    if (found.empty()) {
        return {};
    }
    return { { x, scaled->src[1], ggml_get_op_params_f32(norm, 0), found, i }, gate, product };
}
