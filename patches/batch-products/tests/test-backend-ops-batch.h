// Cases for test-backend-ops.cpp: products of many tokens, with the nodes between them.

#include <numeric>

struct test_batch : public test_step_sized {
    using test_step_sized::test_step_sized;

    ggml_tensor * floats(ggml_context * ctx, int64_t width, float size = 1.0f) {
        return uniform(ctx, GGML_TYPE_F32, { width, n_tokens }, -size, size);
    }
};

struct test_batch_products : public test_batch {
    using test_batch::test_batch;

    std::string op_desc(ggml_tensor *) override { return "BATCH_PRODUCTS"; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        if (pattern == "beyond half") {
            return product(ctx, type, floats(ctx, ncols, 2e6f), nrows);
        }
        if (pattern == "strided") {
            ggml_tensor * x = uniform(ctx, GGML_TYPE_F32, { ncols, 3, n_tokens });
            return bias(ctx, product(ctx, type, ggml_permute(ctx, x, 0, 2, 1, 3), nrows));
        }
        if (pattern == "changed input") {
            ggml_tensor * x = ggml_sqr(ctx, floats(ctx, ncols));
            check(product(ctx, type, x, nrows));
            expand(ggml_scale_inplace(ctx, x, -3.0f));
            return product(ctx, type, x, nrows);
        }

        // the norm must tame this before anything is rounded to a narrow type
        ggml_tensor * x = norm(ctx, floats(ctx, ncols, 1e8f));

        if (pattern == "qkv" || pattern == "shared norm") {
            const ggml_type other = ncols % 256 ? GGML_TYPE_Q5_0 : GGML_TYPE_Q6_K;
            check(ggml_sqr(ctx, bias(ctx, product(ctx, type, x, nrows))));
            check(product(ctx, pattern == "qkv" ? other : GGML_TYPE_F32, x, 36));
            for (const int64_t rows : { 4, 132, 260, 20 }) {
                check(product(ctx, type, x, rows));
            }
            return ggml_sqr(ctx, results.back());
        }
        if (pattern == "halves") {
            ggml_tensor * both = bias(ctx, product(ctx, type, x, 2 * nrows));
            return ggml_sqr(ctx, ggml_swiglu_swapped(ctx, both));
        }

        GGML_ASSERT(pattern == "layers");
        ggml_tensor * residual = floats(ctx, ncols);
        for (const ggml_glu_op op : { GGML_GLU_OP_SWIGLU, GGML_GLU_OP_GEGLU }) {
            ggml_tensor * gate = product(ctx, type, x, nrows);
            ggml_tensor * up   = bias(ctx, product(ctx, type, x, nrows));

            residual = check(ggml_add(ctx, product(ctx, type, glu(ctx, op, gate, up), ncols), residual));
            x        = norm(ctx, residual);
        }
        return product(ctx, type, x, 100);
    }
};

struct test_batch_experts : public test_batch {
    const int64_t n_experts;
    const int64_t n_used;

    test_batch_experts(std::string pattern, ggml_type type, int64_t ncols, int64_t nrows, int64_t n_tokens,
                       int64_t n_experts, int64_t n_used) :
        test_batch(pattern, type, ncols, nrows, n_tokens), n_experts(n_experts), n_used(n_used) {}

    std::string op_desc(ggml_tensor *) override { return "BATCH_EXPERTS"; }

    std::string vars() override { return VARS_TO_STR7(pattern, type, ncols, nrows, n_tokens, n_experts, n_used); }

    // Two tokens in three choose the last expert, so that it needs several groups while others have none.
    ggml_tensor * choices(ggml_context * ctx) {
        std::mt19937         random(3);
        std::vector<int32_t> all;
        for (int64_t token = 0; token < n_tokens; ++token) {
            std::vector<int32_t> order(n_experts);
            std::iota(order.rbegin(), order.rend(), 0);
            std::shuffle(order.begin() + (token % 3 > 0), order.end(), random);
            all.insert(all.end(), order.begin(), order.end());
        }
        ggml_tensor * sorted = exact(ctx, GGML_TYPE_I32, { n_experts, n_tokens }, all);
        return ggml_view_2d(ctx, sorted, n_used, n_tokens, sorted->nb[1], 0);
    }

    ggml_tensor * build_step(ggml_context * ctx) override {
        ggml_tensor * ids = choices(ctx);
        ggml_tensor * x   = ggml_reshape_3d(ctx, floats(ctx, ncols, 3.0f), ncols, 1, n_tokens);

        const auto experts = [&](ggml_tensor * input, const int64_t rows) {
            ggml_tensor * y = ggml_mul_mat_id(ctx, matrix(ctx, type, { input->ne[0], rows, n_experts }), input, ids);
            return pattern == "biased" ? ggml_add_id(ctx, y, uniform(ctx, GGML_TYPE_F32, { rows, n_experts }), ids) : y;
        };

        if (pattern == "merged") {
            ggml_tensor * both = experts(x, 2 * nrows);

            const auto half = [&](const int i) {
                return ggml_view_3d(ctx, both, nrows, n_used, n_tokens, both->nb[1], both->nb[2],
                                    i * nrows * sizeof(float));
            };
            x = ggml_swiglu_split(ctx, half(0), half(1));
        } else {
            x = glu(ctx, pattern == "biased" ? GGML_GLU_OP_SWIGLU_OAI : GGML_GLU_OP_SWIGLU, experts(x, nrows),
                    experts(x, nrows));
        }
        return ggml_scale(ctx, experts(x, 132), 0.5f);
    }
};

static void add_batch_test_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (const ggml_type type :
         { GGML_TYPE_Q4_0, GGML_TYPE_Q5_0, GGML_TYPE_Q8_0, GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, GGML_TYPE_Q4_K,
           GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS, GGML_TYPE_MXFP4 }) {
        const int64_t odd = ggml_blck_size(type) == 32 ? 832 : 768;

        // one for each size of a group, and one for several groups
        for (const int64_t n_tokens : { 5, 13, 31, 43, 61, 83, 251 }) {
            cases.emplace_back(new test_batch_products("qkv", type, odd, 300, n_tokens));
        }
        cases.emplace_back(new test_batch_products("layers", type, odd, odd - 512, 11));
        cases.emplace_back(new test_batch_products("beyond half", type, odd, 68, 19));
        cases.emplace_back(new test_batch_experts("plain", type, odd - 512, odd - 512, 23, 7, 3));
    }
    for (const int64_t n_tokens : { 7, 29, 131 }) {
        for (const char * pattern : { "strided", "changed input", "shared norm", "halves" }) {
            cases.emplace_back(new test_batch_products(pattern, GGML_TYPE_Q4_K, 1280, 268, n_tokens));
        }

        // enough work for every worker to go round its rings
        cases.emplace_back(new test_batch_products("beyond half", GGML_TYPE_Q4_0, 4672, 9004, n_tokens));
        cases.emplace_back(new test_batch_experts("merged", GGML_TYPE_Q4_K, 256, 256, n_tokens, 33, 6));
        cases.emplace_back(new test_batch_experts("biased", GGML_TYPE_MXFP4, 320, 320, 3 * n_tokens, 5, 4));
        cases.emplace_back(new test_batch_experts("plain", GGML_TYPE_Q8_0, 64, 64, n_tokens, 512, 10));
    }
}
