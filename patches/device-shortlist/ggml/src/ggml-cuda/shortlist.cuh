#include "common.cuh"
#include "ggml-shortlist.h"

// see ggml_backend_shortlist_t
void ggml_backend_cuda_shortlist(ggml_backend_t backend, const float * logits, int32_t n_vocab, int32_t n_rows,
                                 float * copy, ggml_shortlist * lists);
