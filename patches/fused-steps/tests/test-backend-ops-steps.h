// Cases for test-backend-ops.cpp: runs of nodes that a back end may do in one launch while it decodes a few tokens.

#include "ggml-fattn-hint.h"

#include <functional>

// Where the tokens of a step lie in a cache, and what they see. Sequences that share a cache lie in it backwards.
struct test_step_cache {
    std::vector<ggml_fp16_t> mask;
    std::vector<int32_t>     rows;
    std::vector<int32_t>     pos; // for four axes, one after the other
    std::vector<int64_t>     cells;

    test_step_cache(int64_t length, int64_t n_seqs, int64_t n_queries, int64_t n_kv, bool window, bool shared, bool alike = false) {
        const int64_t n_tokens = n_seqs*n_queries;

        mask.assign(n_kv*n_tokens, ggml_fp32_to_fp16(-INFINITY));
        rows.assign(n_kv*n_seqs, -1);
        pos.resize(4*n_tokens);
        cells.resize(n_tokens);

        for (int64_t s = 0, before = length; s < n_seqs; ++s, before = alike ? before - 7 : before/3) {
            for (int64_t q = 0; q < n_queries; ++q) {
                const int64_t token = s*n_queries + q;
                for (int64_t col = window ? before/2 : 0; col <= before + q; ++col) {
                    mask[token*n_kv + col] = ggml_fp32_to_fp16(col % 37 == 5 && col < before ? -INFINITY : 0.0f);
                    rows[s*n_kv + col]     = shared ? (s + 1)*n_kv - 1 - col : s*n_kv + col;
                }
                cells[token] = rows[s*n_kv + before + q];
                for (int axis = 0; axis < 4; ++axis) {
                    pos[axis*n_tokens + token] = (before + q) % 500 + 3*axis;
                }
            }
        }
    }
};

struct test_step : public test_case {
    std::vector<std::function<void()>> fills;
    std::vector<ggml_tensor *>         results;

    virtual ggml_tensor * build_step(ggml_context * ctx) = 0;

    ggml_tensor * build_graph(ggml_context * ctx) override {
        fills.clear();
        results.clear();
        return check(build_step(ctx));
    }

    bool run_whole_graph() override { return true; }

    double max_nmse_err() override { return 1e-3; }

    std::vector<ggml_tensor *> fusion_test_nodes() override { return results; }

    void initialize_tensors(ggml_context * ctx) override {
        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (!t->view_src && t->type == GGML_TYPE_F32) {
                init_tensor_uniform(t);
            }
        }
        for (const auto & fill : fills) {
            fill();
        }
    }

    // in the order of the graph
    ggml_tensor * expand(ggml_tensor * t) {
        if (gf) {
            ggml_build_forward_expand(gf, t);
        }
        return t;
    }

    ggml_tensor * check(ggml_tensor * t) {
        ggml_set_output(t);
        results.push_back(expand(t));
        return t;
    }

    ggml_tensor * uniform(ggml_context * ctx, ggml_type type, std::vector<int64_t> ne, float min = -1.0f, float max = 1.0f) {
        ggml_tensor * t = ::ggml_new_tensor(ctx, type, ne.size(), ne.data());
        fills.push_back([=] { init_tensor_uniform(t, min, max); });
        return t;
    }

    // keeps the size of its input
    ggml_tensor * matrix(ggml_context * ctx, ggml_type type, std::vector<int64_t> ne) {
        return uniform(ctx, type, ne, -2.0f/sqrtf(ne[0]), 2.0f/sqrtf(ne[0]));
    }

    template <typename T>
    ggml_tensor * exact(ggml_context * ctx, ggml_type type, std::vector<int64_t> ne, std::vector<T> values) {
        ggml_tensor * t = ::ggml_new_tensor(ctx, type, ne.size(), ne.data());
        fills.push_back([=] { ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t)); });
        return t;
    }

    ggml_tensor * norm(ggml_context * ctx, ggml_tensor * x) {
        return ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6f), uniform(ctx, GGML_TYPE_F32, {x->ne[0]}, 0.5f, 1.5f));
    }

    ggml_tensor * bias(ggml_context * ctx, ggml_tensor * x) {
        return ggml_add(ctx, x, uniform(ctx, GGML_TYPE_F32, {x->ne[0]}));
    }

    ggml_tensor * scaled(ggml_context * ctx, ggml_tensor * x) {
        return ggml_mul(ctx, x, uniform(ctx, GGML_TYPE_F32, {1}, 1.5f, 3.0f));
    }

    ggml_tensor * product(ggml_context * ctx, ggml_type type, ggml_tensor * x, int64_t nrows) {
        return ggml_mul_mat(ctx, matrix(ctx, type, {x->ne[0], nrows}), x);
    }

    // A graph whose first product has many vectors is taken for a prompt, and would be left to other kernels.
    void begin_as_step(ggml_context * ctx, int64_t n_vectors) {
        if (n_vectors > 4) {
            check(product(ctx, GGML_TYPE_F32, uniform(ctx, GGML_TYPE_F32, {64, 1}), 32));
        }
    }

    static ggml_tensor * glu(ggml_context * ctx, ggml_glu_op op, ggml_tensor * gate, ggml_tensor * up) {
        return op == GGML_GLU_OP_SWIGLU_OAI ? ggml_swiglu_oai(ctx, gate, up, 1.702f, 7.0f) : ggml_glu_split(ctx, gate, up, op);
    }
};

