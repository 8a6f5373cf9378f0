// What the batch products look for around attention, and after experts.

#include "batch-match.h"

static bool batch_is_sigmoid(const ggml_tensor * node) {
    return node && node->op == GGML_OP_UNARY && !node->view_src && ggml_get_unary_op(node) == GGML_UNARY_OP_SIGMOID;
}

batch_heads batch_matcher::heads(int i) const {
    const ggml_tensor * node = upcoming(i);
    if (!node || (node->op != GGML_OP_RMS_NORM && node->op != GGML_OP_ROPE) || !batch_is_floats(node->src[0])) {
        return {};
    }
    batch_heads heads = { node->src[0] };

    if (batch_is_result(node, GGML_OP_RMS_NORM)) {
        const ggml_tensor * mul = upcoming(++i);
        if (!applies_gain(mul, node)) {
            return {};
        }
        heads.gain = mul->src[1];
        heads.eps  = ggml_get_op_params_f32(node, 0);

        node = upcoming(++i);
        if (!node || node->src[0] != mul || !inner(mul)) {
            return {};
        }
    }
    if (!batch_is_result(node, GGML_OP_ROPE)) {
        return {};
    }

    const int  mode   = ggml_get_op_params_i32(node, 2);
    const int  offset = ggml_get_op_params_i32(node, 15);  // of the rotated values
    const bool known  = mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX || mode == GGML_ROPE_TYPE_MROPE ||
                       mode == GGML_ROPE_TYPE_IMROPE;
    const bool fits = (node->ne[0] == 64 || node->ne[0] == 128 || node->ne[0] == 256) && offset == 0 &&
                      ggml_get_op_params_i32(node, 1) % 8 == 0 && node->ne[2] >= BATCH_FEWEST_TOKENS &&
                      heads.x->nb[1] * node->ne[1] <= INT32_MAX;

    heads.result = node;
    heads.next   = i + 1;
    return known && fits ? heads : batch_heads{};
}

batch_heads batch_matcher::heads_of(const batch_sum & sum) const {
    const batch_heads found = sum.product->src[2] ? batch_heads{} : heads(sum.next);

    return found.x && passes(sum.result, found.x) && found.x->ne[2] == ggml_nrows(sum.product) ? found : batch_heads{};
}

batch_gate batch_matcher::gate(int i) const {
    const ggml_tensor * copy  = cgraph->nodes[i];
    const ggml_tensor * heads = copy->src[0];
    if (!batch_is_result(copy, GGML_OP_CONT) || !inner(copy) || !batch_is_floats(heads) ||
        copy->ne[0] != heads->ne[0] * heads->ne[1] || heads->nb[1] * heads->ne[1] > INT32_MAX) {
        return {};
    }

    const ggml_tensor * sigmoid = upcoming(++i);
    const ggml_tensor * result  = upcoming(++i);
    if (!batch_is_sigmoid(sigmoid) || sigmoid->src[0] != copy || !inner(sigmoid) ||
        !batch_is_result(result, GGML_OP_MUL) || result->src[1] != sigmoid || result->src[0] == sigmoid ||
        !ggml_are_same_shape(result, sigmoid) || !batch_is_floats(result->src[0])) {
        return {};
    }

    const std::vector<int> found = only_readers(result, nullptr, i + 1);
    return found.empty() ? batch_gate{} : batch_gate{ result->src[0], heads, found, i + 1 };
}

// The weights of a token's choices, and the sum over them.
bool batch_matcher::weigh(batch_tail & tail) const {
    int                 at  = tail.next;
    const ggml_tensor * mul = upcoming(at);
    if (!batch_is_result(mul, GGML_OP_MUL) || mul->src[0] != tail.result || !inner(tail.result)) {
        return false;
    }
    const ggml_tensor * weights = mul->src[1];
    const int64_t       choices = mul->ne[1];
    if (weights->type != GGML_TYPE_F32 || !ggml_is_contiguous(weights) || weights->ne[0] != 1 ||
        weights->ne[1] != choices || weights->ne[2] != mul->ne[2] || choices < 2 || !inner(mul, choices)) {
        return false;
    }

    const auto is_choice = [&](const ggml_tensor * view, const int64_t choice) {
        return view->op == GGML_OP_VIEW && view->src[0] == mul && view->view_offs == choice * mul->nb[1] &&
               view->ne[0] == mul->ne[0] && view->ne[1] == mul->ne[2] && ggml_nrows(view) == mul->ne[2] &&
               view->nb[1] == mul->nb[2] && inner(view);
    };

    const ggml_tensor * sum = nullptr;
    for (int64_t choice = 1; choice < choices; ++choice) {
        const ggml_tensor * add = upcoming(++at);
        if (!batch_is_result(add, GGML_OP_ADD) || !is_choice(add->src[1], choice) ||
            !(sum ? add->src[0] == sum && inner(sum) : is_choice(add->src[0], 0))) {
            return false;
        }
        sum = add;
    }
    tail.weights = weights;
    tail.result  = sum;
    tail.next    = at + 1;
    return true;
}

// The gate of a shared expert.
void batch_matcher::gate_shared(batch_tail & tail) const {
    int                 at   = tail.next;
    const ggml_tensor * gate = upcoming(at);
    if (!gate || !batch_is_float_product(gate) || gate->ne[0] != 1 || !inner(gate)) {
        return;
    }
    const ggml_tensor * sigmoid = upcoming(++at);
    const ggml_tensor * mul     = upcoming(++at);
    if (batch_is_sigmoid(sigmoid) && sigmoid->src[0] == gate && inner(sigmoid) && batch_is_result(mul, GGML_OP_MUL) &&
        mul->src[0] == tail.result && mul->src[1] == sigmoid && inner(tail.result) &&
        ggml_nrows(gate) == ggml_nrows(mul)) {
        tail.gate   = gate;
        tail.result = mul;
        tail.next   = at + 1;
    }
}

batch_tail batch_matcher::tail(const batch_sum & sum) const {
    batch_tail tail = { sum, sum.result, sum.next };

    if (!sum.product->src[2]) {
        gate_shared(tail);
    } else if (!weigh(tail)) {
        return tail;
    }
    for (const ggml_tensor *& addend : tail.addends) {
        const batch_sum more = plus(tail.result, tail.next);

        addend      = more.addend;
        tail.result = more.result;
        tail.next   = more.next;
    }
    return tail;
}
