#include "lean.h"
#include "lean-kernels.h"

#include <cctype>
#include <stdexcept>
#include <string>

static void require(const char * kept, std::string name, const char * what, const char * fix) {
    for (char & c : name) {
        c = (char) toupper(c);
    }
    if ((", " + std::string(kept) + ",").find(" " + name + ",") == std::string::npos) {
        throw std::runtime_error(std::string("this lean CUDA build has no kernels for ") + what + " " + name +
                                 " (only for " + kept + "): rebuild with " + fix + ", or use a full build");
    }
}

void ggml_cuda_lean_check(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:
            for (int i : { 0, 1 }) {
                require(LEAN_TYPES, ggml_type_name(op->src[i]->type), "tensor type", "--for MODEL or --kv-type TYPE");
            }
            break;
        case GGML_OP_FLASH_ATTN_EXT:
            require(LEAN_HEAD_SIZES, std::to_string(op->src[0]->ne[0]), "head size", "--for MODEL");
            for (int i : { 1, 2 }) {
                require(LEAN_KV_TYPES, ggml_type_name(op->src[i]->type), "KV cache type", "--kv-type TYPE");
            }
            break;
        default:
            break;
    }
}

void ggml_cuda_lean_abort() {
    GGML_ABORT("a kernel that this lean CUDA build lacks was called: use a full build");
}
