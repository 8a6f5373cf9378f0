format: 1
description: What each speed patch is worth. The baseline has them all, and each other cell lacks one.
model: synth:small
generate: 1536
build: cuda
env:
  LLAMA_SAMPLING_SHORTLIST: [null, 0]
  LLAMA_SERVER_OVERLAP: [null, 0]
  LLAMA_SERVER_PREPARE: [null, 0]
  GGML_CUDA_FA_DECODE: [null, 0]
  LLAMA_KV_PAD_BATCHES: [null, 1]
exclude:
  - env: {LLAMA_SAMPLING_SHORTLIST: 0, LLAMA_SERVER_OVERLAP: 0}
  - env: {LLAMA_SAMPLING_SHORTLIST: 0, LLAMA_SERVER_PREPARE: 0}
  - env: {LLAMA_SAMPLING_SHORTLIST: 0, GGML_CUDA_FA_DECODE: 0}
  - env: {LLAMA_SAMPLING_SHORTLIST: 0, LLAMA_KV_PAD_BATCHES: 1}
  - env: {LLAMA_SERVER_OVERLAP: 0, LLAMA_SERVER_PREPARE: 0}
  - env: {LLAMA_SERVER_OVERLAP: 0, GGML_CUDA_FA_DECODE: 0}
  - env: {LLAMA_SERVER_OVERLAP: 0, LLAMA_KV_PAD_BATCHES: 1}
  - env: {LLAMA_SERVER_PREPARE: 0, GGML_CUDA_FA_DECODE: 0}
  - env: {LLAMA_SERVER_PREPARE: 0, LLAMA_KV_PAD_BATCHES: 1}
  - env: {GGML_CUDA_FA_DECODE: 0, LLAMA_KV_PAD_BATCHES: 1}
rounds: 4
lean: yes
