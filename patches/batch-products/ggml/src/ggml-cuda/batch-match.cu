#include "batch-match.h"

#include "ggml-backend.h"

#include <algorithm>

static const ggml_tensor * batch_root(const ggml_tensor * t) {
    return t->view_src ? t->view_src : t;
}

bool batch_computes(const ggml_tensor * node) {
    return (node->flags & GGML_TENSOR_FLAG_COMPUTE) && !ggml_op_is_empty(node->op) && !ggml_is_empty(node);
}

static bool batch_is_adjacent_floats(const ggml_tensor * t) {
    return batch_is_floats(t) && ggml_is_contiguous(t);
}

bool batch_is_result(const ggml_tensor * node, const ggml_op op) {
    return node && node->op == op && !node->view_src && batch_is_adjacent_floats(node);
}

bool batch_is_floats(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F32 && t->nb[0] == sizeof(float) && t->ne[0] % 4 == 0 && t->ne[3] == 1 &&
           (uintptr_t(t->data) | t->nb[1] | t->nb[2]) % 16 == 0;
}

bool batch_is_float_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
           ggml_get_op_params_i32(node, 1) == GGML_HINT_NONE && batch_is_adjacent_floats(node->src[0]) &&
           node->src[0]->ne[2] == 1 && batch_is_adjacent_floats(node->src[1]) && ggml_nrows(node) <= UINT16_MAX;
}

bool batch_overlap(const ggml_tensor * a, const ggml_tensor * b) {
    // some ops use memory beyond their result
    const auto end_of = [](const ggml_tensor * t) {
        return (const char *) t->data +
               (t->buffer && !t->view_src ? ggml_backend_buffer_get_alloc_size(t->buffer, t) : ggml_nbytes(t));
    };
    return a->data < end_of(b) && b->data < end_of(a);
}

bool batch_matcher::inner(const ggml_tensor * t, const int uses) const {
    const ggml_hash_set & set = cgraph->visited_hash_set;

    const size_t at = cgraph->use_counts && set.size > 0 ? ggml_hash_find(&set, t) : GGML_HASHSET_FULL;
    if (at == GGML_HASHSET_FULL || !ggml_bitset_get(set.used, at) || cgraph->use_counts[at] != uses) {
        return false;
    }

    // an evaluation callback is shown the last node, and may read its sources too
    const ggml_tensor * last = cgraph->nodes[cgraph->n_nodes - 1];
    return !(t->flags & GGML_TENSOR_FLAG_OUTPUT) && std::count(last->src, last->src + GGML_MAX_SRC, t) == 0;
}

bool batch_matcher::passes(const ggml_tensor * t, const ggml_tensor * src) const {
    while (src != t && src->op == GGML_OP_RESHAPE && inner(src)) {
        src = src->src[0];
    }
    return src == t && inner(t);
}

const ggml_tensor * batch_matcher::upcoming(int & i) const {
    while (i < end && !batch_computes(cgraph->nodes[i])) {
        ++i;
    }
    return i < end ? cgraph->nodes[i] : nullptr;
}

std::vector<int> batch_matcher::readers(const ggml_tensor * x, const ggml_tensor * ids, const int from) const {
    std::vector<int>                 found;
    std::vector<const ggml_tensor *> written;  // in place

    const auto unchanged = [&](const ggml_tensor * t) {
        return !t || std::count(written.begin(), written.end(), batch_root(t)) == 0;
    };

    for (int i = from; i < std::min(cgraph->n_nodes, from + BATCH_LOOK_AHEAD); ++i) {
        const ggml_tensor * node = cgraph->nodes[i];
        if (!batch_computes(node)) {
            continue;
        }
        if (node->view_src) {
            written.push_back(node->view_src);
        }
        if (node->src[1] != x || node->src[2] != ids || !takes(node)) {
            continue;
        }

        const ggml_tensor * weights = node->src[0];

        const bool ready =
            batch_root(weights)->op == GGML_OP_NONE && unchanged(weights) && unchanged(x) && unchanged(ids);
        const bool alike = found.empty() || weights->ne[2] == cgraph->nodes[found[0]]->src[0]->ne[2];
        if (i == from || (ready && alike)) {
            found.push_back(i);
        }
    }
    return found;
}

std::vector<int> batch_matcher::only_readers(const ggml_tensor * x, const ggml_tensor * ids, const int from) const {
    const std::vector<int> found = readers(x, ids, from);
    return inner(x, found.size()) ? found : std::vector<int>();
}

bool batch_matcher::writable(const int i, const int from) const {
    const auto in_the_way = [&](const ggml_tensor * t) { return t && batch_overlap(t, cgraph->nodes[i]); };
    const auto touches    = [&](const ggml_tensor * node) {
        return batch_computes(node) &&
               (in_the_way(node) || std::any_of(node->src, node->src + GGML_MAX_SRC, in_the_way));
    };
    return i < end && std::none_of(cgraph->nodes + from, cgraph->nodes + i, touches);
}

