#pragma once

#include "common.h"
#include "hot-thread.h"
#include "server-common.h"

// Pins the calling thread unless the user places threads, and logs what was done.
inline void server_pin_hot_thread(const common_params & params) {
    const auto & draft = params.speculative.draft;

    const bool has_cpu_mask = params.cpuparams.mask_valid || params.cpuparams_batch.mask_valid ||
                              draft.cpuparams.mask_valid || draft.cpuparams_batch.mask_valid;

    const auto plan = common_hot_thread_pin(has_cpu_mask, params.numa != GGML_NUMA_STRATEGY_DISABLED);
    if (plan.warning) {
        SRV_WRN("%s\n", plan.message.c_str());
    } else {
        SRV_INF("%s\n", plan.message.c_str());
    }
}
