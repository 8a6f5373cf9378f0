format: 1
description: What a larger pad costs on the CPU, which has no CUDA graph to keep.
driver: [server, bench]
model: synth:tiny
build: cpu
env:
  LLAMA_KV_PAD_MIN: [256, 4096, 32768]
args: -t 1 -fitc 32768  # one thread suits so small a model; llama-bench's context must hold the pad
rounds: 6
