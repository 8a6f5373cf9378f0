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
        if (pattern == "in a row") {
            // all but the last share a launch for their parts
            check(bias(ctx, product(ctx, type, x, 1028)));
            ggml_tensor * first = expand(product(ctx, type, x, nrows));
            return ggml_add(ctx, first, product(ctx, type, x, nrows));
        }
        if (pattern == "router") {
            check(bias(ctx, product(ctx, GGML_TYPE_F32, x, 33)));
            return product(ctx, GGML_TYPE_F32, x, 6);
        }
        if (pattern == "merged") {
            ggml_tensor * both = bias(ctx, product(ctx, type, x, 2 * nrows));
            return product(ctx, type, ggml_swiglu_swapped(ctx, both), 36);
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
            if (pattern == "skipping" && token % 4 < n_used) {
                order[token % 4] = -1;
            }
            all.insert(all.end(), order.begin(), order.end());
        }
        ggml_tensor * sorted = exact(ctx, GGML_TYPE_I32, { n_experts, n_tokens }, all);
        if (pattern == "skipping") {
            // computed, since the harness leaves out a case whose given ids have a -1
            sorted = ggml_cast(
                ctx, exact(ctx, GGML_TYPE_F32, { n_experts, n_tokens }, std::vector<float>(all.begin(), all.end())),
                GGML_TYPE_I32);
            fills.push_back([=] { ggml_backend_tensor_memset(sorted, 0, 0, ggml_nbytes(sorted)); });
        }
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
        if (pattern == "plain") {
            return ggml_scale(ctx, experts(x, 132), 0.5f);
        }

        const int64_t width = 1088;

        x = expand(ggml_mul(ctx, experts(x, width), uniform(ctx, GGML_TYPE_F32, { 1, n_used, n_tokens })));

        ggml_tensor * sum = nullptr;
        for (int64_t i = 0; i < n_used; ++i) {
            ggml_tensor * choice = ggml_view_2d(ctx, x, width, n_tokens, x->nb[2], i * x->nb[1]);
            sum                  = sum ? ggml_add(ctx, sum, choice) : choice;
        }
        if (pattern == "merged") {
            ggml_tensor * input = floats(ctx, ncols);
            ggml_tensor * gate  = ggml_sigmoid(ctx, product(ctx, GGML_TYPE_F32, input, 1));
            sum                 = ggml_add(ctx, sum, ggml_mul(ctx, product(ctx, type, input, width), gate));
        }
        sum = check(ggml_add(ctx, sum, floats(ctx, width, 0.3f)));
        return product(ctx, GGML_TYPE_Q8_0, norm(ctx, sum), 36);
    }
};

// Q is normed and rotated, and K only rotated. A gate lies between the heads of Q, if they are partly rotated.
struct test_batch_heads : public test_step {
    const int     mode;
    const int64_t head_size;
    const int64_t n_dims;
    const int64_t n_tokens;

    test_batch_heads(int mode, int64_t head_size, int64_t n_dims, int64_t n_tokens) :
        mode(mode), head_size(head_size), n_dims(n_dims), n_tokens(n_tokens) {}

    std::string op_desc(ggml_tensor *) override { return "BATCH_HEADS"; }

    std::string vars() override { return VARS_TO_STR4(mode, head_size, n_dims, n_tokens); }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const int64_t n_heads = 19;
        const bool    gated   = n_dims < head_size;

        std::vector<int32_t> positions(n_tokens * (mode & GGML_ROPE_TYPE_MROPE ? 4 : 1));
        std::iota(positions.begin(), positions.end(), 300);
        ggml_tensor * pos = exact(ctx, GGML_TYPE_I32, { int64_t(positions.size()) }, positions);

