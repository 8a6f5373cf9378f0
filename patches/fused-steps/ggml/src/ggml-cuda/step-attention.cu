#include "fattn-decode.h"
#include "step-plan.h"
#include "step-rope.h"

#include <cmath>
#include <cstring>

struct qkv_step : fused_step {
    fattn_qkv qkv = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_fattn_qkv(ctx, qkv, overlap);
    }
};

struct attention_step : fused_step {
    fattn_decode_step args = {};
    fattn_qkv         qkv  = {};

    // the first attention of a graph scans the mask, and so waits for all earlier work anyway
    void launch(ggml_backend_cuda_context & ctx, bool) const override {
        ggml_cuda_fattn_decode_step(ctx, args);
    }
};

// fattn_heads, with tensors for its pointers
struct step_heads {
    fattn_heads heads = {};

    const ggml_tensor * x      = nullptr;
    const ggml_tensor * gain   = nullptr;
    const ggml_tensor * rope   = nullptr;
    const ggml_tensor * result = nullptr; // the last node of Q, or the GGML_OP_SET_ROWS of K or V
};

// Where the heads lie in t, which may be a strided view or a copy of one. Returns the tensor to read, or null.
static const ggml_tensor * step_match_strides(
        const step_graph & graph, const ggml_tensor * t, const int64_t D, const int64_t n_heads, const int64_t n_tokens, int & head_stride, int & token_stride) {
    const ggml_tensor * copy = graph.find(t, GGML_OP_CONT);

    t = copy ? copy->src[0] : graph.plain(t);
    if (t->type != GGML_TYPE_F32 || t->nb[0] != sizeof(float) || ggml_nelements(t) != D*n_heads*n_tokens || graph.writes(t) > 0) {
        return nullptr;
    }

    if (ggml_is_contiguous(t)) {
        head_stride  = D;
        token_stride = D*n_heads;
    } else if (t->ne[0] == D*n_heads && t->ne[1] == n_tokens) {
        head_stride  = D;
        token_stride = t->nb[1]/sizeof(float);
    } else if (t->ne[0] == D && t->ne[1] == n_heads && t->ne[2] == n_tokens) {
        head_stride  = t->nb[1]/sizeof(float);
        token_stride = t->nb[2]/sizeof(float);
    } else {
        return nullptr;
    }
    return t;
}

// The size of the transform, if the node is a Hadamard transform, or 0.
static int64_t step_hadamard_size(const ggml_tensor * node) {
    return node && node->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(node, 1) == GGML_HINT_SRC0_IS_HADAMARD ? node->ne[0] : 0;
}

// Takes from the end of t as many nodes as the kernels can do.
static bool step_match_heads(
        const step_graph & graph, const ggml_tensor * t, const int64_t D, const int64_t n_heads, const int64_t n_tokens, step_heads & match) {
    fattn_heads & heads = match.heads;

    heads.n_heads = n_heads;
    heads.eps     = -1.0f;
    heads.scale   = 1.0f;

    if (const ggml_tensor * node = graph.find(t, GGML_OP_MUL_MAT)) {
        if (const int64_t n = step_hadamard_size(node); n >= 32 && D % n == 0) {
            heads.hadamard = n;
            t = node->src[1];
        }
    }
    if (const ggml_tensor * node = graph.find(t, GGML_OP_SCALE); node && ggml_get_op_params_f32(node, 1) == 0.0f) {
        heads.scale = ggml_get_op_params_f32(node, 0);
        t = node->src[0];
    }
    if (const ggml_tensor * node = graph.find(t, GGML_OP_ROPE)) {
        const int mode   = ggml_get_op_params_i32(node, 2);
        const int offset = ggml_get_op_params_i32(node, 15); // of the rotated dimensions

        if (node->ne[0] == D && node->ne[1] == n_heads && node->ne[2] == n_tokens && offset == 0 && graph.constant(node->src[1]) &&
                (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX || mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE) &&
                (!node->src[2] || graph.constant(node->src[2]))) {
            heads.rotate = true;
            match.rope   = node;
            t = node->src[0];
        }
    }

    const ggml_tensor * mul  = graph.find(t, GGML_OP_MUL);
    const ggml_tensor * norm = graph.find(mul ? mul->src[0] : t, GGML_OP_RMS_NORM);
    if (norm && norm->ne[0] == D && (!mul || (mul->src[1]->ne[0] == D && graph.constant_floats(mul->src[1], D)))) {
        heads.eps  = ggml_get_op_params_f32(norm, 0);
        match.gain = mul ? mul->src[1] : nullptr;
        t = norm->src[0];
    }

    match.x = step_match_strides(graph, t, D, n_heads, n_tokens, heads.head_stride, heads.token_stride);
    return match.x;
}