batch_sum batch_matcher::sum(const int i) const {
    const ggml_tensor * product = cgraph->nodes[i];

    int                 at  = i + 1;
    const ggml_tensor * add = upcoming(at);

    if (batch_is_result(add, GGML_OP_ADD_ID) && passes(product, add->src[0]) && add->src[2] == product->src[2] &&
        ggml_are_same_shape(add, product) && batch_is_adjacent_floats(add->src[1])) {
        return { product, add->src[1], add, at + 1 };
    }

    // the results of experts take an addend only by expert
    return product->src[2] ? batch_sum{ product, nullptr, product, i + 1 } : plus(product, i + 1);
}

batch_sum batch_matcher::plus(const ggml_tensor * t, const int next) const {
    int                 at  = next;
    const ggml_tensor * add = upcoming(at);

    if (batch_is_result(add, GGML_OP_ADD) && add->ne[0] == t->ne[0] && ggml_nrows(add) == ggml_nrows(t)) {
        for (int side = 0; side < 2; ++side) {
            const ggml_tensor * other = add->src[1 - side];
            if (passes(t, add->src[side]) && batch_is_adjacent_floats(other) && other->ne[0] == add->ne[0] &&
                (ggml_nrows(other) == 1 || ggml_are_same_shape(other, add))) {
                return { t, other, add, at + 1 };
            }
        }
    }
    return { t, nullptr, t, next };
}

int batch_matcher::column_of(const ggml_tensor * view, const ggml_tensor * t) const {
    const bool fits = view->op == GGML_OP_VIEW && view->src[0] == t && inner(view) && batch_is_floats(view) &&
                      view->ne[1] == t->ne[1] && view->ne[2] == t->ne[2] && view->nb[1] == t->nb[1] &&
                      view->nb[2] == t->nb[2] && view->view_offs + view->ne[0] * sizeof(float) <= t->nb[1];
    return fits ? int(view->view_offs / sizeof(float)) : -1;
}

static bool batch_knows_glu(const ggml_tensor * node) {
    if (!batch_is_result(node, GGML_OP_GLU)) {
        return false;
    }
    switch (ggml_get_glu_op(node)) {
        case GGML_GLU_OP_SWIGLU:
        case GGML_GLU_OP_GEGLU:
        case GGML_GLU_OP_SWIGLU_CLAMP:
        case GGML_GLU_OP_SWIGLU_OAI:
            return true;
        default:
            return false;
    }
}

batch_glu batch_matcher::glu(const batch_sum & first) const {
    int                 at   = first.next;
    const ggml_tensor * node = upcoming(at);

    // two products
    if (node && takes(node) && node->src[1] == first.product->src[1] && node->src[2] == first.product->src[2]) {
        const batch_sum second = sum(at);

        at   = second.next;
        node = upcoming(at);
        if (!batch_knows_glu(node) || !inner(first.result) || !inner(second.result)) {
            return {};
        }
        if (node->src[0] == first.result && node->src[1] == second.result) {
            return { node, first, second, 0, 0, at + 1 };
        }
        if (node->src[0] == second.result && node->src[1] == first.result) {
            return { node, second, first, 0, 0, at + 1 };
        }
        return {};
    }

    // the halves of one
    if (!batch_knows_glu(node)) {
        return {};
    }
    if (!node->src[1]) {
        const int  half    = node->ne[0];
        const bool swapped = ggml_get_op_params_i32(node, 1);
        if (node->src[0] == first.result && inner(first.result)) {
            return { node, first, first, swapped ? half : 0, swapped ? 0 : half, at + 1 };
        }
        return {};
    }
    const int gate = column_of(node->src[0], first.result);
    const int up   = column_of(node->src[1], first.result);
    if (gate >= 0 && up >= 0 && inner(first.result, 2)) {
        return { node, first, first, gate, up, at + 1 };
    }
    return {};
}

bool batch_matcher::applies_gain(const ggml_tensor * node, const ggml_tensor * x) const {
    return node && node->op == GGML_OP_MUL && !node->view_src && node->src[0] == x && inner(x) &&
           batch_is_floats(node->src[1]) && node->src[1]->ne[0] == x->ne[0] && ggml_nrows(node->src[1]) == 1;
}

batch_norm batch_matcher::norm(int i) const {
    const ggml_tensor * node = upcoming(i);
    if (!batch_is_result(node, GGML_OP_RMS_NORM) || !batch_is_floats(node->src[0])) {
        return {};
    }

    const ggml_tensor * mul = upcoming(++i);
    if (!applies_gain(mul, node)) {
        return {};
    }

    const std::vector<int> found = only_readers(mul, nullptr, i + 1);
    if (found.empty()) {
        return {};
    }
    return { node->src[0], mul->src[1], ggml_get_op_params_f32(node, 0), found, i + 1 };
}