        const auto rope = [&](ggml_tensor * t) {
            int sections[4] = { int(n_dims / 4 - 3), int(n_dims / 8 + 2), int(n_dims / 8 + 1), 0 };
            return mode & GGML_ROPE_TYPE_MROPE ?
                       ggml_rope_multi(ctx, t, pos, nullptr, n_dims, sections, mode, 0, 1e4f, 1.0f, 0.0f, 1.0f, 0, 0) :
                       ggml_rope_ext(ctx, t, pos, uniform(ctx, GGML_TYPE_F32, { n_dims / 2 }, 0.9f, 1.1f), n_dims, mode,
                                     4096, 1e4f, 0.25f, 1.0f, 1.0f, 32.0f, 1.0f);
        };

        ggml_tensor * x = norm(ctx, uniform(ctx, GGML_TYPE_F32, { 768, n_tokens }));
        ggml_tensor * q = product(ctx, GGML_TYPE_Q4_0, x, (1 + gated) * n_heads * head_size);
        ggml_tensor * k = bias(ctx, product(ctx, GGML_TYPE_Q4_0, x, 3 * head_size));

        const auto half = [&](const int i) {
            return ggml_view_3d(ctx, q, head_size, n_heads, n_tokens, q->nb[1] / n_heads, q->nb[1],
                                i * head_size * sizeof(float));
        };
        ggml_tensor * out =
            check(rope(norm(ctx, gated ? half(0) : ggml_reshape_3d(ctx, q, head_size, n_heads, n_tokens))));
        check(rope(ggml_reshape_3d(ctx, k, head_size, 3, n_tokens)));

        out = ggml_reshape_2d(ctx, out, n_heads * head_size, n_tokens);
        if (gated) {
            out = ggml_mul(ctx, out, ggml_sigmoid(ctx, ggml_cont_2d(ctx, half(1), n_heads * head_size, n_tokens)));
        }
        return product(ctx, GGML_TYPE_Q4_0, out, 36);
    }
};

struct test_batch_attention : public test_step {
    const std::string mask;
    const ggml_type   type;
    const int64_t     head_size;
    const int64_t     sharing;
    const int64_t     n_tokens;
    const int64_t     n_keys;
    const int64_t     n_seqs;

    test_batch_attention(std::string mask, ggml_type type, int64_t head_size, int64_t sharing, int64_t n_tokens,
                         int64_t n_keys, int64_t n_seqs) :
        mask(mask), type(type), head_size(head_size), sharing(sharing), n_tokens(n_tokens), n_keys(n_keys),
        n_seqs(n_seqs) {}

    std::string op_desc(ggml_tensor *) override { return "BATCH_ATTENTION"; }

    std::string vars() override { return VARS_TO_STR7(mask, type, head_size, sharing, n_tokens, n_keys, n_seqs); }

    // A shared cache has a sequence's keys in long runs, then scattered, and then none.
    int32_t row_of(const int64_t seq, const int64_t key) const {
        return key >= n_keys - 150 ? -1 : key < 300 ? key + 5 + 37 * seq : (key * 7 + seq) % (n_keys + 64);
    }

    // The cache ends in keys that nothing sees.
    float bias_of(const int64_t seq, const int64_t token, const int64_t key) const {
        const int64_t age = n_keys - 150 - 70 * seq - n_tokens + token - key;

        const bool sees = mask == "window" ? age < 100 : mask == "streams" ? key / 90 % 3 == token % 3 : true;
        return age < 0 || (!sees && age > 0) ? -INFINITY : mask == "capped" ? -0.01f * (age % 300) : 0.0f;
    }

