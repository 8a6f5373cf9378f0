#pragma once

// A random graph of element-wise nodes, norms and copies, joined by views and broadcasts. Its values stay near 1.

#include "ggml.h"

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

class small_nodes {
  public:
    // Makes a tensor with values from -1 to 1, or positions if its type is I32.
    using leaf_maker = std::function<ggml_tensor *(ggml_type type, std::vector<int64_t> ne)>;

    small_nodes(ggml_context * ctx, const unsigned seed, leaf_maker leaf) : ctx(ctx), random(seed), leaf(leaf) {}

    std::vector<ggml_tensor *> results(const int n_nodes) {
        const int64_t widths[] = { 3, 8, 64, 130, 1028, 4102 };
        const int64_t width    = widths[below(6)];
        const int64_t rows     = 1 + below(4);

        made = { leaf(GGML_TYPE_F32, { width, rows, 1 + below(3) }) };

        std::vector<ggml_tensor *> kept;
        for (int i = 0; i < n_nodes; ++i) {
            made.push_back(node(below(5) ? made.back() : made[below(made.size())]));
            if (below(9) == 0 || i == n_nodes - 1) {
                kept.push_back(made.back());
            }
        }
        return kept;
    }

  private:
    int64_t below(const size_t n) { return random() % n; }

    // Something to combine x with: an earlier node, or a leaf that is repeated along some dimensions.
    ggml_tensor * partner(const ggml_tensor * x) {
        ggml_tensor * earlier = made[below(made.size())];
        if (ggml_can_repeat(earlier, x)) {
            return earlier;
        }
        std::vector<int64_t> ne(x->ne, x->ne + 4);
        for (int64_t & n : ne) {
            n = below(3) ? n : 1;
        }
        return leaf(GGML_TYPE_F32, ne);
    }

    ggml_tensor * node(ggml_tensor * x) {
        const int64_t * ne = x->ne;

        const ggml_unary_op functions[] = { GGML_UNARY_OP_ABS,     GGML_UNARY_OP_NEG,      GGML_UNARY_OP_RELU,
                                            GGML_UNARY_OP_SIGMOID, GGML_UNARY_OP_SILU,     GGML_UNARY_OP_GELU,
                                            GGML_UNARY_OP_TANH,    GGML_UNARY_OP_SOFTPLUS, GGML_UNARY_OP_HARDSWISH };

        switch (below(21)) {
            case 0:
                return ggml_add(ctx, x, partner(x));
            case 1:
                return ggml_sub(ctx, x, partner(x));
            case 2:
                return ggml_mul(ctx, x, ggml_tanh(ctx, partner(x)));
            case 3:
                return ggml_div(ctx, x, ggml_exp(ctx, ggml_clamp(ctx, partner(x), -0.5f, 0.7f)));
            case 4:
                return ggml_scale_bias(ctx, x, 0.75f, 0.25f * below(2));
            case 5:
                return ggml_sqrt(ctx, ggml_scale_bias(ctx, ggml_sqr(ctx, x), 1.0f, 0.1f));
            case 6:
                return ggml_mul(ctx, ggml_rms_norm(ctx, x, 0.01f), leaf(GGML_TYPE_F32, { ne[0] }));
            case 7:
                return ggml_norm(ctx, x, 0.01f);
            case 8:
                return ggml_add(ctx, x, ggml_tanh(ctx, ggml_scale(ctx, ggml_sum_rows(ctx, x), 1.0f / ne[0])));
            case 9:
                return ggml_cont(ctx,
                                 below(2) || ne[0] > 64 ? ggml_permute(ctx, x, 0, 2, 1, 3) : ggml_transpose(ctx, x));
            case 10:
                return ggml_scale(ctx, ggml_reshape_2d(ctx, x, ne[0] * ne[1], ne[2]), 1.25f);
            case 11:
                return ne[0] % 2 ? ggml_neg(ctx, x) :
                                   ggml_neg(ctx, ggml_reshape_3d(ctx, x, ne[0] / 2, 2, ne[1] * ne[2]));
            case 12:
                if (const int64_t skipped = below(ne[0] / 2 + 1); skipped > 0) {
                    return ggml_cont(ctx, ggml_view_3d(ctx, x, ne[0] - skipped, ne[1], ne[2], x->nb[1], x->nb[2],
                                                       skipped * sizeof(float)));
                }
                return ggml_repeat_4d(ctx, x, ne[0], ne[1], 2 * ne[2], 1);
            case 13:
                return ne[0] % 2 ? ggml_geglu_split(ctx, x, ggml_tanh(ctx, x)) :
                                   ggml_glu(ctx, ggml_tanh(ctx, x), GGML_GLU_OP_SWIGLU, below(2));
            case 14:
                if (ne[0] >= 8 && ne[0] % 2 == 0) {
                    return ggml_rope(ctx, x, leaf(GGML_TYPE_I32, { ne[2] }), ne[0] > 64 ? 32 : ne[0],
                                     below(2) ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL);
                }
                return ggml_abs(ctx, x);
            case 15:
                return below(2) ? ggml_dsv4_hc_pre(ctx, x, leaf(GGML_TYPE_F32, { ne[1], ne[2] })) :
                                  ggml_dsv4_hc_pre_gated(ctx, x, leaf(GGML_TYPE_F32, { ne[0], ne[1], ne[2] }), 0.5f);
            case 16: {
                ggml_tensor * block = leaf(GGML_TYPE_F32, { ne[0], ne[2] });
                ggml_tensor * gates = ggml_sigmoid(ctx, leaf(GGML_TYPE_F32, { ne[1], ne[2] }));
                return ggml_dsv4_hc_post(ctx, block, x, gates,
                                         ne[1] <= 4 && below(2) ? leaf(GGML_TYPE_F32, { ne[1], ne[1], ne[2] }) :
                                                                  nullptr);
            }
            case 17:
                return ggml_mul(
                    ctx, x,
                    ggml_sgn(ctx, ggml_cast(ctx, ggml_cont(ctx, leaf(GGML_TYPE_F16, { ne[0] })), GGML_TYPE_F32)));
            default:
                return ggml_unary(ctx, x, functions[below(9)]);
        }
    }

    ggml_context * ctx;
    std::mt19937   random;
    leaf_maker     leaf;

    std::vector<ggml_tensor *> made;
};
