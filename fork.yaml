format: 2
upstream:
  url: https://github.com/ggml-org/llama.cpp.git
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab
  pypi:                 # the llama-cpp-python release that vendors this very commit
    version: 0.3.38
    sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
default_matrices: {gpu: pad-graphs, cpu: cpu}
variables:              # what the patches read; docs/fork.md explains each
  LLAMA_KV_PAD_MIN: {kind: pad, values: [256, 1024, 4096], needs_gpu: yes}
  LLAMA_PIN_HOT_THREAD: {kind: cpus, default: auto, values: [off]}
  LLAMA_SYSFS_ROOT: {kind: text, default: /sys}
  LLAMA_SAMPLING_SHORTLIST: {kind: switch, default: 1, values: [0]}
  LLAMA_SAMPLING_RACE: {kind: switch, default: 1, values: [0]}
  LLAMA_DEVICE_SHORTLIST: {kind: switch, values: [0], needs_gpu: yes}
  LLAMA_SLOT_GAPS: {kind: switch, values: [0], needs_gpu: yes}
  LLAMA_STATE_COPY_THREADS: {kind: count, values: [0], needs_gpu: yes}
  LLAMA_SERVER_OVERLAP: {kind: switch, values: [0, 1], needs_gpu: yes}
  LLAMA_SERVER_PREPARE: {kind: switch, default: 1, values: [0], needs_gpu: yes}
  LLAMA_SERVER_RUN_AHEAD: {kind: switch, values: [0, 1], needs_gpu: yes}
  LLAMA_SERVER_DRAFT_AHEAD: {kind: switch, default: 1, values: [0], needs_gpu: yes}
  LLAMA_DEVICE_CHECKPOINTS: {kind: count, values: [0], needs_gpu: yes}
  LLAMA_KEEP_GRAPHS: {kind: switch, default: 1, values: [0]}
  LLAMA_CHAIN_DRAFTS: {kind: switch, default: 1, values: [0], needs_gpu: yes}
  LLAMA_NARROW_DRAFTS: {kind: switch, default: 1, values: [0], needs_gpu: yes}
  GGML_SCHED_QUEUE_INPUTS: {kind: switch, default: 1, values: [0], needs_gpu: yes}
  GGML_CUDA_FA_DECODE: {kind: switch, values: [0, 1]}
  GGML_CUDA_FA_DRAFT: {kind: switch, default: 1}
  GGML_CUDA_STREAM: {kind: switch, default: 1, values: [0]}
  GGML_CUDA_DELTA_NET: {kind: switch, default: 1}
  GGML_CUDA_FOLD_SNAPSHOTS: {kind: switch, default: 1, values: [0]}
  GGML_CUDA_STREAM_PORTABLE: {kind: switch, default: 0}
  GGML_CUDA_STREAM_SMS: {kind: count}
  GGML_CUDA_STREAM_KIB: {kind: count}
  GGML_CUDA_STREAM_ROWS: {kind: switch, default: 1}
  GGML_CUDA_STREAM_LATENT: {kind: switch, default: 1}
  GGML_CUDA_STREAM_MAMBA: {kind: switch, default: 1}
  GGML_CUDA_BATCH: {kind: switch, values: [0, 1]}
  GGML_CUDA_BATCH_ATTENTION: {kind: switch, default: 1, values: [0]}
  GGML_CUDA_BATCH_DELTA_NET: {kind: switch, default: 1, values: [0]}