struct test_step_sized : public test_step {
    const std::string pattern;
    const ggml_type   type;
    const int64_t     ncols;
    const int64_t     nrows;
    const int64_t     n_tokens;

    test_step_sized(std::string pattern, ggml_type type, int64_t ncols, int64_t nrows, int64_t n_tokens)
        : pattern(pattern), type(type), ncols(ncols), nrows(nrows), n_tokens(n_tokens) {}

    std::string vars() override { return VARS_TO_STR5(pattern, type, ncols, nrows, n_tokens); }
};

#include "test-backend-ops-latent.h"
#include "test-backend-ops-mamba.h"
#include "test-backend-ops-rows.h"

struct test_step_products : public test_step_sized {
    using test_step_sized::test_step_sized;

    std::string op_desc(ggml_tensor *) override { return "STEP_PRODUCTS"; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        begin_as_step(ctx, n_tokens);

        ggml_tensor * x = uniform(ctx, GGML_TYPE_F32, {ncols, n_tokens}, -3.0f, 3.0f);

        if (pattern == "residual") {
            return ggml_add(ctx, bias(ctx, product(ctx, type, x, nrows)), uniform(ctx, GGML_TYPE_F32, {nrows, n_tokens}));
        }
        if (pattern == "scaled") {
            return ggml_add(ctx, ggml_scale(ctx, scaled(ctx, product(ctx, type, x, nrows)), 0.6f), uniform(ctx, GGML_TYPE_F32, {nrows, n_tokens}));
        }
        if (pattern == "gated") {
            ggml_tensor * gate = ggml_sigmoid(ctx, product(ctx, GGML_TYPE_F32, norm(ctx, x), 1));
            return ggml_mul(ctx, product(ctx, type, x, nrows), gate);
        }
        if (pattern == "sandwich") {
            x = check(ggml_add(ctx, norm(ctx, x), uniform(ctx, GGML_TYPE_F32, {ncols, n_tokens})));
            x = norm(ctx, x);
            return glu(ctx, GGML_GLU_OP_GEGLU, product(ctx, type, x, nrows), product(ctx, type, x, nrows));
        }

        x = norm(ctx, x);
        if (pattern == "glu") {
            return glu(ctx, GGML_GLU_OP_SWIGLU, bias(ctx, product(ctx, type, x, nrows)), bias(ctx, product(ctx, type, x, nrows)));
        }
        if (pattern == "scaled glu") {
            return glu(ctx, GGML_GLU_OP_SWIGLU, scaled(ctx, product(ctx, type, x, nrows)), bias(ctx, scaled(ctx, product(ctx, type, x, nrows))));
        }
        if (pattern == "unary") {
            check(ggml_sqr(ctx, ggml_relu(ctx, bias(ctx, product(ctx, type, x, nrows)))));
            check(ggml_silu(ctx, ggml_scale(ctx, product(ctx, type, x, nrows), 0.25f)));
            check(ggml_gelu(ctx, product(ctx, type, x, nrows)));
            return ggml_mul(ctx, ggml_gelu(ctx, product(ctx, type, x, nrows)), uniform(ctx, GGML_TYPE_F32, {nrows, n_tokens}));
        }
        if (pattern == "halves") {
            return ggml_swiglu_swapped(ctx, bias(ctx, product(ctx, type, x, 2*nrows)));
        }
        if (pattern == "lora") {
            return ggml_add(ctx, product(ctx, type, x, nrows), product(ctx, GGML_TYPE_F16, product(ctx, GGML_TYPE_F16, x, 16), nrows));
        }

        GGML_ASSERT(pattern == "qkv");
        check(bias(ctx, product(ctx, type, x, nrows)));
        check(product(ctx, GGML_TYPE_Q8_0, x, nrows/4 + 1));
        return product(ctx, ncols % 256 ? GGML_TYPE_Q4_0 : GGML_TYPE_Q6_K, x, nrows/4 + 1);
    }
};

