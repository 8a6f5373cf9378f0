#pragma once

// What the matchers of fused steps may ask of a graph. Nothing here needs CUDA, and nothing changes the graph.

#include "ggml-impl.h"

#include <unordered_map>
#include <vector>

static inline const ggml_tensor * step_root(const ggml_tensor * t) {
    return t->view_src ? t->view_src : t;
}

class step_graph {
public:
    step_graph(const ggml_cgraph * cgraph, int device);

    const ggml_cgraph * const cgraph;
    const int                 device;

    // Whether the back end would launch anything for this node.
    static bool computes(const ggml_tensor * node);

    int index (const ggml_tensor * t) const { return about(t).index; }             // -1 if t is not a node
    int uses  (const ggml_tensor * t) const { return about(t).uses; }              // by the nodes
    int writes(const ggml_tensor * t) const { return about(step_root(t)).writes; } // nodes that change t in place

    // The last node before end that changes t in place, or null.
    const ggml_tensor * writer(const ggml_tensor * t, int end) const;

    // Whether no node between these two reads t, or changes it.
    bool unread   (const ggml_tensor * t, const ggml_tensor * first, const ggml_tensor * last) const;
    bool unchanged(const ggml_tensor * t, const ggml_tensor * first, const ggml_tensor * last) const {
        return writer(t, index(first)) == writer(t, index(last));
    }

    using tensors = std::vector<const ggml_tensor *>;

    // The nodes up to last that read or change t, which no node computes.
    tensors users(const ggml_tensor * t, const ggml_tensor * last) const;

    // Whether all that follows from these nodes goes into the ends and nowhere else, up to last and not through others.
    bool only_feed(tensors nodes, const tensors & ends, const ggml_tensor * last, const tensors & others) const;

    // Whether anything outside this graph may read t.
    bool escapes(const ggml_tensor * t) const { return about(t).escapes; }

    // t without the nodes at its end that leave every value where it was, such as a reshape
    const ggml_tensor * plain(const ggml_tensor * t) const;

    // The node of this op that computes t, or null.
    const ggml_tensor * find(const ggml_tensor * t, ggml_op op) const;

    // The same, if the node has no other reader and so need not be computed.
    const ggml_tensor * inner(const ggml_tensor * t, ggml_op op) const;
    const ggml_tensor * inner(const ggml_tensor * t, ggml_unary_op op) const;

    // n adjacent floats that stay the same from the moment that they are computed
    bool floats(const ggml_tensor * t, int64_t n) const;

    // In this device's memory before the graph starts, and left alone by it. A kernel may read such a tensor early.
    bool constant(const ggml_tensor * t) const;

    // In memory that the graph's allocator gives to nothing else, as a cache is.
    bool lasting(const ggml_tensor * t) const;

    bool constant_floats(const ggml_tensor * t, int64_t n) const { return floats(t, n) && constant(t); }

private:
    struct facts {
        int  index   = -1;
        int  uses    = 0;
        int  writes  = 0;
        int  first   = -1; // of its users
        bool escapes = false;
    };

    const facts & about(const ggml_tensor * t) const;

    bool copies_its_source(const ggml_tensor * t) const;

    std::unordered_map<const ggml_tensor *, facts> known;
};
