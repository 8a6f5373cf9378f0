// A micro-batch with gaps between its sequences sees all streams of a cache as one, and lists the rows that each
// sequence attends to, as with a unified cache. Its mask is that of any other micro-batch.

#include "llama-kv-gaps.h"

#include "ggml-fattn-hint.h"
#include "llama-context.h"
#include "llama-kv-pad.h"
#include "llama-memory-parts.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

// a prompt fills micro-batches by itself
static constexpr uint32_t N_GAP_TOKENS = 64;

bool llama_kv_cache::needs_consecutive(const llama_batch_allocr & balloc) const {
    if (n_gap_tokens == 0) {
        return true;
    }

    const llama_batch & batch = balloc.get_batch();

    std::map<llama_seq_id, uint32_t> lengths;
    for (int32_t i = 0; i < batch.n_tokens; ++i) {
        if (batch.n_seq_id[i] != 1) {
            return true;
        }
        lengths[batch.seq_id[i][0]]++;
    }

    const auto is_long = [&](const auto & length) { return length.second > n_gap_tokens; };

    // the first micro-batch takes from each sequence as many tokens as the shortest has
    return balloc.get_n_used() == 0 ? std::all_of(lengths.begin(), lengths.end(), is_long) :
                                      std::any_of(lengths.begin(), lengths.end(), is_long);
}

bool llama_kv_cache::has_gaps(const llama_ubatch & ubatch) const {
    for (uint32_t s = 1; n_gap_tokens > 0 && s < ubatch.n_seqs_unq; ++s) {
        if (ubatch.seq_id[s * ubatch.n_seq_tokens][0] != ubatch.seq_id[0][0] + (llama_seq_id) s) {
            return true;
        }
    }
    return false;
}

uint32_t llama_kv_cache::get_n_gap_rows(const llama_ubatch & ubatch) const {
    if (!has_gaps(ubatch)) {
        return 0;
    }

    uint32_t n_used = 0;
    for (uint32_t s = 0; s < ubatch.n_seqs_unq; ++s) {
        n_used = std::max(n_used, v_cells[seq_to_stream[ubatch.seq_id_unq[s]]].used_max_p1());
    }
    return llama_kv_pad(n_used, llama_kv_pad_step_for(ubatch, n_pad), get_size());
}

void llama_kv_cache::set_input_gap_rows(ggml_tensor * rows, const llama_ubatch & ubatch) const {
    GGML_ASSERT(ggml_backend_buffer_is_host(rows->buffer));

    for (int64_t s = 0; s < rows->ne[1]; ++s) {
        int32_t * first = (int32_t *) rows->data + s * rows->ne[0];

        std::iota(first, first + rows->ne[0], seq_to_stream[ubatch.seq_id[s * ubatch.n_seq_tokens][0]] * get_size());
    }
}

// the masks of a graph that come with rows whenever the cache offers them
static std::vector<llm_attn_mask> masks_with_rows(const llm_graph_result & res) {
    std::vector<llm_attn_mask> masks;

    const auto add = [&](const llm_attn_mask & mask) {
        if (mask.n_kv > 0) {
            masks.push_back(mask);
        }
    };

    for (const auto & ptr : res.inputs) {
        const llm_graph_input_i * input = ptr.get();

        if (const auto * hybrid = dynamic_cast<const llm_graph_input_mem_hybrid *>(input)) {
            input = hybrid->inp_attn.get();
        } else if (const auto * hybrid_iswa = dynamic_cast<const llm_graph_input_mem_hybrid_iswa *>(input)) {
            input = hybrid_iswa->inp_attn.get();
        }

        if (const auto * kv = dynamic_cast<const llm_graph_input_attn_kv *>(input)) {
            add(kv->self_attn_mask);
        } else if (const auto * iswa = dynamic_cast<const llm_graph_input_attn_kv_iswa *>(input)) {
            add(iswa->self_attn_mask);
            add(iswa->self_attn_mask_swa);
        }
    }

    return masks;
}

bool llama_kv_gaps_allow_reuse(const llm_graph_result & res, const llm_graph_params & built,
                               const llm_graph_params & wanted) {
    if (built.cparams.kv_unified || !built.ubatch.data || built.ubatch.n_seqs_unq != wanted.ubatch.n_seqs_unq) {
        return false;
    }

    const auto masks = masks_with_rows(res);

    llm_graph_params same_sequences  = wanted;
    same_sequences.ubatch.seq_id_unq = built.ubatch.seq_id_unq;

    return !masks.empty() && masks[0].rows && built.allow_reuse(same_sequences);
}

// whether a device could do this attention through rows
static bool supports_rows(ggml_backend_dev_t dev, const ggml_tensor * attn) {
    // RPC claims to support everything, and other backends may need memory for rows that was not reserved
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);
    if (ggml_backend_dev_type(dev) != GGML_BACKEND_DEVICE_TYPE_CPU &&
        (!reg || strcmp(ggml_backend_reg_name(reg), "CUDA") != 0)) {
        return false;
    }

    ggml_tensor op = *attn, k = *attn->src[1], v = *attn->src[2], rows = *attn->src[3];

    k.ne[3] = v.ne[3] = 1;

    rows.type  = GGML_TYPE_I32;
    rows.ne[1] = std::exchange(rows.ne[3], 1);

    op.src[1] = &k;
    op.src[2] = &v;
    op.src[5] = &rows;

    return ggml_backend_dev_supports_op(dev, &op);
}