static void add_step_products_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (ggml_type type : {GGML_TYPE_Q4_0, GGML_TYPE_Q5_0, GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K,
            GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS, GGML_TYPE_MXFP4, GGML_TYPE_NVFP4, GGML_TYPE_F16, GGML_TYPE_BF16}) {
        const int64_t odd = ggml_blck_size(type) < 256 ? 2880 : 2816;

        for (int64_t n_tokens : {1, 2, 3}) {
            for (const char * pattern : {"qkv", "glu", "residual", "sandwich"}) {
                cases.emplace_back(new test_step_products(pattern, type, odd, 277, n_tokens));
            }
        }
        cases.emplace_back(new test_step_products("residual", type, 256, 11, 1));
        cases.emplace_back(new test_step_products("residual", type, 14592, 1399, 1));
    }
    // these are slow to quantize
    for (ggml_type type : {GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, GGML_TYPE_IQ1_S, GGML_TYPE_IQ1_M, GGML_TYPE_IQ2_XXS, GGML_TYPE_IQ2_XS,
            GGML_TYPE_IQ2_S, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_S}) {
        cases.emplace_back(new test_step_products("qkv",      type, 1280, 149, 1));
        cases.emplace_back(new test_step_products("glu",      type, 1280, 149, 3));
        cases.emplace_back(new test_step_products("residual", type, 1280, 149, 2));
        cases.emplace_back(new test_step_products("residual", type, 2816, 277, 1));
    }
    for (const char * pattern : {"unary", "scaled", "scaled glu", "gated"}) {
        for (int64_t n_tokens : {1, 3, 7}) {
            cases.emplace_back(new test_step_products(pattern, GGML_TYPE_NVFP4, 1088, 131, n_tokens));
            cases.emplace_back(new test_step_products(pattern, GGML_TYPE_BF16,  1088, 131, n_tokens));
            cases.emplace_back(new test_step_products(pattern, GGML_TYPE_BF16,  1096, 131, n_tokens));
        }
        cases.emplace_back(new test_step_products(pattern, GGML_TYPE_F16, 1088, 4801, 1));
        cases.emplace_back(new test_step_products(pattern, GGML_TYPE_F16, 1096, 4801, 1));
    }
    // rows that need twice the registers, and more rows than one block on a multiprocessor has room for
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16}) {
        cases.emplace_back(new test_step_products("residual", type, 17472, 1321, 1));
        cases.emplace_back(new test_step_products("halves",   type,  8256,  701, 1));
        cases.emplace_back(new test_step_products("residual", type,   576, 200001, 1));

        // with a few tokens they go to the batch products, beside the steps of other types
        cases.emplace_back(new test_step_products("qkv", type, 576, 1300, 3));
    }
    for (int64_t n_tokens : {1, 2, 4}) {
        cases.emplace_back(new test_step_products("residual", GGML_TYPE_Q8_0, 17408, 1321, n_tokens));
        cases.emplace_back(new test_step_products("residual", GGML_TYPE_Q4_0, 17408, 1321, n_tokens));
    }
    // rows that start at every offset, up to the end of shared memory
    cases.emplace_back(new test_step_products("residual", GGML_TYPE_MXFP4, 192, 70001, 1));

    cases.emplace_back(new test_step_products("gated",    GGML_TYPE_Q8_0, 2880, 131, 1));
    cases.emplace_back(new test_step_products("residual", GGML_TYPE_Q4_0, 8256, 277, 3));
    for (int64_t n_tokens : {1, 2, 4, 5}) {
        for (const char * pattern : {"gated", "halves", "lora", "sandwich"}) {
            cases.emplace_back(new test_step_products(pattern, GGML_TYPE_Q4_K, 8448, 131, n_tokens));
        }
        cases.emplace_back(new test_step_products("residual", GGML_TYPE_Q4_0, 576, 70001, n_tokens));
        cases.emplace_back(new test_step_products("residual", GGML_TYPE_Q6_K, 12544, 277, n_tokens));
    }
}

struct test_step_attention : public test_step {
    const std::string pattern;
    const ggml_type   type_k;
    const ggml_type   type_v;
    const int64_t     head;
    const int64_t     n_head;
    const int64_t     n_head_kv;
    const int64_t     length; // of the first sequence, and each further one has a third of the one before, or nearly as many if alike
    const int64_t     n_seqs;
    const int64_t     n_queries;

    test_step_attention(std::string pattern, ggml_type type_k, ggml_type type_v, int64_t head, int64_t n_head, int64_t n_head_kv,
            int64_t length, int64_t n_seqs = 1, int64_t n_queries = 1)
        : pattern(pattern), type_k(type_k), type_v(type_v), head(head), n_head(n_head), n_head_kv(n_head_kv),
          length(length), n_seqs(n_seqs), n_queries(n_queries) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_ATTENTION"; }

