// Cases like those of test-backend-ops-steps.h, for latent attention.

struct test_step_latent : public test_step {
    const std::string pattern;
    const ggml_type   type_k;  // of the matrices that make the queries
    const ggml_type   type_v;
    const int64_t     rank;
    const int64_t     n_head;
    const int64_t     length;  // of the first sequence, and each further one has a third of the one before
    const int64_t     n_seqs;
    const int64_t     n_queries;

    test_step_latent(std::string pattern, ggml_type type_k, ggml_type type_v, int64_t rank, int64_t n_head,
                     int64_t length, int64_t n_seqs = 1, int64_t n_queries = 1) :
        pattern(pattern), type_k(type_k), type_v(type_v), rank(rank), n_head(n_head), length(length), n_seqs(n_seqs),
        n_queries(n_queries) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_LATENT"; }

    std::string vars() override {
        return VARS_TO_STR8(pattern, type_k, type_v, rank, n_head, length, n_seqs, n_queries);
    }

    // the CPU sums V in halves
    double max_nmse_err() override { return 2e-3; }

    bool has(const char * word) const { return pattern.find(word) != std::string::npos; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const int64_t n_tokens = n_seqs * n_queries;
        const int64_t n_kv     = GGML_PAD(length + n_queries, 256) + 256;
        const int64_t plain    = n_head == 20 ? 192 : 128;  // dimensions of a query that are not rotated

        const test_step_cache places(length, n_seqs, n_queries, n_kv, has("window"), has("rows"));

        ggml_tensor * t_mask = exact(ctx, GGML_TYPE_F16, { n_kv, n_queries, 1, n_seqs }, places.mask);
        ggml_tensor * t_pos  = exact(ctx, GGML_TYPE_I32, { n_tokens }, places.pos);

        const auto part = [&](ggml_tensor * x, int64_t first, int64_t n) {
            return ggml_view_3d(ctx, x, n, x->ne[1], x->ne[2], x->nb[1], x->nb[2], first * sizeof(float));
        };
        const auto rotate = [&](ggml_tensor * x) {
            return has("nope") ?
                       x :
                       ggml_rope_ext(ctx, x, t_pos, nullptr, 64,
                                     has("neox") ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL, 4096, 1e4f,
                                     has("yarn") ? 0.25f : 1.0f, has("yarn") ? 1.0f : 0.0f, 1.0f, 32.0f, 1.0f);
        };
        const auto swapped = [&](ggml_tensor * x) { return ggml_permute(ctx, x, 0, 2, 1, 3); };

        ggml_tensor * q  = ggml_sin(ctx, uniform(ctx, GGML_TYPE_F32, { plain + 64, n_head, n_tokens }, -3.0f, 3.0f));
        ggml_tensor * kv = ggml_sin(ctx, uniform(ctx, GGML_TYPE_F32, { rank + 64, 1, n_tokens }));

        ggml_tensor * absorbed =
            ggml_mul_mat(ctx, matrix(ctx, type_k, { plain, rank, n_head }), swapped(part(q, 0, plain)));

        q = ggml_concat(ctx, swapped(absorbed), rotate(part(q, plain, 64)), 0);
        if (has("factor")) {
            q = ggml_mul(ctx, q, uniform(ctx, GGML_TYPE_F32, { 1, 1, n_tokens }, 0.5f, 1.5f));
        }
        has("shown") ? check(q) : expand(q);

        ggml_tensor * cache = uniform(ctx, GGML_TYPE_F16, { rank + 64, n_kv * n_seqs });
        ggml_tensor * k     = ggml_concat(ctx, norm(ctx, part(kv, 0, rank)), rotate(part(kv, rank, 64)), 0);

        ggml_tensor * stored = expand(ggml_set_rows(ctx, cache, ggml_reshape_2d(ctx, k, rank + 64, n_tokens),
                                                    exact(ctx, GGML_TYPE_I64, { n_tokens }, places.cells)));
        if (length < 100) {
            results.push_back(stored);
        }

        const auto cached = [&](int64_t n) {
            const int64_t n_cells = has("rows") ? n_kv * n_seqs : n_kv;
            return ggml_view_4d(ctx, cache, n, n_cells, 1, has("rows") ? 1 : n_seqs, cache->nb[1], cache->nb[1],
                                n_cells * cache->nb[1], 0);
        };

        q = swapped(ggml_reshape_4d(ctx, q, rank + 64, n_head, n_queries, n_seqs));

        const float scale = 5.0f / sqrtf(rank);

        ggml_tensor * out =
            has("rows") ?
                ggml_flash_attn_ext_rows(ctx, q, cached(rank + 64), cached(rank), t_mask,
                                         exact(ctx, GGML_TYPE_I32, { n_kv, n_seqs }, places.rows), scale, 0.0f, 0.0f) :
                ggml_flash_attn_ext(ctx, q, cached(rank + 64), cached(rank), t_mask, scale, 0.0f, 0.0f);
        ggml_prec_set_acc(out, GGML_PREC_F32);

        out = ggml_cont(ctx, swapped(ggml_mul_mat(ctx, matrix(ctx, type_v, { rank, 72, n_head }), swapped(out))));

        // the sources of the last node of a graph are kept
        return ggml_sin(ctx, ggml_sin(ctx, out));
    }
};

