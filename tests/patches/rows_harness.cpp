// Runs the planner's row programs on the CPU, in random graphs of small nodes, and compares with ggml's own results.
//
//   rows_harness SEEDS
//
// prints "wrong: SEED" for each graph that differs, and then how many nodes there were and how many launches.

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "small-nodes.h"

// every buffer counts as the device's
#define ggml_backend_buffer_get_type(buffer) ggml_backend_cuda_buffer_type(0)

#include "row-formula.cu"
#include "step-graph.cu"
#include "step-plan.cu"
#include "step-rows.cu"

#include <cstdio>
#include <numeric>

ggml_backend_buffer_type_t ggml_backend_cuda_buffer_type(int) {
    return nullptr;
}

void step_match_attention(step_plan &, const ggml_tensor *) {}

void step_match_delta_net(step_plan &, const ggml_tensor *) {}

void step_match_latent(step_plan &, const ggml_tensor *) {}

void step_match_mamba(step_plan &, const ggml_tensor *) {}

void step_match_norms(step_plan &, const ggml_tensor *) {}

void step_match_products(step_plan &, const ggml_tensor *) {}

fattn_rope step_rope_of(const ggml_tensor * node) {
    return { nullptr, nullptr, ggml_get_op_params_i32(node, 1), ggml_get_op_params_i32(node, 2) };
}

using row = std::vector<float>;

static int partner_of(const fattn_rope & rope, int i) {
    return i >= rope.n_dims ? i : rope.mode == GGML_ROPE_TYPE_NORMAL ? i ^ 1 : (i + rope.n_dims / 2) % rope.n_dims;
}

static float fetch(const row_program & p, const row_input & input, const int (&index)[4]) {
    const int at = std::inner_product(index, index + 4, input.strides, 0);
    if (input.data) {
        return input.source == ROW_HALVES ? ggml_fp16_to_fp32(((const ggml_fp16_t *) input.data)[at]) :
                                            ((const float *) input.data)[at];
    }

    const int   partner = partner_of(p.rope, index[0]);
    const int   pair    = std::min(index[0], partner) / (p.rope.mode == GGML_ROPE_TYPE_NORMAL ? 2 : 1);
    const float angle   = partner == index[0] ? 0.0f : p.rope.pos[index[2]] * powf(1e4f, -2.0f * pair / p.rope.n_dims);
    return input.source == ROW_COSINES ? cosf(angle) : partner < index[0] ? sinf(angle) : -sinf(angle);
}

static float function_of(const row_op & op, float x, float partner, float sum, float mean_square) {
    switch (op.function) {
        case ROW_SAME:
            return x;
        case ROW_INVERSE:
            return 1 / x;
        case ROW_CLAMP:
            return std::clamp(x, op.limits[0], op.limits[1]);
        case ROW_ABS:
            return fabsf(x);
        case ROW_SIGN:
            return (x > 0) - (x < 0);
        case ROW_SQRT:
            return sqrtf(x);
        case ROW_EXP:
            return expf(x);
        case ROW_SIGMOID:
            return 1 / (1 + expf(-x));
        case ROW_SILU:
            return x / (1 + expf(-x));
        case ROW_GELU:
            return x / 2 * (1 + tanhf(0.79788456f * x * (1 + 0.044715f * x * x)));
        case ROW_TANH:
            return tanhf(x);
        case ROW_SOFTPLUS:
            return log1pf(expf(x));
        case ROW_PARTNER:
            return partner;
        case ROW_SUM:
            return sum;
        case ROW_RMS_NORM:
            return x / sqrtf(mean_square + op.limits[0]);
    }
    GGML_ABORT("unknown function");
}

bool ggml_cuda_row_program_overlaps(int) {
    return true;
}