    std::string vars() override { return VARS_TO_STR9(pattern, type_k, type_v, head, n_head, n_head_kv, length, n_seqs, n_queries); }

    // the CPU rounds Q to 8 bits for a quantized cache
    double max_nmse_err() override { return ggml_is_quantized(type_k) ? 2e-3 : 5e-4; }

    bool has(const char * word) const { return pattern.find(word) != std::string::npos; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const int64_t n_tokens = n_seqs*n_queries;
        const int64_t n_kv     = GGML_PAD(length + n_queries, 256) + 256;

        const test_step_cache places(length, n_seqs, n_queries, n_kv, has("window"), has("rows"), has("alike"));

        ggml_tensor * t_mask  = exact(ctx, GGML_TYPE_F16, {n_kv, n_queries, 1, n_seqs}, places.mask);
        ggml_tensor * t_rows  = exact(ctx, GGML_TYPE_I32, {n_kv, n_seqs}, places.rows);
        ggml_tensor * t_pos   = exact(ctx, GGML_TYPE_I32, {has("mrope") ? 4*n_tokens : n_tokens}, places.pos);
        ggml_tensor * t_cells = exact(ctx, GGML_TYPE_I64, {n_tokens}, places.cells);
        ggml_tensor * factors = has("yarn") ? uniform(ctx, GGML_TYPE_F32, {head/2}, 1.0f, 4.0f) : nullptr;

        std::vector<float> signs(64*64);
        for (size_t i = 0; i < signs.size(); ++i) {
            signs[i] = 0.125f;
            for (size_t bits = i/64 & i%64; bits; bits &= bits - 1) {
                signs[i] = -signs[i];
            }
        }
        ggml_tensor * hadamard = exact(ctx, GGML_TYPE_F32, {64, 64}, signs);

        const auto transform = [&](ggml_tensor * x) {
            if (!has("hadamard")) {
                return x;
            }
            ggml_tensor * turned = ggml_mul_mat(ctx, hadamard, ggml_reshape_2d(ctx, x, 64, ggml_nelements(x)/64));
            ggml_mul_mat_set_hint(turned, GGML_HINT_SRC0_IS_HADAMARD);
            return ggml_reshape(ctx, turned, x);
        };
        const auto prepare = [&](ggml_tensor * x, bool rotate) {
            if (has("norm")) {
                x = rotate ? norm(ctx, x) : ggml_rms_norm(ctx, x, 1e-6f);
            }
            if (rotate && has("mrope")) {
                int sections[4] = {11, 11, 10, 0};
                x = ggml_rope_multi(ctx, x, t_pos, nullptr, 64, sections, GGML_ROPE_TYPE_IMROPE, 0, 1e6f, 1.0f, 0.0f, 1.0f, 0.0f, 0.0f);
            } else if (rotate && !has("nope")) {
                x = ggml_rope_ext(ctx, x, t_pos, factors, head, has("neox") ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL, 4096, 1e4f,
                    has("yarn") ? 0.25f : 1.0f, has("yarn") ? 1.0f : 0.0f, 1.0f, 32.0f, 1.0f);
            }
            return transform(x);
        };
        const auto store = [&](ggml_type type, bool rotate) {
            ggml_tensor * cache = uniform(ctx, type, {head*n_head_kv, n_kv*n_seqs});
            ggml_tensor * x     = prepare(uniform(ctx, GGML_TYPE_F32, {head, n_head_kv, n_tokens}), rotate);

            ggml_tensor * stored = expand(ggml_set_rows(ctx, cache, ggml_reshape_2d(ctx, x, head*n_head_kv, n_tokens), t_cells));
            if (length < 100) {
                results.push_back(stored);
            }
            return ggml_view_4d(ctx, cache, head, has("rows") ? n_kv*n_seqs : n_kv, n_head_kv, has("rows") ? 1 : n_seqs,
                cache->nb[1], ggml_row_size(type, head), (has("rows") ? n_seqs : 1)*n_kv*cache->nb[1], 0);
        };

        const std::vector<int32_t> new_rows(places.cells.begin(), places.cells.end());

        // two layers share the mask
        ggml_tensor * out = nullptr;
        for (int layer = 0; layer < 2; ++layer) {
            ggml_tensor * both = uniform(ctx, GGML_TYPE_F32, {has("gate") ? 2*head : head, n_head, n_tokens}, -2.0f, 2.0f);

            const auto half = [&](int i) { return ggml_view_3d(ctx, both, head, n_head, n_tokens, both->nb[1], both->nb[2], i*head*sizeof(float)); };

            ggml_tensor * q = expand(prepare(has("gate") ? half(0) : ggml_scale_bias(ctx, both, 1.0f, 0.1f), true));
            if (has("scale")) {
                q = ggml_scale(ctx, q, 1.5f);
            }
            q = ggml_permute(ctx, ggml_reshape_4d(ctx, q, head, n_head, n_queries, n_seqs), 0, 2, 1, 3);

            ggml_tensor * k = store(type_k, true);
            ggml_tensor * v = store(type_v, false);

            const float scale   = (has("sharp") ? 15.0f : 3.0f)/sqrtf(head);
            const float softcap = has("softcap") ? 5.0f : 0.0f;

            out = has("rows") ? ggml_flash_attn_ext_rows(ctx, q, k, v, t_mask, t_rows, scale, 0.0f, softcap) :
                                ggml_flash_attn_ext     (ctx, q, k, v, t_mask,         scale, 0.0f, softcap);
            ggml_flash_attn_ext_add_sinks(out, has("sinks") ? uniform(ctx, GGML_TYPE_F32, {n_head}, 0.0f, has("alike") ? 10.0f : 5.0f) : nullptr);
            ggml_prec_set_acc(out, GGML_PREC_F32);
            ggml_fattn_set_long_tail(out, true);

            out = transform(out);
            if (has("gate")) {
                out = ggml_reshape_2d(ctx, out, head*n_head, n_tokens);
                out = ggml_mul(ctx, out, ggml_sigmoid(ctx, ggml_cont_2d(ctx, half(1), head*n_head, n_tokens)));
            }
            if (layer == 0) {
                check(out);
            }
            if (has("first")) { // by itself, since the results of short sequences are far larger
                check(ggml_cont(ctx, ggml_view_1d(ctx, out, head*n_head, 0)));
            }
            if (has("alike")) { // the new rows, which would be lost in so large a cache
                for (ggml_tensor * view : {k, v}) {
                    check(ggml_get_rows(ctx, view->view_src, exact(ctx, GGML_TYPE_I32, {n_tokens}, new_rows)));
                }
            }
        }
        return out;
    }
};

