format: 1
description: The same in llama-bench, which does not sample.
driver: bench
model: synth:small
generate: 1024
prompt: 0
build: [cuda:stock, cuda]
env:
  LLAMA_KV_PAD_MIN: [256, 1024, 4096]
graphs: [on, off]
args: -fitc 4096        # or llama-bench's context, and with it the pad, would end at 1024
exclude:
  - {build: "cuda:stock", graphs: off}
rounds: 6
lean: yes
