#include "step-graph.h"

#include "ggml-cuda.h"

#include <algorithm>

step_graph::step_graph(const ggml_cgraph * cgraph, const int device) : cgraph(cgraph), device(device) {
    known.reserve(2*cgraph->n_nodes);

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        known[node].index = i;
        for (const ggml_tensor * src : node->src) {
            if (src) {
                known[src].uses++;
            }
            if (src && step_root(src)->op == GGML_OP_NONE && computes(node)) {
                int & first = known[step_root(src)].first;
                first = first < 0 ? i : first;
            }
        }
        if (node->view_src && computes(node)) {
            known[node->view_src].writes++;
        }
    }

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        facts & f = known[node];
        f.escapes = f.uses == 0 || f.uses != ggml_node_get_use_count(cgraph, i) || (node->flags & GGML_TENSOR_FLAG_OUTPUT);
    }

    // an evaluation callback is shown the last node, and may read its sources too
    for (const ggml_tensor * src : cgraph->nodes[cgraph->n_nodes - 1]->src) {
        if (src) {
            known[src].escapes = true;
        }
    }
}

const step_graph::facts & step_graph::about(const ggml_tensor * t) const {
    static const facts nothing;

    const auto it = known.find(t);
    return it == known.end() ? nothing : it->second;
}

bool step_graph::computes(const ggml_tensor * node) {
    return (node->flags & GGML_TENSOR_FLAG_COMPUTE) && !ggml_op_is_empty(node->op) && !ggml_is_empty(node);
}

const ggml_tensor * step_graph::writer(const ggml_tensor * t, const int end) const {
    for (int i = writes(t) > 0 ? end - 1 : -1; i >= 0; --i) {
        if (cgraph->nodes[i]->view_src == step_root(t) && computes(cgraph->nodes[i])) {
            return cgraph->nodes[i];
        }
    }
    return nullptr;
}

bool step_graph::unread(const ggml_tensor * t, const ggml_tensor * first, const ggml_tensor * last) const {
    for (int i = index(first) + 1, end = index(last); i < end; ++i) {
        for (const ggml_tensor * src : cgraph->nodes[i]->src) {
            if (src && step_root(src) == step_root(t) && computes(cgraph->nodes[i])) {
                return false;
            }
        }
    }
    return true;
}

step_graph::tensors step_graph::users(const ggml_tensor * t, const ggml_tensor * last) const {
    const auto is_t = [&](const ggml_tensor * src) { return src && step_root(src) == t; };

    tensors found;
    for (int i = about(t).first, end = index(last); i >= 0 && i <= end; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        if (std::any_of(node->src, node->src + GGML_MAX_SRC, is_t) && computes(node)) {
            found.push_back(node);
        }
    }
    return found;
}

bool step_graph::only_feed(tensors nodes, const tensors & ends, const ggml_tensor * last, const tensors & others) const {
    const auto among = [](const tensors & all) {
        return [&all](const ggml_tensor * t) { return t && std::find(all.begin(), all.end(), t) != all.end(); };
    };

    int first = index(last);
    for (const ggml_tensor * node : nodes) {
        first = std::min(first, index(node));
    }

    int n_uses = 0; // that were seen
    for (int i = first + 1, end = index(last); i <= end; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        const int n = std::count_if(node->src, node->src + GGML_MAX_SRC, among(nodes));
        if (n > 0 && !among(ends)(node) && !ggml_is_empty(node)) {
            nodes.push_back(node);
        }
        n_uses += n;
    }

    for (const ggml_tensor * node : nodes) {
        if (escapes(node) || (node->view_src && computes(node)) || among(others)(node)) {
            return false;
        }
        n_uses -= uses(node);
    }
    return n_uses == 0;
}

bool step_graph::copies_its_source(const ggml_tensor * t) const {
    const ggml_tensor * src = t->src[0];

    if (!src || index(t) < 0 || src->type != t->type || ggml_nelements(src) != ggml_nelements(t) ||
            !ggml_is_contiguous(src) || !ggml_is_contiguous(t) || writes(src) > 0 || writes(t) > 0) {
        return false;
    }
    switch (t->op) {
        case GGML_OP_RESHAPE:
        case GGML_OP_VIEW:
        case GGML_OP_TRANSPOSE:
        case GGML_OP_PERMUTE:
            return t->data == src->data;
        case GGML_OP_CONT:
            return computes(t);
        case GGML_OP_GET_ROWS:
            return computes(t) && ggml_nrows(src) == 1;
        default:
            return false;
    }
}

const ggml_tensor * step_graph::plain(const ggml_tensor * t) const {
    while (copies_its_source(t)) {
        t = t->src[0];
    }
    return t;
}

const ggml_tensor * step_graph::find(const ggml_tensor * t, const ggml_op op) const {
    t = plain(t);

    return t->op == op && index(t) >= 0 && computes(t) && !t->view_src && writes(t) == 0 && ggml_is_contiguous(t) &&
        (t->type == GGML_TYPE_F32 || op == GGML_OP_ARGSORT) ? t : nullptr;
}

const ggml_tensor * step_graph::inner(const ggml_tensor * t, const ggml_op op) const {
    const ggml_tensor * node = find(t, op);

    for (; node && uses(t) == 1 && !escapes(t); t = t->src[0]) {
        if (t == node) {
            return node;
        }
    }
    return nullptr;
}

const ggml_tensor * step_graph::inner(const ggml_tensor * t, const ggml_unary_op op) const {
    const ggml_tensor * node = inner(t, GGML_OP_UNARY);

    return node && ggml_get_unary_op(node) == op ? node : nullptr;
}

bool step_graph::floats(const ggml_tensor * t, const int64_t n) const {
    return t->type == GGML_TYPE_F32 && ggml_nelements(t) == n && ggml_is_contiguous(t) && writes(t) == 0 &&
        (n % 4 != 0 || uintptr_t(t->data) % 16 == 0);
}

bool step_graph::constant(const ggml_tensor * t) const {
    const ggml_tensor * root = step_root(t);

    return root->op == GGML_OP_NONE && writes(root) == 0 && root->buffer &&
        ggml_backend_buffer_get_type(root->buffer) == ggml_backend_cuda_buffer_type(device);
}

bool step_graph::lasting(const ggml_tensor * t) const {
    const ggml_tensor * root = step_root(t);

    return root->op == GGML_OP_NONE && root->buffer && ggml_backend_buffer_get_usage(root->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}
