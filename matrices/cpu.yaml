format: 1
description: What a larger pad costs on the CPU, which has no CUDA graph to keep.
driver: [server, bench]
model: synth:tiny
generate: 2048
build: cpu
env:
  LLAMA_KV_PAD_MIN: [256, 1024, 4096]
rounds: 5
