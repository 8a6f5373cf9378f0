#include "mmv-stream.h"
#include "row-formula.h"
#include "step-plan.h"
#include "step-rope.h"

#include <algorithm>
#include <cstdlib>

// When every other matcher has had its turn, the small nodes that are left become row programs.

static constexpr int64_t STEP_ROWS_MAX_ELEMENTS = 1 << 20;
static constexpr int64_t STEP_ROWS_MAX_ROWS     = 512;
static constexpr size_t  STEP_ROWS_MAX_NODES    = 48;

struct rows_step : fused_step {
    row_program program = {};

    void launch(ggml_backend_cuda_context & ctx, const bool overlap) const override {
        ggml_cuda_row_program(ctx, program, overlap);
    }
};

class step_leftovers {
  public:
    explicit step_leftovers(step_plan & plan) :
        plan(plan), graph(plan.graph), n_nodes(graph.cgraph->n_nodes), spared(n_nodes), stepped(n_nodes) {
        for (int i = 0; i < n_nodes; ++i) {
            if (graph.escapes(node(i)) && !ggml_is_empty(node(i))) {
                readers[step_root(node(i))].push_back({ n_nodes, false });
            }
            if (left(i)) {
                for (const ggml_tensor * src : node(i)->src) {
                    if (src && src != node(i)) {
                        readers[step_root(src)].push_back({ i, true });
                    }
                }
                spare_neighbours(i);
            }
        }
        for (const auto & step : plan.added()) {
            note(*step);
        }
    }

    void gather() {
        for (int i = n_nodes - 1; i >= 0; --i) {
            if (!left(i) || node(i)->view_src) {
                continue;
            }
            if (first_read(node(i), {}) == NEVER) {
                plan.replace(node(i));
            } else if (ggml_nelements(node(i)) <= STEP_ROWS_MAX_ELEMENTS && ggml_nrows(node(i)) <= STEP_ROWS_MAX_ROWS) {
                gather_at(i);
            }
        }
    }

  private:
    static constexpr int NEVER = INT32_MAX;

    struct reader {
        int  position;
        bool is_node;  // and not a step, or whatever comes after the graph
    };

    const ggml_tensor * node(const int i) const { return graph.cgraph->nodes[i]; }

    bool left(const int i) const { return i >= 0 && step_graph::computes(node(i)) && !plan.replaced(i); }

    void note(const fused_step & step) {
        stepped[step.position] = true;
        for (const fused_step::operand & operand : step.operands) {
            if (!operand.written) {
                readers[step_root(operand.tensor)].push_back({ step.position, false });
            }
        }
    }

    // The position of the first reader that is not among these nodes.
    int first_read(const ggml_tensor * t, const std::vector<int> & taken) {
        int first = NEVER;
        for (const reader & r : readers[t]) {
            if (!r.is_node || (left(r.position) && std::count(taken.begin(), taken.end(), r.position) == 0)) {
                first = std::min(first, r.position);
            }
        }
        return first;
    }

    // Some small nodes are fused into a kernel that no program can replace, so to take them would add a launch.
    void spare_neighbours(const int i) {
        const ggml_tensor * t = node(i);

        const auto is = [](const ggml_tensor * x, const std::initializer_list<ggml_op> ops) {
            return std::count(ops.begin(), ops.end(), x->op) > 0;
        };

        const auto left_as = [&](const ggml_tensor * x, const std::initializer_list<ggml_op> ops) {
            return x && left(graph.index(x)) && is(x, ops);
        };
        const auto spared_as = [&](const ggml_tensor * x, const std::initializer_list<ggml_op> ops) {
            return left_as(x, ops) && spared[graph.index(x)];
        };

        const auto spare_sources = [&](const std::initializer_list<ggml_op> ops) {
            for (const ggml_tensor * x = step_root(t->src[0]); left_as(x, ops); x = step_root(x->src[0])) {
                spared[graph.index(x)] = true;
            }
        };

        // the choice of experts, and the way into a cache
        if (t->op == GGML_OP_ARGSORT) {
            spare_sources({ GGML_OP_ADD, GGML_OP_UNARY, GGML_OP_SQRT });
        } else if (t->op == GGML_OP_SET_ROWS && step_root(t->src[0])->op == GGML_OP_ROPE) {
            spare_sources({ GGML_OP_ROPE, GGML_OP_MUL, GGML_OP_RMS_NORM });
        }

        // the weights of the chosen experts
        if (t->op == GGML_OP_GET_ROWS) {
            spared[i] = left_as(step_root(t->src[1]), { GGML_OP_ARGSORT });
        } else if (is(t, { GGML_OP_SUM_ROWS, GGML_OP_CLAMP, GGML_OP_DIV, GGML_OP_SCALE, GGML_OP_SOFT_MAX })) {
            spared[i] =
                spared_as(step_root(t->src[0]), { GGML_OP_GET_ROWS, GGML_OP_SUM_ROWS, GGML_OP_DIV, GGML_OP_SOFT_MAX });
        }

        // what follows a product or a convolution
        for (const ggml_tensor * src : { t->src[0], t->src[1] }) {
            const bool ends_product = left_as(src, { GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID }) ||
                                      spared_as(src, { GGML_OP_MUL });

            if (t->op == GGML_OP_ADD) {
                spared[i] = spared[i] || ends_product || left_as(src, { GGML_OP_SSM_CONV });
            } else if (t->op == GGML_OP_MUL) {
                spared[i] = spared[i] || (ends_product && ggml_nelements(t->src[1]) == 1);
            } else if (t->op == GGML_OP_GLU) {
                spared[i] = spared[i] || ends_product || spared_as(src, { GGML_OP_ADD });
            } else if (t->op == GGML_OP_UNARY && src) {
                spared[i] =
                    spared[i] || left_as(spared_as(src, { GGML_OP_ADD }) ? src->src[0] : src, { GGML_OP_SSM_CONV });
            }
        }
    }

