#pragma once

// What the batch products look for in a graph. Nothing here needs CUDA, and nothing changes the graph.

#include "ggml-impl.h"

#include <functional>
#include <vector>

// How far ahead the readers of an input are looked for. A layer has fewer nodes.
constexpr int BATCH_LOOK_AHEAD = 128;

// With fewer, the heads are left to the fused steps.
constexpr int BATCH_FEWEST_TOKENS = 5;

constexpr int BATCH_NET_HEAD          = 128;
constexpr int BATCH_NET_TAPS          = 4;
constexpr int BATCH_NET_FEWEST_TOKENS = 16;  // of a sequence

// The result of a product, with the sum that follows it if there is one.
struct batch_sum {
    const ggml_tensor * product = nullptr;
    const ggml_tensor * addend  = nullptr;  // one row, a row for each vector, or a row for each expert
    const ggml_tensor * result  = nullptr;

    int next = 0;  // the node after these
};

// A sum with all that is done to its rows afterwards, in this order.
struct batch_tail {
    batch_sum           sum;
    const ggml_tensor * result = nullptr;

    int next = 0;

    const ggml_tensor * weights    = nullptr;  // with which a token's choices are added up
    const ggml_tensor * gate       = nullptr;  // a product with one row, by whose sigmoid they are multiplied
    const ggml_tensor * addends[2] = {};
};

struct batch_glu {
    const ggml_tensor * result = nullptr;  // null if there is none

    batch_sum gate;
    batch_sum up;
    int       gate_column = 0;  // both may be halves of one product
    int       up_column   = 0;

    int next = 0;
};

// A norm and its gain, whose result nothing but products reads.
struct batch_norm {
    const ggml_tensor * x    = nullptr;  // null if there is none
    const ggml_tensor * gain = nullptr;

    float            eps = 0.0f;
    std::vector<int> readers;

    int next = 0;
};

// The same for each head, times the SiLU of a gate.
struct batch_gated_norm : batch_norm {
    const ggml_tensor * gate    = nullptr;
    const ggml_tensor * product = nullptr;  // that is the gate, if it lies among these nodes
};

// Attention's result times the sigmoid of a gate.
struct batch_gate {
    const ggml_tensor * x     = nullptr;  // null if there is none
    const ggml_tensor * heads = nullptr;  // of the gate

    std::vector<int> readers;

    int next = 0;
};

// Heads that are rotated, and perhaps normed before.
struct batch_heads {
    const ggml_tensor * x      = nullptr;  // null if there are none
    const ggml_tensor * gain   = nullptr;
    const ggml_tensor * result = nullptr;

    float eps  = 0.0f;
    int   next = 0;
};

// A gated delta net, from the node that joins its input to the tokens before.
struct batch_net {
    const ggml_tensor * node   = nullptr;  // null if there is none
    const ggml_tensor * joined = nullptr;
    const ggml_tensor * taps   = nullptr;
    const ggml_tensor * cache  = nullptr;  // optional: where the states go

    std::vector<const ggml_tensor *> passed;  // the nodes that need not be computed
};

struct batch_matcher {
    const ggml_cgraph * cgraph;

    std::function<bool(const ggml_tensor *)> takes;  // whether a node is a batch product

    int end = 0;  // of the nodes that may be fused

    // The products from this node on that read x with these ids, and can be computed before their time.
    std::vector<int> readers(const ggml_tensor * x, const ggml_tensor * ids, int from) const;

    // The same if nothing else reads x, so that it need not be written. Otherwise none.
    std::vector<int> only_readers(const ggml_tensor * x, const ggml_tensor * ids, int from) const;

    // Whether node i may be written while the nodes between are still to come.
    bool writable(int i, int from) const;

    // The first node from this one on that computes anything, which must be before the end, or null. Moves i to it.
    const ggml_tensor * upcoming(int & i) const;

    batch_sum  sum(int i) const;
    batch_glu  glu(const batch_sum & first) const;
    batch_norm norm(int i) const;

    batch_tail  tail(const batch_sum & sum) const;
    batch_heads heads(int i) const;
    batch_heads heads_of(const batch_sum & sum) const;
    batch_gate  gate(int i) const;

    batch_net        net(int i) const;
    batch_gated_norm gated_norm(int i) const;

  private:
    // t, with what the upcoming node adds to it.
    batch_sum plus(const ggml_tensor * t, int next) const;

    bool weigh(batch_tail & tail) const;
    void gate_shared(batch_tail & tail) const;

    // Whether a node multiplies each row of x by one gain, and nothing else reads x.
    bool applies_gain(const ggml_tensor * node, const ggml_tensor * x) const;

    // Whether t has this many readers, and none outside the graph.
    bool inner(const ggml_tensor * t, int uses = 1) const;

    // Whether src is t or a reshape of it, and nothing else reads either.
    bool passes(const ggml_tensor * t, const ggml_tensor * src) const;

    // The column at which this view of some columns of t begins, or -1.
    int column_of(const ggml_tensor * view, const ggml_tensor * t) const;
};

bool batch_computes(const ggml_tensor * node);

// A node that gets memory of its own for its floats.
bool batch_is_result(const ggml_tensor * node, ggml_op op);

// A product of one matrix of floats with adjacent rows of floats.
bool batch_is_float_product(const ggml_tensor * node);

inline bool batch_is_long_net(const ggml_tensor * node) {
    return node->op == GGML_OP_GATED_DELTA_NET && node->src[2]->ne[2] >= BATCH_NET_FEWEST_TOKENS;
}

// Rows of floats that can be read 16 bytes at a time.
bool batch_is_floats(const ggml_tensor * t);

bool batch_overlap(const ggml_tensor * a, const ggml_tensor * b);
