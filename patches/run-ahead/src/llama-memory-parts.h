#pragma once

#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"

#include <typeinfo>

// The parts of a memory whose kind is known to take a token back. Both are null for any other.
struct llama_memory_parts {
    llama_memory_i         * attn = nullptr;
    llama_memory_recurrent * recr = nullptr;

    explicit llama_memory_parts(llama_memory_i * mem) {
        if (!mem) {
            return;
        }

        // not a derived class, which may keep more
        const std::type_info & type = typeid(*mem);

        if (type == typeid(llama_kv_cache) || type == typeid(llama_kv_cache_iswa)) {
            attn = mem;
        } else if (type == typeid(llama_memory_recurrent)) {
            recr = static_cast<llama_memory_recurrent *>(mem);
        } else if (type == typeid(llama_memory_hybrid)) {
            attn = static_cast<llama_memory_hybrid *>(mem)->get_mem_attn();
            recr = static_cast<llama_memory_hybrid *>(mem)->get_mem_recr();
        } else if (type == typeid(llama_memory_hybrid_iswa)) {
            attn = static_cast<llama_memory_hybrid_iswa *>(mem)->get_mem_attn();
            recr = static_cast<llama_memory_hybrid_iswa *>(mem)->get_mem_recr();
        }
    }
};
