format: 1
description: What the pad and CUDA graphs are worth in llama-server, against stock.
driver: server
model: synth:small
generate: 1536
build: [cuda:stock, cuda]
env:
  LLAMA_KV_PAD_MIN: [256, 1024, 4096]
graphs: [on, off]
exclude:
  - {build: "cuda:stock", graphs: off}
rounds: 6
lean: yes
