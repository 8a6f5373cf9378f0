format: 1
description: Whether the pad is free in the fork, with the same attention kernel at either pad.
model: [synth:small, synth:8b]
depth: [0, 24k]
prompt: 0
build: cuda
env:
  GGML_CUDA_FA_DECODE: 1
  LLAMA_KV_PAD_MIN: [256, 4096]
rounds: 5
lean: yes