// Q must be the heads of all the tokens, divided among the sequences.
static bool step_match_query(const step_graph & graph, const ggml_tensor * op, step_heads & match) {
    const ggml_tensor * Q = op->src[0];

    const int64_t D        = Q->ne[0];
    const int64_t n_tokens = Q->ne[1]*Q->ne[3];
    const size_t  token    = D*Q->ne[2]*sizeof(float);

    const ggml_tensor * root = step_root(Q);
    if (Q->data != root->data || !graph.floats(root, ggml_nelements(Q)) || Q->nb[2] != D*sizeof(float) ||
            (Q->ne[1] > 1 && Q->nb[1] != token) || (Q->ne[3] > 1 && Q->nb[3] != Q->ne[1]*token)) {
        return false;
    }
    for (const ggml_tensor * t = Q; t; t = t == root ? nullptr : t->src[0]) {
        if (graph.uses(t) != 1 || graph.escapes(t)) {
            return false;
        }
    }

    match.result         = root;
    match.heads.type     = GGML_TYPE_F32;
    match.heads.row_size = token;
    return step_match_heads(graph, root, D, Q->ne[2], n_tokens, match);
}

// The store of the new tokens in the cache that is this operand of the attention.
static bool step_match_store(const step_graph & graph, const ggml_tensor * op, const ggml_tensor * cache, step_heads & match) {
    const ggml_tensor * store = graph.writer(cache, graph.index(op));
    if (!store || store->op != GGML_OP_SET_ROWS || graph.writes(cache) != 1 || !graph.lasting(cache) || !graph.unread(cache, store, op)) {
        return false;
    }

    const ggml_tensor * values   = store->src[0];
    const ggml_tensor * rows     = store->src[1];
    const int64_t       n_tokens = op->src[0]->ne[1]*op->src[0]->ne[3];

    match.result         = store;
    match.heads.type     = store->type;
    match.heads.row_size = store->nb[1];

    return (store->type == GGML_TYPE_F16 || store->type == GGML_TYPE_Q8_0 || store->type == GGML_TYPE_Q4_0) &&
        rows->type == GGML_TYPE_I64 && ggml_is_contiguous(rows) && rows->ne[0] == n_tokens && graph.writes(rows) == 0 &&
        values->ne[0] == cache->ne[0]*cache->ne[2] && ggml_nrows(values) == n_tokens &&
        step_match_heads(graph, values, cache->ne[0], cache->ne[2], n_tokens, match);
}

fattn_rope step_rope_of(const ggml_tensor * node) {
    const auto param = [&](const int i) { return ggml_get_op_params_f32(node, i); };

    fattn_rope rope = {};
    rope.n_dims      = ggml_get_op_params_i32(node, 1);
    rope.mode        = ggml_get_op_params_i32(node, 2);
    rope.theta_scale = powf(param(5), -2.0f/rope.n_dims);
    rope.freq_scale  = param(6);
    rope.ext_factor  = param(7);
    rope.magnitude   = param(8)*(rope.ext_factor != 0.0f ? 1.0f + 0.1f*logf(1.0f/rope.freq_scale) : 1.0f);
    memcpy(rope.sections, node->op_params + 11, sizeof(rope.sections));
    ggml_rope_yarn_corr_dims(rope.n_dims, ggml_get_op_params_i32(node, 4), param(5), param(9), param(10), ggml_rope_get_truncate(node), rope.corr_dims);
    return rope;
}

static bool step_match_qkv(const step_graph & graph, const ggml_tensor * op, step_heads (&match)[3]) {
    const int64_t D = op->src[1]->ne[0];

    if ((D != 64 && D != 128 && D != 256 && D != 512) || op->src[2]->ne[0] != D || step_root(op->src[1]) == step_root(op->src[2]) ||
            op->src[0]->ne[1] > STEP_MAX_DRAFT || op->src[0]->ne[3] > 4096 || !step_match_query(graph, op, match[0]) ||
            !step_match_store(graph, op, op->src[1], match[1]) || !step_match_store(graph, op, op->src[2], match[2])) {
        return false;
    }

    const ggml_tensor * q = match[0].rope;
    const ggml_tensor * k = match[1].rope;
    return !match[2].rope && (q && k ? q->src[1] == k->src[1] && q->src[2] == k->src[2] && memcmp(q->op_params, k->op_params, sizeof(q->op_params)) == 0 : q == k);
}

static void step_use_qkv(step_plan & plan, fused_step & step, fattn_qkv & qkv, const ggml_tensor * op, const step_heads (&match)[3]) {
    qkv.head_size = op->src[0]->ne[0];
    qkv.n_tokens  = op->src[0]->ne[1]*op->src[0]->ne[3];

    if (const ggml_tensor * rope = match[0].rope) {
        qkv.rope = step_rope_of(rope);
        plan.read(step, qkv.rope.pos,          rope->src[1]);
        plan.read(step, qkv.rope.freq_factors, rope->src[2]);
    }
    for (int i = 0; i < 3; ++i) {
        fattn_heads & heads = qkv.heads[i];

        heads = match[i].heads;
        plan.read(step, heads.x,    match[i].x, i == 0 && ggml_is_contiguous(match[i].x) ? match[i].result : nullptr);
        plan.read(step, heads.gain, match[i].gain);
        if (i > 0) {
            heads.dst = (char *) match[i].result->data;
            plan.read(step, heads.rows, match[i].result->src[1]);
            plan.replace(match[i].result);
        }
    }
}