    ggml_tensor * build_step(ggml_context * ctx) override {
        std::vector<ggml_fp16_t> biases;
        for (int64_t i = 0; i < n_keys * n_tokens * n_seqs; ++i) {
            biases.push_back(ggml_fp32_to_fp16(bias_of(i / n_keys / n_tokens, i / n_keys % n_tokens, i % n_keys)));
        }
        ggml_tensor * m = exact(ctx, GGML_TYPE_F16, { n_keys, n_tokens, 1, n_seqs }, biases);

        const bool           shared = mask == "shared";
        std::vector<int32_t> rows;
        for (int64_t i = 0; i < n_keys * n_seqs; ++i) {
            rows.push_back(row_of(i / n_keys, i % n_keys));
        }

        const auto heads = [&](const ggml_type t, const int64_t count, const int64_t used, const int64_t room,
                               const int64_t seqs) {
            ggml_tensor * all = uniform(ctx, t, { head_size, count, room, seqs });
            return ggml_view_4d(ctx, all, head_size, used, count, seqs, all->nb[2], all->nb[1], all->nb[3], 0);
        };
        const auto cache = [&] { return heads(type, 2, n_keys + 64 * shared, n_keys + 64, shared ? 1 : n_seqs); };

        // The layers share the mask. The second has scores that are far apart.
        ggml_tensor * out = nullptr;
        for (const float size : { 2.0f, 16.0f }) {
            const float   scale = size / sqrtf(head_size);
            ggml_tensor * q     = heads(GGML_TYPE_F32, 2 * sharing, n_tokens, n_tokens, n_seqs);

            out = shared ?
                      ggml_flash_attn_ext_rows(ctx, q, cache(), cache(), m,
                                               exact(ctx, GGML_TYPE_I32, { n_keys, n_seqs }, rows), scale, 0.0f, 0.0f) :
                      ggml_flash_attn_ext(ctx, q, cache(), cache(), m, scale, 0.0f, mask == "capped" ? 5.0f : 0.0f);
            if (mask == "window" || mask == "capped") {
                ggml_flash_attn_ext_add_sinks(out, uniform(ctx, GGML_TYPE_F32, { 2 * sharing }, 2.0f, 9.0f));
            }
            if (results.empty()) {
                check(out);
            }
        }
        return out;
    }
};

struct test_batch_delta_net : public test_step {
    const int64_t key_heads;
    const int64_t value_heads;
    const int64_t n_tokens;
    const int64_t n_seqs;
    const int64_t n_states;
    const float   decay;  // the most, as a logarithm

    test_batch_delta_net(int64_t key_heads, int64_t value_heads, int64_t n_tokens, int64_t n_seqs, int64_t n_states,
                         float decay) :
        key_heads(key_heads), value_heads(value_heads), n_tokens(n_tokens), n_seqs(n_seqs), n_states(n_states),
        decay(decay) {}

    std::string op_desc(ggml_tensor *) override { return "BATCH_DELTA_NET"; }

    std::string vars() override { return VARS_TO_STR6(key_heads, value_heads, n_tokens, n_seqs, n_states, decay); }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const int64_t size     = 128;
        const int64_t channels = (2 * key_heads + value_heads) * size;
        const int64_t state    = size * size * value_heads;
        const size_t  f        = sizeof(float);

        const auto floats = [&](std::vector<int64_t> ne) { return uniform(ctx, GGML_TYPE_F32, ne); };

        ggml_tensor * x   = norm(ctx, floats({ 256, n_tokens * n_seqs }));
        ggml_tensor * qkv = ggml_reshape_3d(ctx, product(ctx, GGML_TYPE_Q8_0, x, channels), channels, n_tokens, n_seqs);
        ggml_tensor * joined = ggml_concat(ctx, floats({ 3, channels, n_seqs }), ggml_transpose(ctx, qkv), 0);
        check(ggml_cont(ctx, ggml_view_4d(ctx, joined, 3, n_states, channels, n_seqs, f, joined->nb[1], joined->nb[2],
                                          (n_tokens + 1 - n_states) * f)));

        ggml_tensor * mixed = ggml_silu(ctx, ggml_ssm_conv(ctx, joined, floats({ 4, channels })));

        const auto heads = [&](ggml_tensor * t, const int64_t first, const int64_t count, const int64_t width) {
            return ggml_view_4d(ctx, t, size, count, n_tokens, n_seqs, size * f, width * f, n_tokens * width * f,
                                first * size * f);
        };
        const auto unit = [&](const int64_t first) {
            return ggml_scale(ctx, ggml_rms_norm(ctx, heads(mixed, first, key_heads, channels), 1e-6f / size),
                              1.0f / sqrtf(size));
        };
        const auto gates = [&](const float min, const float max) {
            return uniform(ctx, GGML_TYPE_F32, { 1, value_heads, n_tokens, n_seqs }, min, max);
        };

