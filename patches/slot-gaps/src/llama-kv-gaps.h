#pragma once

// staging API, like llama-ext.h

#include "llama.h"

// Where each sequence has a cache of its own, a micro-batch takes only sequences with consecutive ids. From now on it
// takes any. Returns why this context cannot do that, or null. It builds a graph, so call it once.
LLAMA_API const char * llama_kv_allow_gaps(llama_context * ctx);