// Whether the attention kernel can store the tokens itself. As llama.cpp has them, a token's K and V must go to the same
// row, which no other token sees.
static bool step_stores_in_attention(const step_graph & graph, const ggml_tensor * op, const step_heads (&match)[3]) {
    const auto simple = [&](const int i) {
        const ggml_tensor * cache = op->src[i];
        const ggml_tensor * store = match[i].result;

        return cache->type == GGML_TYPE_F16 && !match[i].heads.hadamard && graph.constant(store->src[1]) && cache->nb[1] == store->nb[1] &&
            (cache->ne[2] == 1 || cache->nb[2] == ggml_row_size(cache->type, cache->ne[0])) && ((char *) cache->data - (char *) store->data) % store->nb[1] == 0;
    };
    return op->src[0]->ne[1] == 1 && !ggml_cuda_fattn_decode_as_draft(op) && !match[0].heads.hadamard && simple(1) && simple(2);
}

// The first attention of a graph scans the mask for all the later ones like it.
static void step_share_scan(step_plan & plan, attention_step & step) {
    const ggml_tensor * op   = step.args.op;
    const size_t        size = ggml_cuda_fattn_decode_scan_size(op);

    plan.keep(step.args.scan, op->src[3], size, false);

    for (auto later = plan.added().rbegin() + 1; later != plan.added().rend(); ++later) {
        attention_step * other = dynamic_cast<attention_step *>(later->get());
        if (other && other->args.op->src[3] == op->src[3] && ggml_cuda_fattn_decode_scan_size(other->args.op) == size) {
            other->args.scanned = other->args.op->ne[2] == op->ne[2] && other->args.op->ne[3] == op->ne[3];
            break;
        }
    }
}

void step_match_attention(step_plan & plan, const ggml_tensor * node) {
    const step_graph & graph = plan.graph;

    // The result over a quantized V is rotated back, and some models then multiply it by the sigmoid of a gate.
    const ggml_tensor * sigmoid = node->op == GGML_OP_MUL ? graph.inner(node->src[1], GGML_UNARY_OP_SIGMOID) : nullptr;
    const ggml_tensor * product = sigmoid ? graph.inner(node->src[0], GGML_OP_MUL_MAT) : node;

    const bool hadamard = step_hadamard_size(product) == 64;

    const ggml_tensor * op =
        hadamard ? graph.inner(product->src[1], GGML_OP_FLASH_ATTN_EXT) :
        sigmoid  ? graph.inner(node->src[0],    GGML_OP_FLASH_ATTN_EXT) : node;
    if (!op || op->op != GGML_OP_FLASH_ATTN_EXT || (hadamard && !ggml_is_quantized(op->src[2]->type))) {
        return;
    }

    const ggml_tensor * mask = op->src[3];
    const ggml_tensor * rows = op->src[5];

    const bool decode = ggml_cuda_flash_attn_ext_decode_applies(graph.device, op) && graph.writes(op->src[0]) == 0 &&
        graph.writes(mask) == 0 && (!rows || graph.constant(rows)) && (!op->src[4] || graph.constant(op->src[4])) &&
        graph.lasting(op->src[1]) && graph.lasting(op->src[2]);

    int gate_strides[2] = {};

    const ggml_tensor * gate = !sigmoid ? nullptr :
        step_match_strides(graph, sigmoid->src[0], op->ne[0], op->ne[1], op->ne[2]*op->ne[3], gate_strides[0], gate_strides[1]);
    if ((op != node && !decode) || (sigmoid && !gate)) {
        return;
    }
    for (const ggml_tensor * cache : {op->src[1], op->src[2]}) {
        if (op != node && (!graph.unchanged(cache, op, node) || !graph.unread(cache, op, node))) {
            return;
        }
    }

    step_heads match[3];

    const int  position = graph.index(node);
    const bool has_qkv  = step_match_qkv(graph, op, match);

    if (decode) {
        attention_step & step = plan.add<attention_step>(position);

        step.args.op                = op;
        step.args.hadamard          = hadamard;
        step.args.gate_head_stride  = gate_strides[0];
        step.args.gate_token_stride = gate_strides[1];
        plan.read (step, step.args.mask,  mask);
        plan.read (step, step.args.rows,  rows);
        plan.read (step, step.args.sinks, op->src[4]);
        plan.read (step, step.args.gate,  gate);
        plan.write(step, step.args.dst,   node);
        step_share_scan(plan, step);

        if (has_qkv && step_stores_in_attention(graph, op, match)) {
            step_use_qkv(plan, step, step.qkv, op, match);
            step.args.qkv     = &step.qkv;
            step.args.settled = true;
            return;
        }
        plan.read(step, step.args.Q, op->src[0]);
    }

    if (has_qkv) {
        qkv_step & step = plan.add<qkv_step>(position);

        step_use_qkv(plan, step, step.qkv, op, match);
        if (match[0].x == match[0].result) {
            step.qkv.heads[0].n_heads = 0;
        } else {
            plan.write(step, step.qkv.heads[0].dst, match[0].result);
        }
    }
}
