#include "latent-attention.h"
#include "step-plan.h"
#include "step-rope.h"

#include <cstdlib>
#include <cstring>

struct heads_step : fused_step {
    head_products products = {};
    latent_token  token    = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_head_products(ctx, products, token.cache ? &token : nullptr, overlap);
    }
};

struct latent_step : fused_step {
    latent_attention_args args = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_latent_attention(ctx, args, overlap);
    }
};

// Whether t and what it is a view of have just the one reader.
static bool latent_has_one_reader(const step_graph & graph, const ggml_tensor * t) {
    return graph.uses(t) == 1 && !graph.escapes(t) && (!t->view_src || latent_has_one_reader(graph, t->src[0]));
}

// The node of this op that t is a view of, with its second and third dimensions swapped, if nothing else reads it. Or
// null.
static const ggml_tensor * latent_swapped(const step_graph & graph, const ggml_tensor * t, const ggml_op op) {
    const ggml_tensor * root = step_root(t);

    const auto same = [&](const int i, const int j) {
        return t->ne[i] == root->ne[j] && (t->ne[i] == 1 || t->nb[i] == root->nb[j]);
    };

    return graph.find(root, op) == root && latent_has_one_reader(graph, t) && t->data == root->data && same(0, 0) &&
                   same(1, 2) && same(2, 1) && same(3, 3) ?
               root :
               nullptr;
}

// The strides of rows of floats, whose heads and queries are these dimensions, and whose sequences are the last.
static bool latent_match_strides(const step_graph & graph, const ggml_tensor * t, const int heads, const int queries,
                                 latent_strides & strides) {
    const size_t token = t->nb[t->ne[queries] == 1 ? 3 : queries];

    strides = { int(t->nb[heads] / sizeof(float)), int(token / sizeof(float)) };

    return t->type == GGML_TYPE_F32 && t->nb[0] == sizeof(float) && graph.writes(t) == 0 &&
           ggml_nbytes(t) < INT32_MAX && (t->ne[3] == 1 || t->nb[3] == t->ne[queries] * token) &&
           (uintptr_t(t->data) | t->nb[heads] | token) % 16 == 0;
}

// Everything but the pointers and the strides of the result.
static bool latent_match_products(const step_graph & graph, const ggml_tensor * node, head_products & products) {
    const ggml_tensor * w = node->src[0];
    const ggml_tensor * x = node->src[1];

    const int precision = ggml_get_op_params_i32(node, 3);  // that x needs

    if (w->ne[2] != x->ne[2] || w->ne[3] != 1 || ggml_nelements(node) > (1 << 24) || !graph.constant(w) ||
        !ggml_is_contiguous(w) || uintptr_t(w->data) % 16 != 0 || ggml_get_op_params_i32(node, 1) != GGML_HINT_NONE ||
        (precision != GGML_PREC_UNDEFINED && precision < GGML_PREC_Q8)) {
        return false;
    }
    products.type     = w->type;
    products.ncols    = w->ne[0];
    products.nrows    = w->ne[1];
    products.n_heads  = w->ne[2];
    products.n_tokens = x->ne[1] * x->ne[3];

    return ggml_cuda_head_products_supported(products);
}

// Whether the kernel can do this attention at the place of a later node.
static bool latent_attention_fits(const step_graph & graph, const ggml_tensor * op, const ggml_tensor * last) {
    const ggml_tensor * Q    = op->src[0];
    const ggml_tensor * K    = op->src[1];
    const ggml_tensor * V    = op->src[2];
    const ggml_tensor * mask = op->src[3];
    const ggml_tensor * rows = op->src[5];

    const bool alibi   = ggml_get_op_params_f32(op, 1) != 0.0f;
    const bool softcap = ggml_get_op_params_f32(op, 2) != 0.0f;
    const bool sparse  = ggml_get_op_params_i32(op, 4) != 0;
    const bool sinks   = op->src[4];

    const bool latent = K->type == GGML_TYPE_F16 && V->type == K->type && K->ne[2] == 1 &&
                        K->ne[0] == V->ne[0] + LATENT_ROTATED && V->data == K->data && V->nb[1] == K->nb[1] &&
                        (K->ne[3] == 1 || V->nb[3] == K->nb[3]);

    // what turns decode attention off turns this off too
    return latent && Q->ne[1] <= LATENT_MAX_TOKENS && ggml_cuda_latent_attention_pays(graph.device, op) && !alibi &&
           !softcap && !sparse && !sinks &&
           ggml_cuda_flash_attn_ext_decode_supported(graph.device, K->type, V->type, 128, 128) && mask &&
           mask->ne[2] == 1 && graph.constant(mask) && (rows ? graph.constant(rows) : K->ne[3] == Q->ne[3]) &&
           Q->type == GGML_TYPE_F32 && graph.writes(Q) == 0 && graph.lasting(K) && graph.unchanged(K, op, last) &&
           (uintptr_t(Q->data) | Q->nb[1] | Q->nb[2] | Q->nb[3] | uintptr_t(K->data) | K->nb[1] | K->nb[3]) % 16 == 0;
}