struct test_step_heads : public test_step_sized {
    using test_step_sized::test_step_sized;

    std::string op_desc(ggml_tensor *) override { return "STEP_LATENT"; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        begin_as_step(ctx, 3 * n_tokens);

        return ggml_mul_mat(ctx, matrix(ctx, type, { ncols, nrows, 3 }),
                            uniform(ctx, GGML_TYPE_F32, { ncols, n_tokens, 3 }));
    }
};

static void add_step_latent_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    const ggml_type Q8 = GGML_TYPE_Q8_0;
    for (int64_t length : { 0, 45, 4500 }) {
        cases.emplace_back(new test_step_latent("plain", GGML_TYPE_Q5_0, GGML_TYPE_Q4_K, 512, 20, length));
        cases.emplace_back(new test_step_latent("yarn rows", Q8, GGML_TYPE_Q6_K, 512, 16, length, 3));
        cases.emplace_back(new test_step_latent("neox factor", GGML_TYPE_IQ4_NL, Q8, 256, 32, length, 1, 3));
        cases.emplace_back(new test_step_latent("nope window", GGML_TYPE_Q4_0, GGML_TYPE_Q3_K, 512, 32, length, 2, 2));
        cases.emplace_back(new test_step_latent("shown", Q8, Q8, 512, 16, length, 2));
    }
    cases.emplace_back(new test_step_latent("plain", Q8, Q8, 512, 128, 700));
    cases.emplace_back(new test_step_latent("yarn rows", Q8, GGML_TYPE_Q6_K, 512, 20, 700, 13));
    cases.emplace_back(new test_step_latent("plain", GGML_TYPE_Q5_0, GGML_TYPE_Q4_K, 512, 20, 200, 67));
    cases.emplace_back(new test_step_latent("neox factor", Q8, Q8, 256, 16, 300, 5, 3));

    for (ggml_type type :
         { GGML_TYPE_MXFP4, GGML_TYPE_Q5_K, GGML_TYPE_IQ4_XS, GGML_TYPE_Q2_K, GGML_TYPE_IQ2_XS, GGML_TYPE_IQ3_S }) {
        cases.emplace_back(new test_step_heads("heads", type, 512, 8, 1));
        cases.emplace_back(new test_step_heads("heads", type, 256, 136, 3));
    }
    cases.emplace_back(new test_step_heads("heads", Q8, 64, 520, 4));
    cases.emplace_back(new test_step_heads("heads", Q8, 320, 72, 2));
}