static void add_step_attention_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (int64_t length : {0, 45, 1500}) {
        const ggml_type F16 = GGML_TYPE_F16;

        cases.emplace_back(new test_step_attention("plain",                  F16, F16,  64,  9, 3, length));
        cases.emplace_back(new test_step_attention("neox yarn sinks window", F16, F16,  64, 24, 2, length));
        cases.emplace_back(new test_step_attention("neox norm rows",         F16, F16, 128,  8, 2, length));
        cases.emplace_back(new test_step_attention("nope softcap",           F16, F16, 128,  5, 1, length));
        cases.emplace_back(new test_step_attention("neox norm scale",        F16, F16, 256,  4, 2, length));
        cases.emplace_back(new test_step_attention("mrope norm gate rows",   F16, F16, 256,  8, 1, length));
        cases.emplace_back(new test_step_attention("neox norm",              F16, F16, 512, 16, 2, length));
        cases.emplace_back(new test_step_attention("neox norm",              F16, F16, 128,  8, 2, length, 3));
        cases.emplace_back(new test_step_attention("mrope norm gate rows",   F16, F16, 256,  8, 2, length, 5));
        cases.emplace_back(new test_step_attention("neox norm",              F16, F16, 128,  8, 2, length, 1, 3));
        cases.emplace_back(new test_step_attention("neox yarn sinks window", F16, F16,  64, 24, 2, length, 1, 4));
        cases.emplace_back(new test_step_attention("mrope norm gate",        F16, F16, 256,  8, 2, length, 1, 2));
        cases.emplace_back(new test_step_attention("neox norm",              F16, F16, 128,  8, 2, length, 2, 2));
        cases.emplace_back(new test_step_attention("neox norm rows",         F16, F16, 128, 32, 8, length, 1, 4));
        cases.emplace_back(new test_step_attention("mrope norm gate rows",   F16, F16, 256,  8, 2, length, 2, 3));
        cases.emplace_back(new test_step_attention("neox norm softcap",      F16, F16, 512, 16, 2, length, 1, 2));
        cases.emplace_back(new test_step_attention("plain",       GGML_TYPE_Q8_0, F16, 128,  8, 2, length));
        cases.emplace_back(new test_step_attention("hadamard",    F16, GGML_TYPE_Q8_0, 128,  8, 2, length));

        for (ggml_type type : {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
            cases.emplace_back(new test_step_attention("hadamard",                type, type,  64, 9, 3, length));
            cases.emplace_back(new test_step_attention("neox norm hadamard rows", type, type, 128, 8, 2, length, 2));
            cases.emplace_back(new test_step_attention("neox norm hadamard",      type, type, 128, 8, 2, length, 1, 3));
            cases.emplace_back(new test_step_attention("neox norm",               type, type, 256, 4, 1, length));
            cases.emplace_back(new test_step_attention("mrope hadamard gate",     type, type, 256, 4, 1, length));
            cases.emplace_back(new test_step_attention("hadamard gate rows",      type, type, 256, 4, 1, length, 2, 2));
            cases.emplace_back(new test_step_attention("neox norm hadamard",      type, type, 512, 8, 1, length));
        }
    }
    cases.emplace_back(new test_step_attention("neox rows", GGML_TYPE_F16, GGML_TYPE_F16, 64, 4, 2, 700, 35));

    // more blocks than a card runs at once, so they are narrow
    cases.emplace_back(new test_step_attention("neox yarn sinks window", GGML_TYPE_F16, GGML_TYPE_F16,  64, 36, 4, 300, 67));
    cases.emplace_back(new test_step_attention("neox norm",              GGML_TYPE_F16, GGML_TYPE_F16, 128, 44, 4, 500, 43));
    cases.emplace_back(new test_step_attention("mrope norm gate rows",   GGML_TYPE_F16, GGML_TYPE_F16, 256, 24, 2, 250, 43));
    // and with heads for which they stay wide
    cases.emplace_back(new test_step_attention("neox norm softcap",      GGML_TYPE_F16, GGML_TYPE_F16, 512, 32, 1, 250, 43));

    // a few more sequences than half the blocks that run at once, so a block takes parts of two
    cases.emplace_back(new test_step_attention("alike neox norm",            GGML_TYPE_F16,  GGML_TYPE_F16,  128, 64, 1, 1500, 19));
    cases.emplace_back(new test_step_attention("alike neox norm rows",       GGML_TYPE_F16,  GGML_TYPE_F16,  128, 61, 1, 1500, 37));
    cases.emplace_back(new test_step_attention("alike neox sinks window",    GGML_TYPE_F16,  GGML_TYPE_F16,   64, 64, 1, 2900, 27));
    cases.emplace_back(new test_step_attention("alike mrope norm gate rows", GGML_TYPE_F16,  GGML_TYPE_F16,  256, 32, 1, 1300, 19));
    cases.emplace_back(new test_step_attention("alike neox hadamard",        GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 128, 64, 1, 1500, 27));
    // and one takes several short ones whole
    cases.emplace_back(new test_step_attention("first neox norm",            GGML_TYPE_F16,  GGML_TYPE_F16,  128, 128, 1, 9000, 13));

    cases.emplace_back(new test_step_attention("neox norm", GGML_TYPE_F16, GGML_TYPE_F16, 128, 8, 2, 9000, 1, 4));

    // long enough for a warp to take several tiles
    cases.emplace_back(new test_step_attention("neox hadamard rows", GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 128, 32, 8, 9000));
    cases.emplace_back(new test_step_attention("hadamard window",    GGML_TYPE_Q4_0, GGML_TYPE_Q4_0,  64, 32, 8, 18000));
    cases.emplace_back(new test_step_attention("neox",               GGML_TYPE_Q8_0, GGML_TYPE_F16,  128, 32, 8, 9000));
}

