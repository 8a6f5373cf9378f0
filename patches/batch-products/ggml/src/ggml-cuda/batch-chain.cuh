#pragma once

// Launches the products of a graph, and the joins between them. When an input is known, all the products that read it
// are launched together. Their sums then wait, perhaps in parts, until the graph reaches each product. There a join
// adds the parts and does what follows, up to the next input:
//
//   norm -> Q, K, V -> . . . attention . . . -> O -> add, norm -> gate, up, GLU -> down -> add, norm -> Q, K, V
//   join    product    join               join  product  join     product        product    join       product

#include "batch-choice.cuh"
#include "batch-match.h"
#include "batch-scratch.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include <unordered_map>

class batch_chain {
  public:
    batch_chain(ggml_backend_cuda_context & ctx, const batch_matcher & match, batch_scratch & scratch) :
        ctx(ctx), choice(batch_choice::of(ctx.device)), match(match), nodes(match.cgraph->nodes), scratch(scratch) {}

    // Returns the next node that is still to be computed, which is i if it is not for the chain.
    int run(int i);

    // Whether a node is a product that has been launched before its time.
    bool awaits(const ggml_tensor * node) const { return waiting.count(node) > 0; }

    // Products that need nothing but their parts added share a launch. This makes it, and must come before any other.
    void settle();

    bool multiplied = false;

  private:
    // One that is still to be launched, with the scratch memory that it points into.
    struct join {
        batch_join_args       args = {};
        batch_scratch::holder held;

        batch_routes          routes = {};
        batch_scratch::holder routes_held;
    };

    // What products read.
    struct input {
        char *                data = nullptr;
        batch_scratch::holder held;
        join                  result;  // what all their joins have in common
    };

    int run_norm(int i);
    int run_gated_norm(int i);
    int run_gate(int i);
    int run_heads(int i);
    int run_floats(int i);
    int run_product(int i);

    // These return 0 if a result would overwrite what is still to be read.
    int run_glu(const batch_glu & glu);
    int run_heads_of(const batch_sum & sum);
    int run_tail(const batch_tail & tail);

    bool may_write(const ggml_tensor * result, const batch_sum & sum) const;
    join read(const batch_sum & sum, int column) const;
    void write(join & j, const ggml_tensor * result);
    void write_soon(join & j, const batch_sum & sum);
    void route(join & j, const ggml_tensor * product);
    void launch_floats(const ggml_tensor * product, const ggml_tensor * bias, float * dst);

    // The products that alone read the result of a GLU, if they can take it as their input.
    std::vector<int> readers_of(const batch_glu & glu) const;

    // Ends the join in an input, and launches the products that read it. The nodes before next are done. Returns the
    // same after those products, which may have done more.
    int feed(join & j, const std::vector<int> & readers, int next, const batch_norm * norm = nullptr);
    int multiply(const input & in, std::vector<int> readers, int next);

    int  multiply_gated(const input & in, const std::vector<int> & readers, int next);
    void multiply_together(const input & in, const std::vector<int> & products, int next);

    input              input_for(const join & j, const ggml_tensor * product);
    batch_product_args product_args(const input & in, const ggml_tensor * product, int tile_rows) const;
    void               add_matrix(batch_product_args & args, const ggml_tensor * weights, int first, int rows) const;
    void               launch(batch_product_args & args, const ggml_tensor * product, bool completes, join & result);

    ggml_backend_cuda_context & ctx;
    const batch_choice &        choice;
    const batch_matcher &       match;
    ggml_tensor * const * const nodes;
    batch_scratch &             scratch;

    int *                 spilled = nullptr;
    batch_scratch::holder spilled_held;

    // For each product that has been launched, the join that would read its sums.
    std::unordered_map<const ggml_tensor *, join> waiting;

    // The joins that settle is to launch.
    std::vector<std::pair<join, batch_sum>> unsettled;
};

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