void ggml_cuda_row_program(ggml_backend_cuda_context &, const row_program & p, bool) {
    const int n = p.ne[0];

    for (int r = 0; r < p.ne[1] * p.ne[2] * p.ne[3]; ++r) {
        std::vector<row> slots(p.n_slots, row(n, NAN));
        for (int k = 0; k < p.n_inputs * n; ++k) {
            slots[k / n][k % n] =
                fetch(p, p.inputs[k / n], { k % n, r % p.ne[1], r / p.ne[1] % p.ne[2], r / p.ne[1] / p.ne[2] });
        }

        for (const row_op * op = p.ops; op < p.ops + p.n_ops; ++op) {
            const auto x = [&](int i) { return slots[op->x][i] * op->scale + op->bias; };

            float sum     = 0.0f;
            float squares = 0.0f;
            for (int i = 0; i < n; ++i) {
                sum += x(i);
                squares += x(i) * x(i);
            }
            for (int i = 0; i < n; ++i) {
                float y = function_of(*op, x(i), x(partner_of(p.rope, i)), sum, squares / n);

                y = y * (op->factor < 0 ? 1.0f : slots[op->factor][i]) + (op->addend < 0 ? 0.0f : slots[op->addend][i]);
                if (op->result >= 0) {
                    slots[op->result][i] = y;
                }
                if (op->dst) {
                    op->dst[r * n + i] = y;
                }
            }
        }
    }
}

static int n_nodes    = 0;
static int n_launches = 0;

static void run_planned(ggml_backend_t backend, ggml_cgraph * cgraph) {
    step_plan         plan(cgraph, 0);
    std::vector<char> scratch(plan.scratch_size());
    plan.bind(scratch.data());

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        for (const step_plan::action & action : plan.before(i)) {
            action.step ? action.step->launch(*(ggml_backend_cuda_context *) &plan, true) :
                          (void) memcpy(action.dst, action.src, action.size);
            n_launches++;
        }
        n_nodes += step_graph::computes(cgraph->nodes[i]);
        if (step_graph::computes(cgraph->nodes[i]) && !plan.replaced(i)) {
            ggml_cgraph one = *cgraph;
            one.nodes += i;
            one.n_nodes = 1;
            ggml_backend_graph_compute(backend, &one);
            n_launches++;
        }
    }
}

// The results of a graph, whose nodes share memory as they would in a model.
static std::vector<row> results_of(ggml_backend_t backend, int seed, bool planned) {
    ggml_context * ctx    = ggml_init({ 1 << 20, nullptr, true });
    ggml_cgraph *  cgraph = ggml_new_graph(ctx);
    ggml_gallocr_t memory = ggml_gallocr_new(ggml_backend_cpu_buffer_type());

    std::vector<ggml_tensor *> leaves;

    const auto leaf = [&](ggml_type type, std::vector<int64_t> ne) {
        leaves.push_back(ggml_new_tensor(ctx, type, ne.size(), ne.data()));
        ggml_set_input(leaves.back());
        return leaves.back();
    };

    const std::vector<ggml_tensor *> outputs = small_nodes(ctx, seed, leaf).results(2 + seed % 23);
    for (ggml_tensor * t : outputs) {
        ggml_set_output(t);
        ggml_build_forward_expand(cgraph, t);
    }
    ggml_gallocr_alloc_graph(memory, cgraph);

    std::mt19937 random(seed);
    for (ggml_tensor * t : leaves) {
        for (int i = 0; t->data && i < ggml_nelements(t); ++i) {
            ggml_set_f32_1d(t, i, t->type == GGML_TYPE_I32 ? random() % 50 : random() % 2001 / 1000.0f - 1.0f);
        }
    }
    planned ? run_planned(backend, cgraph) : (void) ggml_backend_graph_compute(backend, cgraph);

    std::vector<row> results;
    for (const ggml_tensor * t : outputs) {
        results.emplace_back((float *) t->data, (float *) t->data + ggml_nelements(t));
    }
    ggml_gallocr_free(memory);
    ggml_free(ctx);
    return results;
}

int main(int, char ** argv) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);

    // the CPU has a table of halves for GELU
    const auto close = [](const row & a, const row & b) {
        return std::equal(a.begin(), a.end(), b.begin(),
                          [](float x, float y) { return fabsf(x - y) <= 0.02f * (1 + fabsf(y)); });
    };

    for (int seed = 0; seed < atoi(argv[1]); ++seed) {
        const std::vector<row> mine = results_of(backend, seed, true);
        if (!std::equal(mine.begin(), mine.end(), results_of(backend, seed, false).begin(), close)) {
            printf("wrong: %d\n", seed);
        }
    }
    printf("%d %d\n", n_nodes, n_launches);
}
