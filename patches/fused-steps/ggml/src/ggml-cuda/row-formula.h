#pragma once

// Turns nodes of a graph into a row_program, from the result backwards. Nothing here needs CUDA.
//
// The program runs for each element of the result, so each of its terms is some element of some tensor: the one at a
// place that depends linearly on the indices of the result. That covers views, broadcasts and transposed copies alike.

#include "row-program.h"
#include "step-graph.h"

#include <array>
#include <vector>

// In elements, from the start of a tensor that is not a view.
struct row_place {
    int64_t                offset  = 0;
    std::array<int64_t, 4> strides = {};

    bool operator==(const row_place & other) const { return offset == other.offset && strides == other.strides; }
};

// A program, with tensors for its pointers.
struct row_listing {
    row_program program = {};

    struct input {
        const ggml_tensor * tensor;   // null for the angles of RoPE
        size_t              offset;   // bytes
        bool                in_step;  // each element is read only for the element of the result that has its number
    };

    std::vector<input>               inputs;
    std::vector<const ggml_tensor *> results;  // of each op, or null

    const ggml_tensor * rope = nullptr;
};

class row_formula {
  public:
    // At first the result is the only input.
    row_formula(const step_graph & graph, const ggml_tensor * result);

    // The last input that is a node before this one, or null.
    const ggml_tensor * input_before(int index) const;

    // Computes an input from its own sources instead, and writes it to memory too if it is kept. If that is not
    // possible, nothing changes. No later node may be expanded after this one.
    bool expand(const ggml_tensor * node, bool kept);

    // False if the kernel has no room for it.
    bool list(row_listing & listing) const;

  private:
    struct term {
        const ggml_tensor * tensor = nullptr;  // that it is an element of, if it is one
        row_place           place;

        bool       input  = false;
        row_source source = ROW_FLOATS;

        // as in row_op, with the numbers of terms
        row_function function  = ROW_SAME;
        int          x         = -1;
        int          factor    = -1;
        int          addend    = -1;
        float        scale     = 1.0f;
        float        bias      = 0.0f;
        float        limits[2] = {};

        bool kept = false;

        bool unscaled() const { return scale == 1.0f && bias == 0.0f; }
    };

    using strides = std::array<int64_t, 4>;

    int add(const term & t);
    int apply(row_function function, int x, float low = 0.0f, float high = 0.0f);
    int scaled(int x, float scale, float bias = 0.0f);
    int product(int x, int factor);
    int sum(int x, int addend);
    int angles(row_source source);

    bool follow(const row_place & place, const int64_t * ne, const strides & steps, row_place & moved) const;
    int  element(const ggml_tensor * src, row_place place);
    int  operand(const row_place & place, const int64_t * ne, const ggml_tensor * src, const strides & steps,
                 size_t offset = 0);
    int  repeated(const ggml_tensor * node, const row_place & place, const ggml_tensor * src);
    bool along_rows(const ggml_tensor * node, const row_place & place) const;

    int translate(const ggml_tensor * node, const row_place & place);
    int translate_unary(const ggml_tensor * node, int x);
    int translate_glu(const ggml_tensor * node, const row_place & place);
    int translate_streams(const ggml_tensor * node, const row_place & place);

    std::vector<term> simplified() const;

    const step_graph &  graph;
    const ggml_tensor * result;
    const ggml_tensor * rope = nullptr;

    row_place own;  // of the result's elements

    std::vector<term> terms;
};