struct test_step_experts : public test_step {
    const std::string pattern;
    const ggml_type   type;
    const int64_t     n_embd;
    const int64_t     n_ff;
    const int64_t     n_experts;
    const int64_t     n_used;
    const int64_t     n_tokens;

    test_step_experts(std::string pattern, ggml_type type, int64_t n_embd, int64_t n_ff, int64_t n_experts, int64_t n_used, int64_t n_tokens)
        : pattern(pattern), type(type), n_embd(n_embd), n_ff(n_ff), n_experts(n_experts), n_used(n_used), n_tokens(n_tokens) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_EXPERTS"; }

    std::string vars() override { return VARS_TO_STR7(pattern, type, n_embd, n_ff, n_experts, n_used, n_tokens); }

    double max_nmse_err() override { return 2e-3; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const bool biases  = pattern == "biases";  // as in gpt-oss
        const bool halves  = pattern == "halves";  // as in Gemma 4
        const bool squares = pattern == "squares"; // as in Nemotron
        const bool scales  = pattern == "scales";  // as in NVFP4 files

        const bool sigmoid = pattern == "sigmoid" || pattern == "sigmoid-bias"; // the second as in GLM

        begin_as_step(ctx, n_tokens);

        ggml_tensor * x      = norm(ctx, uniform(ctx, GGML_TYPE_F32, {n_embd, n_tokens}));
        ggml_tensor * logits = product(ctx, GGML_TYPE_F32, x, n_experts);
        ggml_tensor * scores = biases ? bias(ctx, logits) : sigmoid ? ggml_sigmoid(ctx, logits) :
                               pattern == "other router" ? ggml_sqrt(ctx, ggml_softplus(ctx, logits)) : ggml_soft_max(ctx, logits);
        ggml_tensor * ids    = ggml_argsort_top_k(ctx, pattern == "sigmoid-bias" ? bias(ctx, scores) : scores, n_used);

        const auto chosen = [&](ggml_tensor * t) { return ggml_get_rows(ctx, t, ids); };

        ggml_tensor * weights = ggml_reshape_2d(ctx, chosen(ggml_reshape_3d(ctx, scores, 1, n_experts, n_tokens)), n_used, n_tokens);
        if (biases) {
            weights = ggml_soft_max(ctx, weights);
        } else if (pattern == "unnormed" || pattern == "sigmoid") {
            weights = ggml_scale(ctx, weights, 2.5f);
        } else {
            weights = ggml_div(ctx, weights, ggml_clamp(ctx, ggml_sum_rows(ctx, weights), 6.103515625e-5f, INFINITY));
        }
        weights = expand(ggml_reshape_3d(ctx, weights, 1, n_used, n_tokens));

        const auto each_scaled = [&](ggml_tensor * t) {
            return ggml_mul(ctx, t, chosen(ggml_repeat_4d(ctx, uniform(ctx, GGML_TYPE_F32, {1, n_experts}, 0.5f, 2.0f), 1, n_experts, n_tokens, 1)));
        };
        const auto experts = [&](ggml_tensor * input, int64_t nrows) {
            ggml_tensor * t = ggml_mul_mat_id(ctx, matrix(ctx, type, {input->ne[0], nrows, n_experts}), input, ids);
            return biases ? ggml_add_id(ctx, t, uniform(ctx, GGML_TYPE_F32, {nrows, n_experts}), ids) : scales ? each_scaled(t) : t;
        };

        ggml_tensor * input = ggml_reshape_3d(ctx, x, n_embd, 1, n_tokens);
        ggml_tensor * rows;
        if (halves) {
            ggml_tensor * both = experts(input, 2*n_ff);

            const auto half = [&](int i) { return ggml_view_3d(ctx, both, n_ff, n_used, n_tokens, both->nb[1], both->nb[2], i*n_ff*sizeof(float)); };

            rows = each_scaled(experts(glu(ctx, GGML_GLU_OP_GEGLU, half(0), half(1)), n_embd));
        } else if (pattern == "rescaled") { // as in Mistral Small 4
            ggml_tensor * factors = uniform(ctx, GGML_TYPE_F32, {1, n_used, n_tokens}, 1.0f, 9.0f);
            ggml_tensor * active  = glu(ctx, GGML_GLU_OP_SWIGLU, experts(input, n_ff), experts(input, n_ff));

            rows = ggml_mul(ctx, experts(ggml_div(ctx, active, factors), n_embd), factors);
        } else if (squares) {
            rows = experts(ggml_sqr(ctx, ggml_relu(ctx, experts(input, n_ff))), n_embd);
        } else {
            rows = experts(glu(ctx, biases ? GGML_GLU_OP_SWIGLU_OAI : GGML_GLU_OP_SWIGLU, experts(input, n_ff), experts(input, n_ff)), n_embd);
        }
        rows = ggml_mul(ctx, rows, weights);

        const auto row = [&](int64_t i) { return ggml_view_2d(ctx, rows, n_embd, n_tokens, rows->nb[2], i*rows->nb[1]); };

        ggml_tensor * out = row(0);
        for (int64_t i = 1; i < n_used; ++i) {
            out = expand(ggml_add(ctx, out, row(i)));
        }

        if (pattern == "shared") {
            ggml_tensor * shared = glu(ctx, GGML_GLU_OP_SWIGLU, product(ctx, GGML_TYPE_Q8_0, x, n_ff), product(ctx, GGML_TYPE_Q8_0, x, n_ff));
            out = ggml_add(ctx, out, ggml_mul(ctx, product(ctx, GGML_TYPE_Q8_0, shared, n_embd), ggml_sigmoid(ctx, product(ctx, GGML_TYPE_F32, x, 1))));
        }
        return ggml_add(ctx, out, uniform(ctx, GGML_TYPE_F32, {n_embd, n_tokens}, -0.02f, 0.02f));
    }
};

