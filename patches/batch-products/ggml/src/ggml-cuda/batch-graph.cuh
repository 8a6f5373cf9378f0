#pragma once

#include "common.cuh"

#include <memory>

class ggml_cuda_steps;

// Computes the products of a graph that have many tokens, the nodes between them, and a prompt's attention and delta
// net, among the nodes that the back end still computes. It is enabled if all run on one stream and may be fused.
class ggml_cuda_batch_products {
  public:
    // A product that one of the steps does reads its input as any other node does.
    ggml_cuda_batch_products(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, bool enabled,
                             const ggml_cuda_steps & steps);
    ~ggml_cuda_batch_products();

    // Computes some of the nodes from i on and before end, and returns how many. With 0, node i is the back end's.
    int run(int i, int end);

  private:
    class runner;

    std::unique_ptr<runner> impl;
};

// Whether they are on for the current device, and it is a Hopper. Other delta nets then take upstream's chunked kernel.
bool ggml_cuda_batch_products_on_hopper(int device);

using ggml_cuda_fast_path_report = bool (*)(const char * name, const char * obstacle);

// Reports whether they are on, if that is news.
void ggml_cuda_batch_products_report(ggml_cuda_fast_path_report report);

template <void (*other_news)(ggml_cuda_fast_path_report)>
static void ggml_cuda_batch_products_news(const ggml_cuda_fast_path_report report) {
    other_news(report);
    ggml_cuda_batch_products_report(report);
}
