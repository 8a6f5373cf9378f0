format: 1
description: What the pad and CUDA graphs are worth in llama-server, against stock.
driver: server
model: synth:small
generate: 2048
build: [cuda:stock, cuda]
env:
  LLAMA_KV_PAD_MIN: [256, 1024, 4096]
graphs: [on, off]
rounds: 6
lean: yes