static void add_step_experts_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (int64_t n_tokens : {1, 3}) {
        cases.emplace_back(new test_step_experts("normed",       GGML_TYPE_Q4_K,    768,  768,  37,  8, n_tokens));
        cases.emplace_back(new test_step_experts("unnormed",     GGML_TYPE_IQ4_XS,  512,  256,   9,  3, n_tokens));
        cases.emplace_back(new test_step_experts("biases",       GGML_TYPE_MXFP4,   960, 2880,   7,  4, n_tokens));
        cases.emplace_back(new test_step_experts("halves",       GGML_TYPE_Q4_0,    576,  704,  21,  8, n_tokens));
        cases.emplace_back(new test_step_experts("normed",       GGML_TYPE_Q8_0,    192,  192,  40, 10, n_tokens));
        cases.emplace_back(new test_step_experts("other router", GGML_TYPE_Q8_0,    192,  192,  41,  5, n_tokens));
        cases.emplace_back(new test_step_experts("rescaled",     GGML_TYPE_Q4_0,    192,  320,  11,  3, n_tokens));
        cases.emplace_back(new test_step_experts("squares",      GGML_TYPE_Q5_0,    448, 1856,  13,  6, n_tokens));
        cases.emplace_back(new test_step_experts("scales",       GGML_TYPE_NVFP4,   320,  192,  19,  4, n_tokens));
        cases.emplace_back(new test_step_experts("biases",       GGML_TYPE_BF16,    320, 2880,  25,  4, n_tokens));
        cases.emplace_back(new test_step_experts("halves",       GGML_TYPE_F16,     576,  704,  49,  8, n_tokens));
        cases.emplace_back(new test_step_experts("squares",      GGML_TYPE_BF16,    448, 1856,  37,  6, n_tokens));
        cases.emplace_back(new test_step_experts("sigmoid",      GGML_TYPE_Q8_0,    192,  192,  40,  5, n_tokens));
        cases.emplace_back(new test_step_experts("sigmoid-bias", GGML_TYPE_Q8_0,    192,  192, 290,  8, n_tokens));
    }
    for (int64_t n_tokens : {1, 2, 4, 7, 15, 23, 28}) {
        cases.emplace_back(new test_step_experts("shared", GGML_TYPE_Q4_0, 512, 256, 259, 8, n_tokens));
        cases.emplace_back(new test_step_experts("shared", GGML_TYPE_BF16, 320, 192, 283, 5, n_tokens));
    }
    cases.emplace_back(new test_step_experts("normed",       GGML_TYPE_Q8_0,    192, 192, 281, 10, 27));
    cases.emplace_back(new test_step_experts("normed",       GGML_TYPE_Q8_0,   2560,  64, 211, 4, 19));
    cases.emplace_back(new test_step_experts("normed",       GGML_TYPE_Q6_K,    256, 768, 300, 2, 1));
    cases.emplace_back(new test_step_experts("shared",       GGML_TYPE_Q5_K,    512, 256, 130, 8, 2));
    cases.emplace_back(new test_step_experts("shared",       GGML_TYPE_IQ3_XXS, 512, 256,   9, 3, 1));
    cases.emplace_back(new test_step_experts("sigmoid-bias", GGML_TYPE_Q4_K,    512, 256,  67, 4, 6));
}

