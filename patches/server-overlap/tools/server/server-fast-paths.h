#pragma once

#include "../../src/llama-ext.h"
#include "server-common.h"

#include <cstdlib>
#include <map>
#include <string>

// Says in the log which fast paths apply, and again when that changes.
class server_fast_paths {
  public:
    // The value of a switch in the environment, or -1 if it is not set.
    static int setting(const char * variable) { return getenv(variable) ? atoi(getenv(variable)) : -1; }

    // `obstacle` is why the path is off, or null. Returns whether it is on.
    static bool log(const char * name, const char * obstacle) {
        if (obstacle) {
            SRV_INF("fast path %s: off (%s)\n", name, obstacle);
        } else {
            SRV_INF("fast path %s: on\n", name);
        }
        return obstacle == nullptr;
    }

    void init(const llama_model * model) {
        ggml_backend_reg_t reg =
            llama_model_n_devices(model) > 0 ? ggml_backend_dev_backend_reg(llama_model_get_device(model, 0)) : nullptr;

        news = reg ? (news_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_fast_path_news") : nullptr;
    }

    // A backend knows what its kernels cover only once it has run a step.
    void log_news() const {
        if (news) {
            news(log);
        }
    }

  private:
    using news_t = void (*)(bool (*report)(const char * name, const char * obstacle));

    news_t news = nullptr;
};