// The end of a concatenation, without its RoPE if the kernel can do that.
static const ggml_tensor * latent_tail_of(const step_graph & graph, const ggml_tensor * concat,
                                          const ggml_tensor *& rope) {
    const ggml_tensor * tail = concat->src[1];

    const bool fits = graph.find(tail, GGML_OP_ROPE) == tail && step_rope_fits(graph, tail) &&
                      ggml_get_op_params_i32(tail, 1) == LATENT_ROTATED &&
                      !(ggml_get_op_params_i32(tail, 2) & GGML_ROPE_TYPE_MROPE);

    rope = fits ? tail : nullptr;
    return fits ? tail->src[0] : tail;
}

// Adds the step that makes the queries of an attention and stores its tokens, just before this position.
static void latent_match_token(step_plan & plan, const ggml_tensor * op, const int position) {
    const step_graph &  graph = plan.graph;
    const ggml_tensor * Q     = step_root(op->src[0]);
    const ggml_tensor * cache = op->src[1];
    const ggml_tensor * store = graph.writer(cache, graph.index(op));

    const int64_t rank     = op->ne[0];
    const int64_t n_heads  = op->ne[1];
    const int64_t n_tokens = op->ne[2] * op->ne[3];

    if (!latent_has_one_reader(graph, op->src[0]) || !store || store->op != GGML_OP_SET_ROWS ||
        graph.writes(cache) != 1 || store->type != cache->type || store->nb[1] != cache->nb[1] ||
        !graph.unread(cache, store, op) || !graph.unread(cache, op, graph.cgraph->nodes[position])) {
        return;
    }

    const auto joined = [&](const ggml_tensor * t, const int64_t heads) {
        const ggml_tensor * node = graph.find(t, GGML_OP_CONCAT);

        return node && node->ne[0] == cache->ne[0] && node->src[0]->ne[0] == rank && node->ne[1] == heads &&
                       node->ne[2] == n_tokens && node->ne[3] == 1 ?
                   node :
                   nullptr;
    };

    // Q = concat(w*x, rope(tail))*factor, and K = concat(rms_norm(compressed)*gain, rope(tail))
    const ggml_tensor * factor  = Q->op == GGML_OP_MUL ? Q->src[1] : nullptr;
    const ggml_tensor * queries = joined(factor ? Q->src[0] : Q, n_heads);
    const ggml_tensor * keys    = joined(store->src[0], 1);
    const ggml_tensor * cells   = store->src[1];
    const ggml_tensor * product = queries ? latent_swapped(graph, queries->src[0], GGML_OP_MUL_MAT) : nullptr;
    const ggml_tensor * gained  = keys ? graph.find(keys->src[0], GGML_OP_MUL) : nullptr;
    const ggml_tensor * norm    = gained ? graph.find(gained->src[0], GGML_OP_RMS_NORM) : nullptr;

    if (!product || !norm || graph.find(Q, Q->op) != Q || !ggml_are_same_shape(Q, queries) ||
        (factor && (factor->ne[2] != n_tokens || !graph.floats(factor, n_tokens))) || norm->ne[0] != rank ||
        gained->src[1]->ne[0] != rank || !graph.constant_floats(gained->src[1], rank) ||
        store->src[0]->ne[0] != cache->ne[0] || cells->type != GGML_TYPE_I64 || !ggml_is_contiguous(cells) ||
        cells->ne[0] != n_tokens || graph.writes(cells) > 0) {
        return;
    }

    const ggml_tensor * ropes[2];
    const ggml_tensor * q_tail = latent_tail_of(graph, queries, ropes[0]);
    const ggml_tensor * k_tail = latent_tail_of(graph, keys, ropes[1]);
    const ggml_tensor * rope   = ropes[0];

    const bool same_rope = rope && ropes[1] ?
                               rope->src[1] == ropes[1]->src[1] && rope->src[2] == ropes[1]->src[2] &&
                                   memcmp(rope->op_params, ropes[1]->op_params, sizeof(rope->op_params)) == 0 :
                               rope == ropes[1];

    const ggml_tensor * compressed = norm->src[0];

    head_products  products = {};
    latent_strides strides[3];
    if (!same_rope || !latent_match_products(graph, product, products) ||
        !latent_match_strides(graph, product->src[1], 2, 1, products.x_strides) ||
        !latent_match_strides(graph, q_tail, 1, 2, strides[0]) ||
        !latent_match_strides(graph, k_tail, 1, 2, strides[1]) ||
        !latent_match_strides(graph, compressed, 1, compressed->ne[1] == n_tokens ? 1 : 2, strides[2]) ||
        (compressed->ne[1] != n_tokens && compressed->ne[2] != n_tokens)) {
        return;
    }

    heads_step &   step  = plan.add<heads_step>(position);
    latent_token & token = step.token;

    step.products             = products;
    step.products.dst_strides = { int(Q->ne[0]), int(Q->ne[0] * n_heads) };
    plan.read(step, step.products.w, product->src[0]);
    plan.read(step, step.products.x, product->src[1]);
    plan.write(step, step.products.dst, Q);

    token.cache             = (char *) store->data;
    token.row_size          = store->nb[1];
    token.q_tail_strides    = strides[0];
    token.k_tail_stride     = strides[1].token;
    token.compressed_stride = strides[2].token;
    token.eps               = ggml_get_op_params_f32(norm, 0);
    plan.read(step, token.q_tail, q_tail);
    plan.read(step, token.q_factor, factor);
    plan.read(step, token.compressed, compressed);
    plan.read(step, token.gain, gained->src[1]);
    plan.read(step, token.k_tail, k_tail);
    plan.read(step, token.cells, cells);
    plan.replace(store);

    if (rope) {
        token.rope = step_rope_of(rope);
        plan.read(step, token.rope.pos, graph.plain(rope->src[1]));
        plan.read(step, token.rope.freq_factors, rope->src[2]);
    }
}