        ggml_tensor * net = ggml_gated_delta_net(
            ctx, unit(0), unit(key_heads), heads(mixed, 2 * key_heads, value_heads, channels), gates(-decay, 0.0f),
            gates(0.0f, 1.0f), floats({ size, size, value_heads, n_seqs }), n_states);

        ggml_tensor * cache = floats({ state, n_seqs + 1, n_states });
        results.push_back(expand(
            ggml_cpy(ctx,
                     ggml_view_3d(ctx, net, state, n_seqs, n_states, state * f, n_seqs * state * f,
                                  size * value_heads * n_tokens * n_seqs * f),
                     ggml_view_3d(ctx, cache, state, n_seqs, n_states, cache->nb[1], cache->nb[2], cache->nb[1]))));

        const int64_t width = size * value_heads;
        ggml_tensor * gate  = heads(product(ctx, GGML_TYPE_Q8_0, x, width), 0, value_heads, width);
        if (n_seqs == 2) {
            expand(gate);  // known before the norm
        }
        ggml_tensor * out = ggml_mul(ctx, norm(ctx, heads(net, 0, value_heads, width)), ggml_silu(ctx, gate));
        return ggml_sqr(ctx, product(ctx, GGML_TYPE_Q8_0, ggml_reshape_2d(ctx, out, width, n_tokens * n_seqs), 100));
    }
};

static void add_batch_prompt_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (const int64_t head_size : { 64, 128, 256 }) {
        for (const int mode : { GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_IMROPE }) {
            cases.emplace_back(new test_batch_heads(mode, head_size, head_size, 13));
            cases.emplace_back(new test_batch_heads(mode, head_size, 32, mode == GGML_ROPE_TYPE_NEOX ? 259 : 21));
        }
        for (const char * mask : { "causal", "window", "streams", "capped", "shared" }) {
            cases.emplace_back(new test_batch_attention(mask, GGML_TYPE_F16, head_size, 6, 67, 1280, 1));
            cases.emplace_back(new test_batch_attention(mask, GGML_TYPE_F16, head_size, 1, 141, 512, 2));
        }
        cases.emplace_back(new test_batch_attention("causal", GGML_TYPE_F16, head_size, 16, 301, 768, 1));
        cases.emplace_back(new test_batch_attention("shared", GGML_TYPE_F16, head_size, 16, 140, 1280, 3));
        cases.emplace_back(new test_batch_attention("shared", GGML_TYPE_Q8_0, head_size, 4, 71, 512, 2));
        cases.emplace_back(new test_batch_attention("causal", GGML_TYPE_Q8_0, head_size, 4, 71, 512, 1));
        cases.emplace_back(new test_batch_attention("window", GGML_TYPE_Q8_0, head_size, 3, 65, 512, 2));
    }
    for (const float decay : { 0.01f, 0.3f, 20.0f }) {
        cases.emplace_back(new test_batch_delta_net(2, 6, 211, 1, 1, decay));
        cases.emplace_back(new test_batch_delta_net(3, 3, 128, 2, 1, decay));
        cases.emplace_back(new test_batch_delta_net(1, 2, 17, 3, 1, decay));
        cases.emplace_back(new test_batch_delta_net(2, 4, 131, 2, 4, decay));
        cases.emplace_back(new test_batch_delta_net(2, 4, 66, 1, 2, decay));
    }
}