    // Upstream does four nodes in a launch or two. So few pay only if the program overlaps with a step, which
    // upstream's kernel may not.
    bool pays(const std::vector<int> & taken) const {
        int before = taken.front() - 1;
        int after  = taken.front() + 1;
        while (before >= 0 && !stepped[before] &&
               (!left(before) || std::count(taken.begin(), taken.end(), before) > 0)) {
            --before;
        }
        while (after < n_nodes && !stepped[after] && !left(after)) {
            ++after;
        }
        const bool beside_step = (before >= 0 && stepped[before]) || (after < n_nodes && stepped[after]);

        return taken.size() > 4 || (beside_step && ggml_cuda_row_program_overlaps(graph.device));
    }

    // A node may overwrite a source that outlasts the graph, but the plan would have a step copy its result there.
    bool needs_copy(const row_listing & listing, const ggml_tensor * result) const {
        return std::any_of(listing.inputs.begin(), listing.inputs.end(), [&](const row_listing::input & input) {
            return input.tensor && input.tensor->data == result->data && graph.escapes(input.tensor);
        });
    }

    // Takes this node, and as many of those that lead to it as nothing else needs sooner.
    void gather_at(const int position) {
        row_listing      listing;
        std::vector<int> taken;

        for (size_t limit = STEP_ROWS_MAX_NODES; limit > 0; limit = taken.size() * 3 / 4) {
            row_formula formula(graph, node(position));

            taken.clear();
            for (const ggml_tensor * t = node(position); t && taken.size() < limit;
                 t                     = formula.input_before(graph.index(t))) {
                const int i     = graph.index(t);
                const int first = first_read(t, taken);

                // after the graph, nothing can read a node whose memory the result has taken
                const bool kept =
                    first < n_nodes || (first == n_nodes && (i == position || t->data != node(position)->data));

                if (left(i) && !spared[i] && first > position && formula.expand(t, kept)) {
                    taken.push_back(i);
                }
            }
            if (!taken.empty() && formula.list(listing)) {
                if (pays(taken) && !needs_copy(listing, node(position))) {
                    add(listing, taken);
                }
                return;
            }
        }
    }

    void add(const row_listing & listing, const std::vector<int> & taken) {
        rows_step &   step    = plan.add<rows_step>(taken.front());
        row_program & program = step.program = listing.program;

        for (int i = 0; i < program.n_inputs; ++i) {
            const row_listing::input & input = listing.inputs[i];

            plan.read(step, program.inputs[i].data, input.tensor, input.in_step ? node(taken.front()) : nullptr);
            program.inputs[i].data += input.offset;
        }
        for (int i = 0; i < program.n_ops; ++i) {
            if (listing.results[i]) {
                plan.write(step, program.ops[i].dst, listing.results[i]);
            }
        }
        if (listing.rope) {
            program.rope = step_rope_of(listing.rope);
            plan.read(step, program.rope.pos, graph.plain(listing.rope->src[1]));
            plan.read(step, program.rope.freq_factors, listing.rope->src[2]);
        }
        for (const int i : taken) {
            plan.replace(node(i));
        }
        note(step);
    }

    step_plan &        plan;
    const step_graph & graph;
    const int          n_nodes;

    std::vector<bool> spared;
    std::vector<bool> stepped;  // whether a step runs at this position

    std::unordered_map<const ggml_tensor *, std::vector<reader>> readers;
};

// The products of many tokens do the small nodes around them in launches that they need anyway.
static bool step_leaves_a_batch(const step_plan & plan) {
    for (int i = 0; i < plan.graph.cgraph->n_nodes; ++i) {
        const ggml_tensor * node = plan.graph.cgraph->nodes[i];

        const int64_t n_tokens = node->op == GGML_OP_MUL_MAT_ID                          ? node->ne[2] :
                                 node->op == GGML_OP_MUL_MAT && node->src[0]->ne[2] == 1 ? ggml_nrows(node) :
                                                                                           0;
        if (n_tokens > MMV_STREAM_MAX_TOKENS && ggml_is_quantized(node->src[0]->type) && step_graph::computes(node) &&
            !plan.replaced(i)) {
            return true;
        }
    }
    return false;
}

void step_match_leftovers(step_plan & plan) {
    static const bool off = getenv("GGML_CUDA_STREAM_ROWS") && atoi(getenv("GGML_CUDA_STREAM_ROWS")) == 0;

    if (!off && !step_leaves_a_batch(plan)) {
        step_leftovers(plan).gather();
    }
}