void step_match_latent(step_plan & plan, const ggml_tensor * node) {
    static const bool off = getenv("GGML_CUDA_STREAM_LATENT") && atoi(getenv("GGML_CUDA_STREAM_LATENT")) == 0;

    const step_graph & graph = plan.graph;

    // a copy may put the heads of each token together
    const ggml_tensor * product =
        node->op == GGML_OP_CONT ? latent_swapped(graph, node->src[0], GGML_OP_MUL_MAT) : node;

    head_products products = {};
    if (off || !product || product->op != GGML_OP_MUL_MAT || !latent_match_products(graph, product, products)) {
        return;
    }

    products.dst_strides = { products.nrows, products.nrows * products.n_heads };
    if (product == node && !latent_match_strides(graph, node, 2, 1, products.dst_strides)) {
        return;
    }

    const int position = graph.index(node);

    if (const ggml_tensor * op = latent_swapped(graph, product->src[1], GGML_OP_FLASH_ATTN_EXT);
        op && latent_attention_fits(graph, op, node)) {
        latent_step & step = plan.add<latent_step>(position);

        step.args.op  = op;
        step.args.out = products;
        plan.read(step, step.args.Q, op->src[0]);
        plan.read(step, step.args.mask, op->src[3]);
        plan.read(step, step.args.rows, op->src[5]);
        plan.read(step, step.args.out.w, product->src[0]);
        plan.write(step, step.args.out.dst, node);
        latent_match_token(plan, op, position);
    } else if (products.n_heads > 1 && products.n_tokens <= LATENT_MAX_TOKENS &&
               latent_match_strides(graph, product->src[1], 2, 1, products.x_strides)) {
        heads_step & step = plan.add<heads_step>(position);

        step.products = products;
        plan.read(step, step.products.w, product->src[0]);
        plan.read(step, step.products.x, product->src[1]);
        plan.write(step, step.products.dst, node);
    }
}