struct test_step_norms : public test_step {
    const std::string pattern;
    const int64_t     ncols;
    const int64_t     n_tokens;

    test_step_norms(std::string pattern, int64_t ncols, int64_t n_tokens) : pattern(pattern), ncols(ncols), n_tokens(n_tokens) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_NORMS"; }

    std::string vars() override { return VARS_TO_STR3(pattern, ncols, n_tokens); }

    double max_nmse_err() override { return 1e-7; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const auto rows = [&] { return uniform(ctx, GGML_TYPE_F32, {ncols, n_tokens}, -3.0f, 3.0f); };

        ggml_tensor * x = pattern == "two" ? ggml_add(ctx, norm(ctx, rows()), norm(ctx, rows())) : rows();

        x = ggml_add(ctx, norm(ctx, x), rows());
        return pattern == "last" ? norm(ctx, x) : ggml_mul(ctx, x, uniform(ctx, GGML_TYPE_F32, {1}, 2.0f, 3.0f));
    }
};

static void add_step_norms_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (const char * pattern : {"one", "two", "last"}) {
        cases.emplace_back(new test_step_norms(pattern, 2816, 1));
        cases.emplace_back(new test_step_norms(pattern, 5377, 3));
    }
}

#include "test-backend-ops-drafts.h"

static void add_step_test_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    add_step_latent_cases(cases);
    add_step_mamba_cases(cases);
    add_step_rows_cases(cases);
    add_step_products_cases(cases);
    add_step_attention_cases(cases);
    add_step_experts_cases(cases);
    add_step_norms_cases(cases);
    add_draft_test_cases(cases);
}
