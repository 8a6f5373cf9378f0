format: 1
description: One patch, and every key.
extends: cuda
patches: [add-a-kernel]
targets: [llama-server]
web_ui: no
cuda_architectures: [86, 89]
cmake:
  GGML_NATIVE: null
