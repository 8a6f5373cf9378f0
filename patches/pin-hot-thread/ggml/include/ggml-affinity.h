#pragma once

// Confines one thread to some of the process's CPUs, without confining the workers that it starts. Linux only.
//
// A thread starts on the CPUs of its creator, so none can leave the set that the process was given, also if that is
// changed later. Workers then ask for the rest of that set.

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

// Pins the calling thread. Returns false if the system refuses.
GGML_API bool ggml_affinity_pin(const int * cpus, size_t n_cpus);

// Gives the pinned thread all the process's CPUs again, unless it has been placed elsewhere since.
GGML_API void ggml_affinity_release(void);

// The same for a worker that may have inherited the pin. It costs nothing after the first call.
GGML_API void ggml_affinity_join(void);

#ifdef __cplusplus
}
#endif