const char * llama_kv_cache::gaps_obstacle(const llm_graph_result & res, uint32_t & n_tokens) const {
    const auto masks = masks_with_rows(res);

    std::map<const ggml_tensor *, uint32_t> layer_of;
    for (const kv_layer & layer : layers) {
        layer_of[layer.k] = layer_of[layer.v] = layer.il;
    }

    for (int i = 0; i < ggml_graph_n_nodes(res.get_gf()); ++i) {
        const ggml_tensor * node = ggml_graph_node(res.get_gf(), i);

        for (const ggml_tensor * src : node->src) {
            const auto found = src ? layer_of.find(src->view_src ? src->view_src : src) : layer_of.end();

            // a view or a store does not read the cache
            if (found == layer_of.end() || node->view_src == found->first) {
                continue;
            }

            const auto is_its_mask = [&](const llm_attn_mask & mask) { return mask.raw == node->src[3]; };
            if (node->op != GGML_OP_FLASH_ATTN_EXT || std::none_of(masks.begin(), masks.end(), is_its_mask)) {
                return "this architecture reads the cache in a way of its own";
            }

            ggml_backend_dev_t dev = model.dev_layer(found->second);
            if (!supports_rows(dev, node)) {
                return "the backend cannot attend to a list of rows";
            }

            // upstream's kernel would convert the whole cache
            if (src->type != GGML_TYPE_F16) {
                if (!ggml_fattn_get_long_tail(node) ||
                    !llama_kv_pad_is_free(dev, type_k(), type_v(), node->src[1]->ne[0], node->src[2]->ne[0])) {
                    return "a cache of this type needs decode-attention";
                }
                n_tokens = 1;
            }
        }
    }

    return nullptr;
}

const char * llama_context::kv_allow_gaps() {
    llama_memory_i * attn = llama_memory_parts(memory.get()).attn;

    if (cparams.kv_unified || cparams.n_seq_max == 1) {
        return "there is only one cache";
    }
    if (!attn || cparams.ctx_other) {
        return "this kind of cache takes only neighbours";
    }
    if (!cparams.flash_attn || !cparams.offload_kqv || model.split_mode() == LLAMA_SPLIT_MODE_TENSOR) {
        return "it needs flash attention, and each layer's cache on that layer's device";
    }

    if (getenv("LLAMA_KV_ROWS_DISABLE")) {
        return "LLAMA_KV_ROWS_DISABLE is set";
    }
    // a graph with rows replaces the reserved layout, after which the GPUs would wait for each other in long prompts
    if (cparams.pipeline_parallel) {
        return "several GPUs work as a pipeline";
    }

    const auto * iswa = dynamic_cast<llama_kv_cache_iswa *>(attn);

    const auto caches =
        iswa ? std::vector{ iswa->get_base(), iswa->get_swa() } : std::vector{ static_cast<llama_kv_cache *>(attn) };

    // not a reserved graph, since the scheduler would replace its masks by copies
    llama_batch_allocr batch(model.hparams.n_pos_per_embd());
    llm_graph_result   res(graph_max_nodes());

    const auto mctx  = memory->init_full();
    const auto gtype = cparams.ctx_type == LLAMA_CONTEXT_TYPE_MTP ? LLM_GRAPH_TYPE_DECODER_MTP : LLM_GRAPH_TYPE_DEFAULT;

    llama_ubatch ubatch = batch.ubatch_reserve(1, cparams.n_seq_max);
    for (uint32_t s = 0; s < ubatch.n_seqs; ++s) {
        ubatch.n_seq_id[s] = 1;
        ubatch.seq_id[s]   = &ubatch.seq_id_unq[s];
        ubatch.output[s]   = true;
    }

    llm_graph_params params = graph_params(&res, ubatch, mctx.get(), gtype);

    params.samplers  = {};
    params.n_outputs = cparams.n_seq_max;
    params.cb        = nullptr;

    model.build_graph(params);

    uint32_t n_tokens = N_GAP_TOKENS;
    for (const llama_kv_cache * cache : caches) {
        if (const char * obstacle = cache->gaps_obstacle(res, n_tokens)) {
            return obstacle;
        }
    }

    // with rows, CUDA takes room for a converted cache, which is reserved only for over two tokens of each sequence
    if (n_tokens == 1 && cparams.n_ubatch <= 2 * cparams.n_seq_max) {
        return "a cache of this type needs a larger micro-batch for so many sequences";
    }

    for (llama_kv_cache * cache : caches) {
        cache->n_gap_tokens = n_tokens;
    }
    cparams.fused_kv_rows = true;

    return nullptr;
}

const char * llama_kv_allow_gaps(llama_context * ctx) {
    return ctx->kv_allow_gaps();
}
