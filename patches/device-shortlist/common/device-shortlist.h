#pragma once

#include "ggml-shortlist.h"
#include "shortlist.h"

// Like common_shortlist, from the few logits that a device has sent. Returns false if they do not settle the choice.
bool common_device_shortlist(llama_sampler * chain, const common_chain_plan & plan, bool token_only,
                             const ggml_shortlist & list, std::vector<llama_token_data> & out);
