// usage: harness WEIGHT-TYPE HEAD-SIZE KV-TYPE
// Asks a lean build's guard about a matrix product and an attention, as llama.cpp does while it loads.
#include "lean.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>

static ggml_type type_named(const char * name) {
    int type = 0;
    while (strcmp(ggml_type_name((ggml_type) type), name) != 0) {
        type++;
    }
    return (ggml_type) type;
}

static bool supports_all(ggml_backend_dev_t, const ggml_tensor *) {
    return true;
}

int main(int, char ** argv) {
    ggml_context * ctx = ggml_init({ 1 << 20, nullptr, true });

    ggml_tensor * w  = ggml_new_tensor_2d(ctx, type_named(argv[1]), 256, 4);
    ggml_tensor * x  = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, 1);
    ggml_tensor * q  = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, atoi(argv[2]), 1);
    ggml_tensor * kv = ggml_new_tensor_2d(ctx, type_named(argv[3]), atoi(argv[2]), 256);
    try {
        ggml_cuda_lean_guard<supports_all>(nullptr, ggml_mul_mat(ctx, w, x));
        ggml_cuda_lean_guard<supports_all>(nullptr, ggml_flash_attn_ext(ctx, q, kv, kv, nullptr, 1, 0, 0));
        puts("accepted");
    } catch (const std::exception & error) {
        puts(error.what());
    }
}
