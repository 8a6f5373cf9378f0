#pragma once

// staging API, like llama-ext.h

#include "llama.h"

// Where each sequence has a cache of its own, a micro-batch takes only sequences with consecutive ids. From now on it
// takes any. Returns why this context cannot do that, or null. It builds a graph, so call it once.
LLAMA_API const char * llama_kv_allow_gaps(llama_context * ctx);

class llm_graph_result;
struct llm_graph_params;

// Like llm_graph_params::allow_reuse. A graph that was built with gaps does not depend on which sequences it serves.
bool llama_kv_gaps_allow_reuse(const llm_graph_result & res, const llm_graph_params & built,
                               const llm_graph_params & wanted);