static void add_batch_test_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    // otherwise upstream's kernels may get a case
    const bool forced = getenv("GGML_CUDA_BATCH") && atoi(getenv("GGML_CUDA_BATCH")) == 1;

    for (const ggml_type type : { GGML_TYPE_Q4_0, GGML_TYPE_Q5_0, GGML_TYPE_Q8_0, GGML_TYPE_Q2_K, GGML_TYPE_Q3_K,
                                  GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS,
                                  GGML_TYPE_MXFP4, GGML_TYPE_NVFP4, GGML_TYPE_F16, GGML_TYPE_BF16 }) {
        const int64_t odd = ggml_blck_size(type) < 256 ? 832 : 768;

        // one for each size of a group, and one for several groups
        for (const int64_t n_tokens : { 5, 13, 19, 31, 37, 43, 53, 61, 83, 251 }) {
            cases.emplace_back(new test_batch_products("qkv", type, odd, 300, n_tokens));
        }
        cases.emplace_back(new test_batch_products("layers", type, odd, odd - 512, 11));
        cases.emplace_back(new test_batch_experts("plain", type, odd, odd - 512, 23, 7, 3));

        // the CPU itself would overflow
        if (type != GGML_TYPE_F16) {
            cases.emplace_back(new test_batch_products("beyond half", type, odd, 68, 19));
        }
    }

    // These have tiles of their own size, and come here from two tokens on.
    for (const ggml_type type : { GGML_TYPE_F16, GGML_TYPE_BF16 }) {
        for (const int64_t n_tokens : { 2, 21, 125 }) {
            cases.emplace_back(new test_batch_products("layers", type, 1344, 8640, n_tokens));
        }
        cases.emplace_back(new test_batch_experts("biased", type, 320, 320, 393, 5, 4));
    }

    // These are slow to quantize, and upstream's kernels for IQ1 overflow beyond half.
    for (const ggml_type type : { GGML_TYPE_IQ1_S, GGML_TYPE_IQ1_M, GGML_TYPE_IQ2_XXS, GGML_TYPE_IQ2_XS,
                                  GGML_TYPE_IQ2_S, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_S }) {
        const bool safe = forced || (type != GGML_TYPE_IQ1_S && type != GGML_TYPE_IQ1_M);
        for (const int64_t n_tokens : { 7, 43, 251 }) {
            cases.emplace_back(
                new test_batch_products(safe ? "beyond half" : "changed input", type, 768, 68, n_tokens));
        }
        cases.emplace_back(new test_batch_experts("plain", type, 256, 256, 23, 2, 2));
    }
    add_batch_prompt_cases(cases);

    // enough tiles for the products to add their own parts, and enough vectors for the joins to take whole ones
    cases.emplace_back(new test_batch_products("layers", GGML_TYPE_Q4_0, 2368, 5952, 301));
    cases.emplace_back(new test_batch_products("merged", GGML_TYPE_Q8_0, 832, 17088, 21));
    cases.emplace_back(new test_batch_products("qkv", GGML_TYPE_Q4_K, 768, 11500, 301));

    // round the rings with chunks whose copies are cut at varying places
    for (const int64_t n_tokens : { 19, 37, 43, 53, 61 }) {
        cases.emplace_back(new test_batch_products("beyond half", GGML_TYPE_Q4_0, 4672, 9004, n_tokens));
    }
    // here the input's ring has only three slots
    for (const int64_t n_tokens : { 53, 61 }) {
        cases.emplace_back(new test_batch_products("beyond half", GGML_TYPE_Q6_K, 4608, 9004, n_tokens));
    }

    for (const int64_t n_tokens : { 7, 29, 131 }) {
        // upstream's CUDA kernels cannot skip an expert
        if (forced) {
            cases.emplace_back(new test_batch_experts("skipping", GGML_TYPE_Q4_0, 320, 192, n_tokens, 9, 3));
        }
        for (const char * pattern : { "strided", "changed input", "shared norm", "halves", "in a row", "router" }) {
            cases.emplace_back(new test_batch_products(pattern, GGML_TYPE_Q4_K, 1280, 268, n_tokens));
        }

        // enough work for every worker to go round its rings
        cases.emplace_back(new test_batch_products("beyond half", GGML_TYPE_Q4_0, 4672, 9004, n_tokens));
        cases.emplace_back(new test_batch_experts("merged", GGML_TYPE_Q4_K, 256, 256, n_tokens, 33, 6));
        cases.emplace_back(new test_batch_experts("biased", GGML_TYPE_MXFP4, 320, 320, 3 * n_tokens, 5, 4));
        cases.emplace_back(new test_batch_experts("plain", GGML_TYPE_Q8_0, 64, 64, n_tokens, 512, 10));
    }
}
