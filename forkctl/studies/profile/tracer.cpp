// Loaded into an unmodified CUDA program through CUDA_INJECTION64_PATH. Writes what CUPTI sees to the file
// in FORKCTL_TRACE, one record a line:
//
//   n ID NAME             names an id
//   k|g|c|a START END ID  a kernel, a graph, a copy, a runtime call; nanoseconds
//   end DROPPED           only after a clean exit
//
// With FORKCTL_TRACE_GRAPHS a graph is one record, which costs little. Without it each kernel inside is one.

#include <cupti.h>
#include <cxxabi.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

namespace {

constexpr size_t BUFFER_SIZE = 8 << 20;

// Never destroyed: CUPTI still delivers records while the process exits.
struct trace {
    std::mutex mutex;
    FILE *     file    = nullptr;
    size_t     dropped = 0;

    std::unordered_map<std::string, size_t> ids;
} & state = *new trace;

void write(char kind, uint64_t start, uint64_t end, const char * name) {
    const auto entry = state.ids.emplace(name ? name : "unnamed", state.ids.size());
    if (entry.second) {
        const char * mangled = entry.first->first.c_str();
        char *       plain   = kind == 'k' ? abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr) : nullptr;
        fprintf(state.file, "n %zu %s\n", entry.first->second, plain ? plain : mangled);
        free(plain);
    }
    fprintf(state.file, "%c %" PRIu64 " %" PRIu64 " %zu\n", kind, start, end, entry.first->second);
}

// Later versions of these records only add fields at the end.
void write_record(const CUpti_Activity * record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        const auto * kernel = (const CUpti_ActivityKernel9 *) record;
        write('k', kernel->start, kernel->end, kernel->name);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) {
        const auto * graph = (const CUpti_ActivityGraphTrace *) record;
        write('g', graph->start, graph->end, "CUDA graph");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const auto * copy = (const CUpti_ActivityMemcpy5 *) record;
        write('c', copy->start, copy->end, "copy");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_RUNTIME) {
        const auto * call = (const CUpti_ActivityAPI *) record;
        const char * name = nullptr;
        cuptiGetCallbackName(CUPTI_CB_DOMAIN_RUNTIME_API, call->cbid, &name);
        if (name && (strstr(name, "cudaGraph") || strstr(name, "BeginCapture") || strstr(name, "Synchronize"))) {
            write('a', call->start, call->end, name);
        }
    }
}

void CUPTIAPI give_buffer(uint8_t ** buffer, size_t * size, size_t * max_records) {
    *buffer      = (uint8_t *) malloc(BUFFER_SIZE);
    *size        = *buffer ? BUFFER_SIZE : 0;
    *max_records = 0;
}

void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t * buffer, size_t, size_t used) {
    std::lock_guard<std::mutex> lock(state.mutex);

    CUpti_Activity * record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) {
        write_record(record);
    }
    size_t dropped = 0;
    cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
    state.dropped += dropped;
    free(buffer);
}

void finish() {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);

    std::lock_guard<std::mutex> lock(state.mutex);
    fprintf(state.file, "end %zu\n", state.dropped);
    fflush(state.file);
}

bool succeeded(CUptiResult result) {
    if (result != CUPTI_SUCCESS) {
        const char * text = "unknown";
        cuptiGetResultString(result, &text);
        fprintf(stderr, "forkctl tracer: %s\n", text);
    }
    return result == CUPTI_SUCCESS;
}

} // namespace

extern "C" int InitializeInjection() {
    const char * path = getenv("FORKCTL_TRACE");
    if (!path || state.file || !(state.file = fopen(path, "w"))) {
        return 1;
    }
    if (succeeded(cuptiActivityRegisterCallbacks(give_buffer, take_buffer)) &&
        succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) &&
        succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY)) &&
        succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_RUNTIME)) &&
        (!getenv("FORKCTL_TRACE_GRAPHS") || succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE)))) {
        atexit(finish);
    }
    return 1;
}
